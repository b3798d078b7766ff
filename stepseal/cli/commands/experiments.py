"""Commands that compare runs, and keep reference tables and branches."""

from pathlib import Path
from typing import Annotated

import typer

from stepseal.cli import shell
from stepseal.core.text import as_line

tables = typer.Typer(help="Reference tables, such as a policy's thresholds, kept in the ledger.", no_args_is_help=True)
branches = typer.Typer(help="Scratch copies of the ledger, to try a change on.", no_args_is_help=True)

TableName = Annotated[str, typer.Argument(help="The table's name in SQL.")]
BranchId = Annotated[str, typer.Argument(help="The branch's id or name.")]
Sql = Annotated[str, typer.Argument(help="- reads standard input.")]
Agent = Annotated[str | None, typer.Option("--agent", metavar="ID", help="The agent that the branch is for.")]


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=shell.REPRODUCE)(diff)
    app.add_typer(tables, name="tables", rich_help_panel=shell.REPRODUCE)
    app.add_typer(branches, name="branches", rich_help_panel=shell.REPRODUCE)


def diff(
    a: Annotated[str, typer.Argument(help="A session's id.")],
    b: Annotated[str, typer.Argument(help="Another session's id, such as a fork of the first.")],
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Show where two sessions part."""
    from stepseal.rerun.difference import describe

    with shell.open_ledger(ledger) as opened:
        result = opened.diff(a, b)
    if as_json:
        shell.print_json(result)
        return
    for side, session in (("A", result["a"]), ("B", result["b"])):
        outcome = "none recorded" if session["outcome"] is None else as_line(session["outcome"])
        fork = session["fork"] or {}
        origin = f", forked from {as_line(fork.get('parent_session_id'))}" if fork else ""
        name = as_line(session["session_id"], 256)
        shell.say(f"{side}  {name}: {session['steps']:,} steps, outcome {outcome}{origin}", "bold")
    if (parting := result["parting"]) is None:
        shell.say("\nThey are the same in every step.", "green")
        return
    shell.say(f"\nSteps in common: {result['common_steps']:,}. They part at:")
    for side, step in (("A", parting["a"]), ("B", parting["b"])):
        said = "has ended"
        if step:
            parts = (step["step_type"], step["name"], step["content"])
            said = f"step {step['step_number']}  " + "  ".join(as_line(part) for part in parts if part is not None)
        shell.say(f"{side}  {said}", "yellow")
    for difference in parting["differences"]:
        shell.say(f"   {describe(difference, 'A', 'B')}")


@tables.command("load")
def load_table(
    name: TableName,
    file: Annotated[Path, typer.Argument(help="CSV, JSON, JSON Lines or Parquet; - reads standard input.")],
    encoding: Annotated[str | None, typer.Option(help="If it is not UTF-8.")] = None,
    decimal: Annotated[str | None, typer.Option(help="A CSV file's decimal mark: . or ,")] = None,
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Record a file as a table's next version."""
    with shell.open_ledger(ledger, create=True) as opened:
        loaded = opened.tables.load(name, file, encoding=encoding, decimal=decimal)
    if as_json:
        shell.print_json(loaded)
    else:
        shell.say(f"Loaded {loaded['name']}, version {loaded['version']}. Rows: {loaded['rows']:,}.")
        shell.say(as_line(", ".join(f"{column} {kind}" for column, kind in loaded["columns"].items()), 2000), "dim")


@tables.command("list")
def list_tables(ledger: shell.LedgerOption = None, as_json: shell.JsonOption = False) -> None:
    """List the tables, at their newest versions."""
    with shell.open_ledger(ledger) as opened:
        shell.print_rows(opened.tables.list(), as_json, ("name", "version", "rows", "loaded_at", "columns"))


@tables.command("show")
def show_table(
    name: TableName,
    as_of: Annotated[str | None, typer.Option(help="A step's audit id, or a time.")] = None,
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Show a table, as it is or as it was."""
    with shell.open_ledger(ledger) as opened:
        shell.print_rows(opened.tables.read(name, as_of=as_of), as_json)


@branches.command("create")
def create_branch(
    name: Annotated[str, typer.Argument(help="What to call it.")],
    agent: Agent = None,
    ttl_hours: Annotated[float, typer.Option(help="It expires after this long.")] = 24,
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Make a branch of the ledger as it is now, and print its id."""
    with shell.open_ledger(ledger) as opened:
        branch = opened.branches.create(name, agent, ttl_hours)
    if as_json:
        shell.print_json(branch.to_dict())
    else:
        shell.say(branch.branch_id)


@branches.command("list")
def list_branches(agent: Agent = None, ledger: shell.LedgerOption = None, as_json: shell.JsonOption = False) -> None:
    """List the branches that have not expired, and the tables that each has written to."""
    with shell.open_ledger(ledger) as opened:
        shell.print_rows([branch.to_dict() for branch in opened.branches.list(agent)], as_json)


@branches.command("write")
def write_branch(
    branch: BranchId, sql: Sql, ledger: shell.LedgerOption = None, as_json: shell.JsonOption = False
) -> None:
    """Change, make or drop tables in a branch."""
    with shell.open_ledger(ledger) as opened:
        count = opened.branches.write(branch, _text(sql))
    if as_json:
        shell.print_json({"rows": count})
    else:
        shell.say(f"Rows written: {count:,}.")


@branches.command("query")
def query_branch(
    branch: BranchId, sql: Sql, ledger: shell.LedgerOption = None, as_json: shell.JsonOption = False
) -> None:
    """Run one SELECT in a branch."""
    with shell.open_ledger(ledger) as opened:
        shell.print_rows(opened.branches.query(branch, _text(sql)), as_json)


@branches.command("diff")
def diff_branch(branch: BranchId, ledger: shell.LedgerOption = None, as_json: shell.JsonOption = False) -> None:
    """Show the rows and sessions that a branch has added or removed."""
    with shell.open_ledger(ledger) as opened:
        shell.print_rows(opened.branches.diff(branch), as_json)


@branches.command("discard")
def discard_branch(branch: BranchId, ledger: shell.LedgerOption = None) -> None:
    """Delete a branch, and everything done in it."""
    with shell.open_ledger(ledger) as opened:
        opened.branches.discard(branch)
    shell.say("Discarded.")


def _text(sql: str) -> str:
    return shell.read_file(Path("-")) if sql == "-" else sql
