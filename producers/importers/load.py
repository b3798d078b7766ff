"""Writes a file's steps to a ledger in batches, and says what became of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import cleandoc
from typing import Any, Protocol

from stepseal.core.errors import InvalidInput, StepsealError
from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.formats import Found, Options, file_steps
from stepseal.producers.importers.record import Problem
from stepseal.producers.importers.source import read_records
from stepseal.producers.otlp import earlier
from stepseal.producers.publishers.outgoing import prepare
from stepseal.producers.publishers.receipt import Receipt

_BATCH_STEPS = 5000
_BATCH_BYTES = 8 * 2**20
_MAX_LISTED_PROBLEMS = 1000
_MAX_COUNTED_SESSIONS = 100_000
_SEALED_HASHES = "SELECT hash FROM steps WHERE session_id IN (SELECT unnest(?)) AND hash IN (SELECT unnest(?))"
_CONFLICT = (
    "the ledger has this step with other content, and has recorded the conflict; "
    "if the file is the same, were --timezone and --agent?"
)


class Destination(Protocol):
    """What an import needs of a `Ledger`."""

    def log_steps(self, steps: Iterable[Mapping[str, Any]]) -> list[Receipt]: ...
    def flush(self) -> None: ...
    def wait(self, receipts: Sequence[Receipt]) -> Sequence[str]: ...
    def query(self, sql: str, parameters: Sequence[Any]) -> list[dict[str, Any]]: ...


@dataclass
class ImportReport(Findings):
    """What became of a file. Each of its `steps` is counted under one outcome, except in a dry run.

    Attributes:
        file: The path that was read, or "standard input".
        sessions: How many sessions the steps belong to. None where there are too many to count in bounded memory.
        steps: How many steps the file gave.
        sealed: Steps that are new in the ledger.
        duplicate: Steps that the ledger already had.
        conflict: Steps whose id the ledger has with other content. Each is a problem too.
        rejected: Steps that the ledger refused. Each is a problem too.
        queued: Steps that were sent with `wait=False`, and whose outcome is not known.
        problem_count: How many lines or steps were not imported because of a fault.
        problems: The first 1,000 of them, each with its `line` and `reason`.
        earlier_imports_unchecked: True if the import needed to see what earlier ones left, and could not read
            the ledger. Steps that version 0.1.0 imported in another way may then be in their session twice,
            and an erased step whose id has changed may have come back.
    """

    file: str = ""
    sessions: int | None = 0
    steps: int = 0
    sealed: int = 0
    duplicate: int = 0
    conflict: int = 0
    rejected: int = 0
    queued: int = 0
    problem_count: int = 0
    problems: list[Problem] = field(default_factory=list)
    earlier_imports_unchecked: bool = field(default=False, kw_only=True)


# `help()` shows no docstring of a base class, and that has the other fields.
ImportReport.__doc__ = f"{cleandoc(ImportReport.__doc__ or '')}\n\n{cleandoc(Findings.__doc__ or '')}"


def import_file(
    ledger: Destination | None,
    path: str,
    options: Options,
    *,
    wait: bool = True,
    progress: Callable[[int], None] | None = None,
) -> ImportReport:
    """Without a ledger, only check the file. `progress` is told of each count of steps done."""
    load = _Load(ledger, wait, ImportReport(file="standard input" if path == "-" else path))
    report = load.report
    for batch in load.batches(file_steps(read_records(path, options.encoding), options, report, load.column)):
        load.write(batch)
        if progress:
            progress(len(batch))
    if not (report.formats or report.problem_count):
        load.add_problem(Problem(None, "there is nothing to import: the file has no records"))
    report.problems.sort(key=lambda problem: (problem.line is None, problem.line))
    return report


class _Load:
    def __init__(self, ledger: Destination | None, wait: bool, report: ImportReport) -> None:
        self._ledger, self._wait, self.report = ledger, wait, report
        self._sessions: set[str] = set()
        self._may_read = True

    def batches(self, found: Iterable[Found | Problem]) -> Iterator[list[Found]]:
        batch: list[Found] = []
        size = 0
        for each in found:
            if isinstance(each, Problem):
                self.add_problem(each)
                continue
            batch.append(each)
            size += each.size
            if len(batch) >= _BATCH_STEPS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def write(self, batch: list[Found]) -> None:
        if self._ledger is None:
            for each in self._valid(batch):
                self._count(each, None)
            return
        batch = self._not_traced_earlier(self._not_exported_from_here(batch))
        try:
            receipts = self._ledger.log_steps([each.step for each in batch])
        except InvalidInput:  # Nothing was written. Checking each step first would double the work for all.
            batch = self._valid(batch)
            receipts = self._ledger.log_steps([each.step for each in batch])
        self._ledger.flush()
        outcomes = self._ledger.wait(receipts) if self._wait else ["queued"] * len(batch)
        for each, receipt, outcome in zip(batch, receipts, outcomes, strict=True):
            self._count(each, outcome)
            if outcome == "conflict":
                self.add_problem(Problem(each.line, _CONFLICT))
            elif outcome == "rejected":
                self.add_problem(Problem(each.line, f"the ledger rejected this step: {receipt.reason}"))

    def add_problem(self, problem: Problem) -> None:
        self.report.problem_count += 1
        if len(self.report.problems) < _MAX_LISTED_PROBLEMS:
            self.report.problems.append(Problem(*problem))  # Without a bad line's text.

    def _count(self, found: Found, outcome: str | None) -> None:
        report = self.report
        report.steps += 1
        if outcome:
            setattr(report, outcome, getattr(report, outcome) + 1)
        if report.sessions is not None:
            self._sessions.add(found.step["session_id"])
            report.sessions = len(self._sessions) if len(self._sessions) <= _MAX_COUNTED_SESSIONS else None

    def _valid(self, batch: list[Found]) -> list[Found]:
        valid = []
        for each in batch:
            try:
                prepare(each.step)
                valid.append(each)
            except InvalidInput as error:
                self.add_problem(Problem(each.line, str(error)))
        return valid

    def _not_exported_from_here(self, batch: list[Found]) -> list[Found]:
        """An export spells out defaults, such as the time, so in its own ledger it would read as conflicts."""
        exported = [each for each in batch if each.exported_hash]
        if not exported:
            return batch
        sessions = list({str(each.step.get("session_id")) for each in exported})
        sealed = set(self.column(_SEALED_HASHES, sessions, [each.exported_hash for each in exported]))
        for each in self._valid([each for each in exported if each.exported_hash in sealed]):
            self._count(each, "duplicate")
        return [each for each in batch if each.exported_hash not in sealed]

    def _not_traced_earlier(self, batch: list[Found]) -> list[Found]:
        """A trace that version 0.1.0 sealed stays as it read it."""
        steps = [each.step for each in batch]
        if not (sessions := earlier.sessions_to_search(steps)):
            return batch
        standings = earlier.standings(steps, self.column(earlier.EARLIER_KEYS, sessions))
        for each, standing in zip(batch, standings, strict=True):
            if standing == "sealed":
                self._count(each, "duplicate")
            elif standing == "changed":
                self.report.count_left_out("step of a trace that version 0.1.0 imported in another way")
        return [each for each, standing in zip(batch, standings, strict=True) if standing == "new"]

    def column(self, sql: str, *parameters: object) -> list[Any]:
        """Nothing, where the import doesn't wait for a worker or a server lets it write but not read."""
        if not (self._ledger and self._wait and self._may_read):
            self.report.earlier_imports_unchecked = self._ledger is not None
            return []
        try:
            rows = self._ledger.query(sql, parameters)
        except StepsealError as error:
            if error.exit_code != InvalidInput.exit_code:
                raise
            self._may_read, self.report.earlier_imports_unchecked, rows = False, True, []
        return [value for row in rows for value in row.values()]
