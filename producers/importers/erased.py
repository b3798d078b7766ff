"""Keeps erased steps from coming back under other ids. One that has its old id is a duplicate, and needs no help."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from stepseal.core.ids import keyed_step_id
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.importers.findings import Findings

Ask = Callable[..., list[Any]]
"""Runs a query with its parameters, and gives its one column. It gives nothing where the ledger can't be read."""

_SESSIONS = "SELECT DISTINCT session_id FROM steps WHERE erased"
_STEPS = "SELECT [step_id, erased::TEXT] FROM steps WHERE session_id = ? ORDER BY step_number"


class Sealed(NamedTuple):
    """A session that has erased steps."""

    ids: set[str]
    erased_ids: set[str]
    last_erased: int  # Its number.


class Erased:
    def __init__(self, ask: Ask, findings: Findings) -> None:
        self._ask, self._findings = ask, findings
        self._sealed = lru_cache(100)(self._read)

    @cached_property
    def sessions(self) -> set[str]:
        return set(self._ask(_SESSIONS))

    def sealed(self, session_id: str) -> Sealed:
        return self._sealed(session_id) if session_id in self.sessions else Sealed(set(), set(), 0)

    def _read(self, session_id: str) -> Sealed:
        rows = self._ask(_STEPS, session_id)
        erased = {step_id: number for number, (step_id, gone) in enumerate(rows, 1) if gone == "true"}
        return Sealed({step_id for step_id, _ in rows}, set(erased), max(erased.values(), default=0))

    def leave_out(self) -> None:
        self._findings.count_left_out("step that may repeat an erased one")

    def of_run(self, steps: Sequence[Draft], sessions: Iterable[str]) -> Iterator[int]:
        """The places of the steps to import. `sessions` may hold earlier forms of the run, whose keys were others."""
        sealed = {name: self.sealed(name) for name in sessions}
        last_erased = max((each.last_erased for each in sealed.values()), default=0)
        for index, step in enumerate(steps):
            if index >= last_erased or step_id_in(step["session_id"], step) in self.sealed(step["session_id"]).ids:
                yield index
            else:
                self.leave_out()

    def of_traces(self, steps: Iterable[Draft]) -> Iterator[Draft]:
        """A trace with an erased step takes no new ones: other spans, or another mapping, would tell it again."""
        for trace_id, group in groupby(steps, lambda step: step["metadata"]["trace_id"]):
            members = list(group)
            # Version 0.1.0 named a session after its trace if it found no other id.
            homes = [(step, name) for step in members for name in (step["session_id"], trace_id)]
            touched = any(
                step_id_in(name, step) in self.sealed(name).erased_ids for step, name in homes if name in self.sessions
            )
            for step in members:
                if not touched or step_id_in(step["session_id"], step) in self.sealed(step["session_id"]).ids:
                    yield step
                else:
                    self.leave_out()


def step_id_in(session_id: str, step: Draft) -> str:
    return keyed_step_id(session_id, step["idempotency_key"])
