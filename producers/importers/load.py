"""Writes a file's steps to a ledger in batches, and says what became of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from stepseal.core.errors import InvalidInput
from stepseal.producers.importers.formats import Findings, Found, Options, file_steps
from stepseal.producers.importers.record import Problem
from stepseal.producers.importers.source import read_records
from stepseal.producers.outgoing import prepare

if TYPE_CHECKING:
    from stepseal import Ledger

_BATCH_STEPS = 5000
_BATCH_BYTES = 8 * 2**20
_MAX_LISTED_PROBLEMS = 1000
_MAX_COUNTED_SESSIONS = 100_000
_SEALED_HASHES = "SELECT hash FROM steps WHERE session_id IN (SELECT unnest(?)) AND hash IN (SELECT unnest(?))"
_SEALED_KEYS = "SELECT idempotency_key FROM steps WHERE session_id = ? AND idempotency_key LIKE 'otlp:%'"
_REFUSALS = {
    "conflict": "the ledger has this step with other content, and has recorded the conflict; "
    "if the file is the same, were --timezone and --agent?",
    "rejected": "the ledger rejected this step: see the `rejected` view",
}


@dataclass
class Report:
    """`outcomes` counts steps: sealed, duplicate, conflict, rejected, queued or, in a dry run, valid."""

    file: str
    findings: Findings = field(default_factory=Findings)
    outcomes: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)
    problem_count: int = 0
    _sessions: set[str] = field(default_factory=set)

    @property
    def sessions(self) -> int | None:
        """None where there are too many to count in bounded memory."""
        return len(self._sessions) if len(self._sessions) <= _MAX_COUNTED_SESSIONS else None

    def add_problem(self, problem: Problem) -> None:
        self.problem_count += 1
        if len(self.problems) < _MAX_LISTED_PROBLEMS:
            self.problems.append(problem)

    def add_step(self, found: Found, outcome: str) -> None:
        self.outcomes[outcome] += 1
        if len(self._sessions) <= _MAX_COUNTED_SESSIONS:
            self._sessions.add(found.step["session_id"])
        if outcome in _REFUSALS:
            self.add_problem(Problem(found.line, _REFUSALS[outcome]))


def import_file(
    ledger: "Ledger | None",
    path: str | Path,
    options: Options,
    *,
    wait: bool = True,
    advance: Callable[[int], None] | None = None,
) -> Report:
    """Without a ledger, only check the file. `advance` is told of each count of bytes read."""

    def recall(session_id: str) -> list[str]:
        rows = ledger.query(_SEALED_KEYS, [session_id]) if ledger and wait else []
        return [row["idempotency_key"] for row in rows]

    report = Report("standard input" if str(path) == "-" else str(path))
    found = file_steps(read_records(path, options.encoding, advance), options, report.findings, recall)
    for batch in _batches(found, report):
        if ledger is None:
            for each in _valid(batch, report):
                report.add_step(each, "valid")
        else:
            _write(ledger, _not_exported_from(ledger, batch, report) if wait else batch, report, wait)
    if not (report.findings.formats or report.problem_count):
        report.add_problem(Problem(None, "there is nothing to import: the file has no records"))
    report.problems.sort(key=lambda problem: (problem.line is None, problem.line))
    return report


def _batches(found: Iterable[Found | Problem], report: Report) -> Iterator[list[Found]]:
    batch: list[Found] = []
    size = 0
    for each in found:
        if isinstance(each, Problem):
            report.add_problem(each)
            continue
        batch.append(each)
        size += each.size
        if len(batch) >= _BATCH_STEPS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _valid(batch: list[Found], report: Report) -> Iterator[Found]:
    for each in batch:
        try:
            prepare(each.step)
        except InvalidInput as error:
            report.add_problem(Problem(each.line, str(error)))
        else:
            yield each


def _not_exported_from(ledger: "Ledger", batch: list[Found], report: Report) -> list[Found]:
    """An export spells out defaults, such as the time, so in its own ledger it would read as conflicts."""
    exported = [each for each in batch if each.exported_hash]
    if not exported:
        return batch
    sessions = list({str(each.step.get("session_id")) for each in exported})
    rows = ledger.query(_SEALED_HASHES, [sessions, [each.exported_hash for each in exported]])
    sealed = {row["hash"] for row in rows}
    for each in _valid([each for each in exported if each.exported_hash in sealed], report):
        report.add_step(each, "duplicate")
    return [each for each in batch if each.exported_hash not in sealed]


def _write(ledger: "Ledger", batch: list[Found], report: Report, wait: bool) -> None:
    try:
        receipts = ledger.log_steps([each.step for each in batch])
    except InvalidInput:  # Nothing was written. Checking each step first would double the work for all.
        batch = list(_valid(batch, report))
        receipts = ledger.log_steps([each.step for each in batch])
    ledger.flush()
    outcomes = ledger.wait(receipts) if wait else ["queued"] * len(batch)
    for each, outcome in zip(batch, outcomes, strict=True):
        report.add_step(each, outcome)
