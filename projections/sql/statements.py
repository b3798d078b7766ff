"""The SQL files beside this one."""

from pathlib import Path

FOLDER = Path(__file__).parent


def statement(name: str, where: str = "true") -> str:
    """A file's text, with a condition from `Filters.where` in place of {where}."""
    return (FOLDER / f"{name}.sql").read_text("utf-8").replace("{where}", where)
