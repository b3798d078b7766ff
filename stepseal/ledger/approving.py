"""The part of `Ledger` that lists what waits for a person, and waits for the answer."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stepseal.access.decisions import DECIDABLE, read_decision
from stepseal.access.identity import APPROVER
from stepseal.core.errors import InvalidInput
from stepseal.core.ids import audit_id as make_audit_id
from stepseal.core.step import StepType
from stepseal.ledger.reading import Reading
from stepseal.producers.recorder.session import in_thread

if TYPE_CHECKING:
    from stepseal.core.recorded import RecordedStep

STATUSES = ("pending", "decided", "all")
_LONGEST_PAUSE_S = 2


class Awaiting:
    """Waiting, for anything that can look a decision up."""

    def decision(self, audit_id: str) -> dict[str, Any] | None:
        raise NotImplementedError

    def wait_for_decision(self, audit_id: str, timeout: float | None = None) -> dict[str, Any] | None:
        """Block until a person has decided the step. None if `timeout` seconds pass first."""
        pauses = _pauses(timeout)
        while (found := self.decision(audit_id)) is None and (pause := next(pauses, None)) is not None:
            time.sleep(pause)
        return found

    async def await_for_decision(self, audit_id: str, timeout: float | None = None) -> dict[str, Any] | None:
        import asyncio

        pauses = _pauses(timeout)
        while (found := await in_thread(self.decision, audit_id)) is None and (pause := next(pauses, None)) is not None:
            await asyncio.sleep(pause)
        return found


def _pauses(timeout: float | None) -> Iterator[float]:
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = 0.05
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(pause * 1.5, _LONGEST_PAUSE_S)


class Approving(Reading, Awaiting):
    def approvals(self, *, status: str = "pending", limit: int | None = None, offset: int = 0) -> list[dict[str, Any]]:
        """Recommendations and escalations: "pending" (oldest first), or "decided" or "all" (newest first)."""
        import jiter

        from stepseal.access.scope import SQL
        from stepseal.projections.sql.filters import page

        if status not in STATUSES:
            raise InvalidInput(f"a status is one of: {', '.join(STATUSES)}")
        rows = self.query((SQL / "approvals.sql").read_text("utf-8"), {"status": status, **page(limit, offset)})
        for row in rows:
            for name in ("reasoning", "content") if row.pop("content_is_json") else ("reasoning",):
                row[name] = row[name] and jiter.from_json(row[name].encode())
        return rows

    def decision(self, audit_id: str) -> dict[str, Any] | None:
        """A person's verified decision on a step, or None while it waits. One that only claims a name is ignored."""
        found = self._decision_on(self.replay(audit_id))
        return found and found[1]

    def _decision_on(self, decided: RecordedStep) -> tuple[RecordedStep, dict[str, Any]] | None:
        if decided.step_type not in DECIDABLE:
            raise InvalidInput("only a recommendation or an escalation waits for a decision")
        rows = self._backend.snapshot_of(decided.session_id).session_rows(decided.session_id)
        for row in rows.select(["kind", "step_type", "parent_id", "attested_by", "step_id"]).to_pylist():
            answers = row["step_type"] == StepType.HUMAN_DECISION and row["parent_id"] == decided.step_id
            if answers and row["kind"] == "step" and (row["attested_by"] or "").startswith(APPROVER):
                # The columns only say where to look.
                step = self.replay(make_audit_id(decided.session_id, row["step_id"]))
                if (decision := read_decision(step, decided))["attributed"]:
                    return step, decision
        return None
