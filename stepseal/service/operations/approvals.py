"""What waits for a person, and the person's decision."""

from typing import Any

import jiter

from stepseal.backend.database import query
from stepseal.backend.sessions import replay
from stepseal.backend.view import View
from stepseal.core.decisions import DECIDABLE, check_verdict, decision_step, decision_step_id, read_decision
from stepseal.core.errors import AlreadyDecided, IntegrityError, InvalidInput
from stepseal.core.identity import APPROVER
from stepseal.core.ids import audit_id as make_audit_id
from stepseal.core.policy import Labels
from stepseal.core.recorded import ERASED_TYPE, RecordedStep
from stepseal.core.redaction import redact_value
from stepseal.core.results.administration import Decision
from stepseal.core.step import StepType
from stepseal.core.values import jsonable
from stepseal.producers.publishers.outgoing import prepare
from stepseal.projections.sql.filters import page
from stepseal.projections.sql.statements import statement

STATUSES = ("pending", "decided", "all")


def approvals(view: View, status: str, limit: int | None, offset: int) -> list[dict[str, Any]]:
    if status not in STATUSES:
        raise InvalidInput(f"a status is one of: {', '.join(STATUSES)}")
    rows = query(view, statement("approvals"), {"status": status, **page(limit, offset)})
    for row in rows:
        for name in ("reasoning", "content") if row.pop("content_is_json") else ("reasoning",):
            row[name] = row[name] and jiter.from_json(row[name].encode())
    return rows


def decision(view: View, audit_id: str) -> Decision | None:
    return _decision_on(view, replay(view, audit_id))


def decide(view: View, audit_id: str, decision: str, reason: str | None, value: Any) -> Decision:
    """Only under a guard, which names the approver."""
    assert view.caller
    backend, decided = view.backend, replay(view, audit_id)
    if _decision_on(view, decided) is None:
        signer = backend.attester(required=True)
        assert signer
        verdict, given = check_verdict(decision, reason, value), jsonable([reason, value])
        said = redact_value(given, backend.redact)  # Only these: the approver's name and the hash are the proof.
        step = decision_step(decided, view.caller, verdict, *said) | {
            "metadata": None if said is given else {"redacted": True},
            "step_id": decision_step_id(decided, signer, backend.log.keyring().ledger),
            "purpose": view.purpose,
            "classification": backend.records.policy().classification(Labels.of(decided)),
        }
        (receipt,) = view.publish(backend.attested([prepare(step)], APPROVER + view.caller))
        if receipt.wait() == "sealed":
            if found := _decision_on(view, decided):
                return found
            raise IntegrityError("the attestation key was replaced while the decision was written; decide again")
    raise AlreadyDecided("the step has been decided, and a decision is final")


def _decision_on(view: View, decided: RecordedStep) -> Decision | None:
    if decided.erased:
        raise InvalidInput(f"the step was erased on {decided.erased_at:%Y-%m-%d}, so there is nothing to decide")
    if decided.step_type not in DECIDABLE:
        raise InvalidInput("only a recommendation or an escalation waits for a decision")
    rows = view.snapshot_of(decided.session_id).session_rows(decided.session_id)
    for row in rows.select(["kind", "step_type", "parent_id", "attested_by", "step_id"]).to_pylist():
        by_a_person = row["step_type"] == StepType.HUMAN_DECISION and (row["attested_by"] or "").startswith(APPROVER)
        if (
            row["kind"] == "step"
            and row["parent_id"] == decided.step_id
            and (by_a_person or row["step_type"] == ERASED_TYPE)
        ):
            # The columns only say where to look.
            step = replay(view, make_audit_id(decided.session_id, row["step_id"]))
            if (found := read_decision(step, decided))["attributed"] or (
                step.erased and step.parent_id == decided.step_id
            ):
                return found
    return None
