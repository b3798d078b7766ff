"""`stepseal replay` and `stepseal sql`."""

from pathlib import Path
from typing import Annotated

import typer

from stepseal.cli import shell
from stepseal.cli.timeline import print_replay, print_step


def register(app: typer.Typer) -> None:
    for command in (replay, step, sql):
        app.command(rich_help_panel=shell.READ)(command)


def replay(
    session: Annotated[str, typer.Argument(help="The session's id.")],
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Add inputs, context and hashes.")] = False,
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Show a session's timeline, verified."""
    with shell.open_ledger(ledger) as opened:
        trace = opened.replay_session(session)
        print_replay(opened, trace, verbose, as_json)
    raise typer.Exit(0 if trace.chain_valid else 1)


def step(
    audit_id: Annotated[str, typer.Argument(help="From a receipt, or the `audit_id` column.")],
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Show one step by its audit id, exactly as recorded."""
    with shell.open_ledger(ledger) as opened:
        recorded = opened.replay(audit_id)
    if as_json:
        shell.print_json(recorded.to_dict())
    else:
        print_step(recorded, verbose=True)


def sql(
    query: Annotated[str, typer.Argument(help="One SELECT; - reads standard input.")],
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Query the views: steps, sessions, tool_calls, rejected, flags."""
    with shell.open_ledger(ledger) as opened:
        shell.print_rows(opened.query(shell.read_file(Path("-")) if query == "-" else query), as_json)
