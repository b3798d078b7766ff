"""`stepseal log`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from stepseal import InvalidInput
from stepseal.cli import shell
from stepseal.core.step import parse_object


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=shell.RECORD)(log)


def log(
    content: Annotated[str, typer.Argument(help="What the agent saw, thought or did; - reads standard input.")],
    session: Annotated[str, typer.Option(help="The session's id.")],
    agent: Annotated[str, typer.Option(help="The agent's id.")],
    step_type: Annotated[str, typer.Option("--type", help="A built-in type, or your own.")] = "observation",
    metadata: Annotated[str | None, typer.Option(metavar="JSON", help="An object.")] = None,
    stage: Annotated[str | None, typer.Option(help="The part of the workflow.")] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="A repeat with this key is sealed once.")] = None,
    fields: Annotated[str | None, typer.Option(metavar="JSON", help="An object of any other step fields.")] = None,
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Record one step, and print its audit id once it is durable."""
    given = {"metadata": _object("--metadata", metadata), "stage": stage, "idempotency_key": idempotency_key}
    step: dict[str, Any] = _object("--fields", fields) or {}
    step |= {name: value for name, value in given.items() if value is not None}
    step |= {"session_id": session, "agent_id": agent, "step_type": step_type}
    step["content"] = shell.read_file(Path("-")) if content == "-" else content
    with shell.open_ledger(ledger, create=True) as opened:
        receipt = opened.log_step(**step)
        opened.flush()
        # Only a step that names its own id can be refused, so no other needs a worker to be running.
        if step.keys() & {"idempotency_key", "step_id"} and receipt.wait() in ("conflict", "rejected"):
            raise InvalidInput(f"the step was not sealed: {receipt.reason}")
    if as_json:
        shell.print_json({"audit_id": receipt.audit_id})
    else:
        shell.say(receipt.audit_id)


def _object(option: str, text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else parse_object(text.encode(errors="surrogateescape"))
    except InvalidInput as error:
        raise InvalidInput(f"{option}: {error}") from None
