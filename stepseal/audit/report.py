"""The audit report of a session. It is always made from evidence, so ours and an auditor's are the same."""

from stepseal.audit.evidence import EvidenceCheck
from stepseal.core.decisions import human_decisions
from stepseal.core.errors import IntegrityError
from stepseal.core.recorded import RecordedStep, Trace
from stepseal.core.results.proofs import Headline, Integrity, Report
from stepseal.core.step import StepType
from stepseal.core.text import as_text
from stepseal.core.values import jsonable

_DECIDING = (
    StepType.DECISION,
    StepType.CONCLUSION,
    StepType.RECOMMENDATION,
    StepType.ESCALATION,
    StepType.HUMAN_DECISION,
)


def report_from_evidence(check: EvidenceCheck) -> Report:
    if not check.ok or check.trace is None:
        raise IntegrityError(f"no report is made from evidence that fails: {check.problems[0]}")
    integrity: Integrity = {
        "chain_valid": True,
        "problem": None,
        "complete": check.complete,
        "key": check.key,
        "checkpoint": check.checkpoint,
        "notes": check.notes,
    }
    return _report(check.trace, integrity)


def report_of_broken(trace: Trace) -> Report:
    return _report(
        trace,
        {
            "chain_valid": trace.chain_valid,
            "problem": trace.problem,
            "complete": False,
            "key": None,
            "checkpoint": None,
            "notes": [],
        },
    )


def _report(trace: Trace, integrity: Integrity) -> Report:
    times = [step.created_at for step in trace.steps if step.body is not None] or [trace.steps[0].received_at]
    decided = next((step for step in reversed(trace.steps) if step.verified and _decides(step)), None)
    return {
        "session_id": trace.session_id,
        "agent_id": trace.agent_id,
        "step_count": len(trace.steps),
        "integrity": integrity,
        "first_step_at": jsonable(min(times)),
        "last_step_at": jsonable(max(times)),
        "outcome": trace.outcome,
        "decision": _decision(decided) if decided else None,
        "human_decisions": human_decisions([step for step in trace.steps if step.verified]),
        "steps": [
            {**step.to_dict(), "withheld": step.body is None and step.verified and not step.erased}
            for step in trace.steps
        ],
    }


def _decides(step: RecordedStep) -> bool:
    return step.step_type in _DECIDING or (isinstance(step.reasoning, dict) and "decision" in step.reasoning)


def _decision(step: RecordedStep) -> Headline:
    said = step.reasoning.get("decision") if isinstance(step.reasoning, dict) else None
    if said is None and isinstance(step.content, dict):
        said = step.content.get("decision")
    return {
        "step_number": step.step_number,
        "step_type": str(step.step_type),
        "decision": said,
        "content": step.content,
        "attested_by": step.attested_by,
    }


def report_html(report: Report) -> str:
    """One static page, with no script and nothing fetched."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    templates.filters["text"] = as_text
    return templates.get_template("report.html").render(report)
