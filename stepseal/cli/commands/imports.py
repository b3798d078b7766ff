"""`stepseal import`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepseal import InvalidInput
from stepseal.cli import shell
from stepseal.core.text import as_line

if TYPE_CHECKING:
    from stepseal.producers.importers.load import ImportReport

_SHOWN_PROBLEMS = 50
_SHOWN_SESSIONS = 10
_OUTCOMES = {
    "sealed": "new",
    "duplicate": "already in the ledger",
    "queued": "queued",
    "conflict": "in conflict",
    "rejected": "rejected",
}


def register(app: typer.Typer) -> None:
    app.command("import", rich_help_panel=shell.RECORD)(import_files)


def import_files(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="May be gzipped; - is standard input.")],
    sources: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="FIELD=SOURCE", help="Where a step's field is, as in session_id=ticket."),
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(help="Of times that name no zone: Europe/Paris, +02:00 or local. Default: UTC.")
    ] = None,
    date_order: Annotated[str | None, typer.Option(metavar="dmy|mdy", help="How to read 01/02/2026.")] = None,
    agent: Annotated[str | None, typer.Option(help="The agent's id, where the file names none.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Such as utf-16 or cp1252. Default: UTF-8.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the files, and write nothing.")] = False,
    wait: Annotated[bool, typer.Option(help="On Kafka, wait until a worker has sealed the steps.")] = True,
    ledger: shell.LedgerOption = None,
    as_json: shell.JsonOption = False,
) -> None:
    """Record transcripts, traces and logs from files. Importing a file again adds nothing.

    Reads the messages of OpenAI, Anthropic, Gemini, Bedrock and LangChain; the sessions of Claude Code, Codex and
    Gemini CLI; Langfuse, Inspect, ATIF and OTLP; and logs in JSON, JSON Lines, CSV or Parquet.

    Bad lines are reported and left out, and the exit code is then 2.
    """
    from stepseal.producers.importers.events import parse_map
    from stepseal.producers.importers.formats import Options
    from stepseal.producers.importers.load import import_file

    mapping, zone = parse_map(sources or []), timezone or "UTC"
    options = Options.read(agent, mapping, zone, date_order, encoding)
    if missing := [file for file in files if file != "-" and not Path(file).exists()]:
        raise InvalidInput(f"there is no file {missing[0]}")
    reports = []
    with nullcontext() if dry_run else shell.open_ledger(ledger, create=True) as opened:
        for file in files:
            with shell.progress("Steps read:") as advance:
                if opened is None:
                    report = import_file(None, file, options, progress=advance)
                else:
                    report = opened.import_file(
                        file,
                        agent_id=agent,
                        map=mapping,
                        timezone=zone,
                        date_order=date_order,
                        encoding=encoding,
                        wait=wait,
                        progress=advance,
                    )
            reports.append(report)
            _print_problems(report)
            if not as_json and report.formats:
                shell.say(_summary(report, dry_run))
                for note in _notes(report, timezone, agent):
                    shell.say(f"  {note}", "dim")
    if as_json:
        shell.print_json([_as_data(report, zone) for report in reports])
    if any(report.problem_count for report in reports):
        raise typer.Exit(2)


def _print_problems(report: ImportReport) -> None:
    for problem in report.problems[:_SHOWN_PROBLEMS]:
        shell.say(as_line(problem.describe(report.file), 1000), "red", stderr=True)
    if report.problem_count > _SHOWN_PROBLEMS:
        shell.say(f"… and {_count(report.problem_count - _SHOWN_PROBLEMS, 'more problem')}", "red", stderr=True)


def _summary(report: ImportReport, dry_run: bool) -> str:
    sessions = "very many sessions" if report.sessions is None else _count(report.sessions, "session")
    outcomes = [f"{count:,} {words}" for name, words in _OUTCOMES.items() if (count := getattr(report, name))]
    if dry_run:
        outcomes = ["nothing written (dry run)"]
    if report.problem_count:
        outcomes.append(_count(report.problem_count, "problem"))
    read = f"{as_line(report.file, 1000)} ({', '.join(report.formats)}): {_count(report.steps, 'step')} in {sessions}"
    return f"{read}; {', '.join(outcomes)}" if outcomes else read


def _notes(report: ImportReport, timezone: str | None, agent: str | None) -> Iterator[str]:
    from stepseal.producers.importers.formats import DEFAULT_AGENT

    if report.zoneless_times:
        zone = timezone or "UTC, the default; --timezone names another"
        yield f"{_count(report.zoneless_times, 'time')} without a zone read as {zone}."
    if report.unnamed_agents and not agent:
        yield f"Steps that name no agent have the agent {DEFAULT_AGENT!r}; --agent names another."
    if report.without_content:
        yield f"No content was found for {_count(report.without_content, 'step')}; --map content=NAME says where it is."
    if report.spans_without_genai:
        yield f"{report.spans_without_genai:,} of {_count(report.spans, 'span')} had no GenAI or OpenInference data."
    if report.unknown_parts:
        yield f"Parts of an unknown kind were kept as they are, and may hide calls: {_kinds(report.unknown_parts)}."
    if report.left_out:
        yield f"Left out, as repeats or as part of no session: {_kinds(report.left_out)}."
    for old, new in islice(report.moved_sessions.items(), _SHOWN_SESSIONS):
        yield f"Version 0.1.0 imported {as_line(old)} in another way, so this reading is a new session: {as_line(new)}."
    if (others := len(report.moved_sessions) - _SHOWN_SESSIONS) > 0:
        yield f"So it is with {_count(others, 'more session')}; --json lists them."
    if report.runs_read_differently and report.sealed:
        runs = _count(report.runs_read_differently, "run")
        yield f"Version 0.1.0 read {runs} in another way. Any that it imported is now a new session beside the old."
    if report.earlier_imports_unchecked:
        yield "The ledger was not read, so a step that was erased, or that 0.1.0 read in another way, may be back."
    if report.problem_count and report.steps:
        yield "Mend the file and import it again: only what was missing will be added."


def _kinds(counts: dict[str, int]) -> str:
    return as_line(", ".join(f"{kind} ({count:,})" for kind, count in counts.items()), 1000)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _as_data(report: ImportReport, timezone: str) -> dict[str, Any]:
    problems = [problem._asdict() for problem in report.problems]
    return {"file": report.file} | asdict(report) | {"timezone": timezone, "problems": problems}
