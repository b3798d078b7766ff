"""Feeding recorded decisions to a policy, with some of their fields changed."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from copy import deepcopy
from typing import Any, cast

from stepseal.core.arguments import Policy
from stepseal.core.errors import InvalidInput
from stepseal.core.recorded import RecordedStep, Trace, require_valid
from stepseal.core.results.experiments import Backtest, LeftOut, WhatIf
from stepseal.core.text import as_line
from stepseal.core.values import jsonable
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.producers.publishers.outlet import diverted
from stepseal.producers.publishers.receipt import Receipt
from stepseal.rerun.overrides import Overrides
from stepseal.rerun.playback import unwritten

_DECIDING = ("decision", "conclusion", "recommendation", "escalation")
_NOT_THE_AGENTS = ("tool_call", "tool_start", "tool_result", "model_call", "model_result", "human_decision")
_DECISION_KEYS = ("decision", "action")


class PolicyFailed(InvalidInput):
    pass


class _Discarded:
    """A policy may be the agent's own code, which logs its steps."""

    def divert(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        return unwritten(steps)


def check_policy(policy: Policy) -> None:
    try:
        inspect.signature(policy).bind(None, None)
    except (TypeError, ValueError):
        raise InvalidInput("a policy is a function of two arguments: a decision's input, and its context") from None


def what_if(trace: Trace, policy: Policy, values: Mapping[str, Any] | None) -> WhatIf:
    check_policy(policy)
    if (result := simulate(require_valid(trace), policy, overrides := Overrides(values or {}))) is None:
        raise InvalidInput(
            f"session {trace.session_id!r} has no decision to simulate: "
            "a step needs `input` or `context`, and `reasoning.decision`"
        )
    overrides.require_matched()
    return cast(WhatIf, result)


def simulate(trace: Trace, policy: Policy, overrides: Overrides) -> dict[str, Any] | None:
    """None if the session has no decision to feed to a policy."""
    steps: list[dict[str, Any]] = []
    first_change: int | None = None
    ending: tuple[int, Any] | None = None
    for step in trace.steps:
        if (recorded := _recorded(step)) is None:
            continue
        fields = {"input": {} if step.input is None else step.input, "context": step.context or {}}
        baseline = _ask(policy, deepcopy(fields), step)
        simulated = _ask(policy, overrides.apply(fields), step) if overrides.values else baseline
        changed = not _agrees(simulated, recorded)
        steps.append(
            {
                "step_number": step.step_number,
                "name": step.name,
                "input": step.input,
                "recorded": recorded,
                "baseline": baseline,
                "simulated": simulated,
                "changed": changed,
                "policy_disagrees": not _agrees(baseline, recorded),
                "hypothetical": first_change is not None,
            }
        )
        if changed and first_change is None:
            first_change = step.step_number
        if ending is None and simulated["outcome"] is not None:
            ending = step.step_number, simulated["outcome"]
    if not steps:
        return None

    last = steps[-1]
    recorded_outcome = last["recorded"]["decision"] if trace.outcome is None else trace.outcome
    outcome, flipped, ended_at = recorded_outcome, False, last["step_number"]
    if first_change is not None:
        # The policy and the record may have different words for outcomes, so decisions say whether it flipped.
        ended_at = ending[0] if ending else ended_at
        final = next(each for each in steps if each["step_number"] == ended_at)["simulated"]["decision"]
        flipped = not _same(final, last["recorded"]["decision"]) and not (ending and _same(ending[1], outcome))
        if flipped:
            outcome = ending[1] if ending else final
    return {
        "session_id": trace.session_id,
        "recorded_outcome": recorded_outcome,
        "simulated_outcome": outcome,
        "flipped": flipped,
        "first_change": first_change,
        "outcome_hypothetical": first_change is not None and ended_at > first_change,
        "disagreements": [each["step_number"] for each in steps if each["policy_disagrees"]],
        "steps": steps,
    }


def backtest(
    traces: Iterable[Trace], policy: Policy, values: Mapping[str, Any] | None, progress: Callable[[int], None] | None
) -> Backtest:
    """Keeps a line for each session that would change, and only counts the others."""
    check_policy(policy)
    overrides = Overrides(values or {})
    counts: Counter[str] = Counter()
    flips: Counter[tuple[str, str]] = Counter()
    changes, broken, failures = list[Any](), list[LeftOut](), list[LeftOut]()
    for trace in traces:
        if progress:
            progress(1)
        if trace.problem is not None:
            broken.append({"session_id": trace.session_id, "problem": trace.problem})
            continue
        if any(step.erased for step in trace.steps):
            counts["with_erased_steps"] += 1
            continue
        try:
            result = simulate(trace, policy, overrides)
        except PolicyFailed as error:
            failures.append({"session_id": trace.session_id, "problem": str(error)})
            continue
        if result is None:
            counts["without_decisions"] += 1
            continue
        steps = result.pop("steps")
        counts.update(sessions=1, decisions=len(steps), changed_decisions=sum(each["changed"] for each in steps))
        counts.update(flipped=int(result["flipped"]), policy_disagrees=int(bool(result["disagreements"])))
        if result["first_change"] is not None:
            changes.append(result)
        if result["flipped"]:
            flips[as_line(result["recorded_outcome"]), as_line(result["simulated_outcome"])] += 1
    if failures and not counts["sessions"]:
        raise InvalidInput(failures[0]["problem"])
    if counts["sessions"]:
        overrides.require_matched()
    elif not broken:
        erased = f"; {counts['with_erased_steps']:,} have erased steps" if counts["with_erased_steps"] else ""
        raise InvalidInput(f"no session that matches has a decision with an input or a context{erased}")
    return {
        "sessions": counts["sessions"],
        "flipped": counts["flipped"],
        "decisions": counts["decisions"],
        "changed_decisions": counts["changed_decisions"],
        "policy_disagrees": counts["policy_disagrees"],
        "without_decisions": counts["without_decisions"],
        "with_erased_steps": counts["with_erased_steps"],
        "flips": [{"recorded": a, "simulated": b, "sessions": count} for (a, b), count in flips.most_common()],
        "changes": changes,
        "failures": failures,
        "broken": broken,
    }


def _recorded(step: RecordedStep) -> dict[str, Any] | None:
    if step.step_type in _NOT_THE_AGENTS or (step.input is None and step.context is None):
        return None
    decision = _named(step.reasoning) if isinstance(step.reasoning, dict) else None
    if decision is None:
        decision = _named(step.output)
    if decision is None and step.step_type in _DECIDING:
        said = (_named(step.content), None if isinstance(step.output, dict) else step.output, step.content)
        decision = next((each for each in said if each is not None), None)
    return None if decision is None else {"decision": decision, "output": step.output}


def _named(value: Any) -> Any:
    if not isinstance(value, dict):
        return None
    return next((value[key] for key in _DECISION_KEYS if value.get(key) is not None), None)


def _ask(policy: Policy, fields: dict[str, Any], step: RecordedStep) -> dict[str, Any]:
    where = f"step {step.step_number} of {step.session_id!r}"
    try:
        with diverted(_Discarded()):
            answer = policy(fields["input"], fields["context"])
            if inspect.iscoroutine(answer):
                with ThreadPoolExecutor(1) as pool:  # The caller may be in an event loop already.
                    answer = pool.submit(copy_context().run, asyncio.run, answer).result()
        answer = jsonable(answer)
    except Exception as error:
        raise PolicyFailed(f"the policy failed at {where}: {type(error).__name__}: {error}") from error
    output = answer if isinstance(answer, dict) else {}
    if (decision := _named(answer) if output else answer) in (None, {}):
        raise PolicyFailed(f'the policy gave no decision at {where}: return one, or a mapping with "decision"')
    return {"decision": decision, "outcome": output.pop("outcome", None), "output": output or None}


def _agrees(simulated: dict[str, Any], recorded: dict[str, Any]) -> bool:
    """In the decision, and in each field of the output that both have, such as a price."""
    ours, theirs = simulated["output"] or {}, recorded["output"] if isinstance(recorded["output"], dict) else {}
    shared = (ours.keys() & theirs.keys()).difference(_DECISION_KEYS)
    return _same(simulated["decision"], recorded["decision"]) and all(ours[key] == theirs[key] for key in shared)


def _same(a: Any, b: Any) -> bool:
    return a.casefold() == b.casefold() if isinstance(a, str) and isinstance(b, str) else bool(a == b)
