"""Commands that compare runs and ask what if."""

import typer


def register(app: typer.Typer) -> None:
    pass
