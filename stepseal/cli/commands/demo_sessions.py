"""The made-up sessions that `stepseal demo` records: three loan applications, one of them mishandled."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

_Said = tuple[float, str, str, dict[str, Any]]  # Seconds taken, type, content, other fields.


def loan_sessions(first_number: int, now: datetime) -> Iterator[dict[str, Any]]:
    runs = (
        (_application(18_000, 764, 0.22, "approve", 0.96), "approved"),
        (_application(42_000, 655, 0.44, "escalate", 0.52), "escalated"),
        (_application(45_000, 648, 0.47, "approve", 0.41), "approved"),  # Should have been escalated.
    )
    for number, (steps, outcome) in enumerate(runs):
        at = now - timedelta(minutes=30 - 9 * number)
        ids = {"session_id": f"loan-{first_number + number}", "agent_id": "underwriter"}
        for seconds, step_type, content, fields in (*steps, (0.1, "session_end", outcome, {})):
            at += timedelta(seconds=seconds)
            yield {**ids, "step_type": step_type, "content": content, "created_at": at, **fields}


def _application(amount: int, score: int, debt_ratio: float, decision: str, confidence: float) -> Iterator[_Said]:
    call = {"stage": "checks", "name": "credit_bureau", "tool_call_id": "call-1", "metadata": {"tool": "credit_bureau"}}
    report = {"score": score, "debt_to_income": debt_ratio}
    policy = {"min_score": 660, "max_debt_to_income": 0.43}
    within = score >= policy["min_score"] and debt_ratio <= policy["max_debt_to_income"]

    yield 0, "observation", f"Application for a personal loan of ${amount:,} over 60 months", {"stage": "intake"}
    yield 0.9, "planning", "Pull the credit report, then compare it with the lending policy", {"stage": "intake"}
    yield 0.3, "tool_call", "Fetch the applicant's credit report", {**call, "input": {"report": "full"}}
    yield 1.4, "tool_result", f"Score {score}, debt-to-income {debt_ratio:.0%}", {**call, "output": report}
    thought = (
        f"A score of {score} and debts at {debt_ratio:.0%} of income are {'within' if within else 'outside'} policy"
    )
    metrics = {"input_tokens": 812, "output_tokens": 96, "latency_ms": 2100}
    yield 2.1, "reasoning", thought, {"stage": "decide", "metrics": metrics}

    reasoning = {"considerations": ["credit score", "debt-to-income"], "decision": decision, "confidence": confidence}
    fields = {"stage": "decide", "input": {"amount": amount, **report}, "context": policy, "reasoning": reasoning}
    if decision == "escalate":
        yield 0.6, "escalation", "Borderline on both counts, so a credit officer should decide", fields
    else:
        yield 0.6, "conclusion", f"Approve ${amount:,}" + ("" if within else "; the gap to policy is small"), fields
