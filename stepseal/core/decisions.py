"""A person's decision: how it is bound to the step that was decided, and how that is checked."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal, get_args

from stepseal.core.errors import InvalidInput
from stepseal.core.identity import APPROVER
from stepseal.core.recorded import ERASED_TYPE
from stepseal.core.results.administration import Decision
from stepseal.core.statement import sign_statement
from stepseal.core.step import StepType

if TYPE_CHECKING:
    from stepseal.core.note import Signer
    from stepseal.core.recorded import RecordedStep

Verdict = Literal["approve", "override", "reject"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
DECIDABLE = (StepType.RECOMMENDATION, StepType.ESCALATION)


def check_verdict(decision: str, reason: str | None, value: Any) -> str:
    verdict = str(decision).strip().lower()
    if verdict not in VERDICTS:
        raise InvalidInput(f"a decision is one of: {', '.join(VERDICTS)}")
    if reason is not None and not isinstance(reason, str):
        raise InvalidInput("a reason is text")
    if verdict != "approve" and not (reason or "").strip():
        raise InvalidInput(f"give a reason to {verdict} a step")
    if verdict != "override" and value is not None:
        raise InvalidInput("only an override takes a value")
    return verdict


def decision_step_id(decided: RecordedStep, signer: Signer, ledger: str) -> str:
    """The same on every server, so a step is decided once; and unguessable, so no publisher can take it first.

    Ed25519 is deterministic, and this signature is never published.
    """
    return sha256(sign_statement(signer, "decision-id", ledger, {"hash": decided.hash}).encode()).hexdigest()[:32]


def decision_step(decided: RecordedStep, approver: str, verdict: str, reason: str | None, value: Any) -> dict[str, Any]:
    content = {"decision": verdict, "approver": approver, "reason": reason, "value": value}
    return {
        "session_id": decided.session_id,
        "agent_id": approver,
        "step_type": StepType.HUMAN_DECISION,
        "parent_id": decided.step_id,
        "stage": decided.stage,
        "subject_id": decided.subject_id,
        "content": content | {"decided_hash": decided.hash},
    }


def read_decision(step: RecordedStep, decided: RecordedStep | None) -> Decision:
    """What a `human_decision` step says, and whether it is proven. `decided` is the earlier step that it names."""
    said = step.content if isinstance(step.content, dict) else {"decision": ERASED_TYPE} if step.erased else {}
    attested = step.attested_by or ""
    problem = None
    if attested.startswith(APPROVER):
        if said.get("approver") != attested.removeprefix(APPROVER):
            problem = "it names another approver than the one attested"
        elif decided is None or said.get("decided_hash") != decided.hash:
            problem = "it is not bound to the hash of an earlier step"
    attributed = attested.startswith(APPROVER) and problem is None
    return {
        "step_number": step.step_number,
        "audit_id": step.audit_id,
        "attributed": attributed,
        "approver": said["approver"] if attributed else None,
        "decision": said.get("decision"),
        "reason": said.get("reason"),
        "value": said.get("value"),
        "decided_step_number": decided.step_number if decided and attributed else None,
        "decided_hash": said["decided_hash"] if attributed else None,
        "decided_at": step.received_at.isoformat(),
        "problem": problem,
    }


def human_decisions(steps: Sequence[RecordedStep]) -> list[Decision]:
    """Every `human_decision` of a session, each checked against the steps before it."""
    earlier: dict[str | None, RecordedStep] = {}
    decided: set[str | None] = set()
    found = []
    for step in steps:
        if step.step_type == StepType.HUMAN_DECISION or (step.erased and step.parent_id):
            decision = read_decision(step, earlier.get(step.parent_id))
            if decision["attributed"]:
                if decision["decided_hash"] in decided:
                    decision["problem"] = "the step had already been decided"
                decided.add(decision["decided_hash"])
            found.append(decision)
        earlier[step.step_id] = step
    return found
