"""Commands that bring in files."""

import typer


def register(app: typer.Typer) -> None:
    pass
