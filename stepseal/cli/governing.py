"""Commands for the service, and for who may use it."""

import typer


def register(app: typer.Typer) -> None:
    pass
