"""Which call a result answers. `paired_steps` in projections/sql/views.sql is the same rule, for SQL."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stepseal.core.recorded import RecordedStep
from stepseal.core.step import StepType
from stepseal.core.values import dumps


class _Side(NamedTuple):
    step: RecordedStep
    call_id: str | None
    tool: str | None


# What a call and its answer have in common, in each round.
_ROUNDS: tuple[Callable[[_Side], object], ...] = (
    lambda side: side.call_id or (side.tool,),
    lambda side: side.tool,
    lambda side: None,
)


def answers(steps: Iterable[RecordedStep]) -> dict[int, RecordedStep]:
    """The answer to each `tool_call` of a session that has one, by the call's step number.

    An answer takes the oldest open call with its id, or with its tool if neither has an id. Those left over try again
    by tool, and then by order alone. A pair never has two ids, or two tools unless it shares an id.
    """
    left = [_side(step) for step in steps if step.step_type == StepType.TOOL_CALL or _is_answer(step)]
    found: dict[int, RecordedStep] = {}
    for key in _ROUNDS:
        waiting: defaultdict[object, deque[_Side]] = defaultdict(deque)
        for side in left:
            calls = waiting[key(side)]
            if side.step.step_type == StepType.TOOL_CALL:
                calls.append(side)
            elif calls and _fits(call := calls.popleft(), side):
                found[call.step.step_number] = side.step
        taken = found.keys() | {step.step_number for step in found.values()}
        left = [side for side in left if side.step.step_number not in taken]
    return found


def _is_answer(step: RecordedStep) -> bool:
    if step.step_type == StepType.OBSERVATION:  # What a person says in a chat answers no call.
        return step.metadata.get("role") not in ("user", "system", "developer")
    return step.step_type == StepType.TOOL_RESULT or (step.step_type == StepType.ERROR and bool(step.tool_call_id))


def _side(step: RecordedStep) -> _Side:
    tool = step.metadata.get("tool") if step.name is None else step.name
    text = tool if tool is None or isinstance(tool, str) else dumps(tool).decode()
    return _Side(step, step.tool_call_id or None, text or None)


def _fits(call: _Side, answer: _Side) -> bool:
    if call.call_id and answer.call_id:
        return call.call_id == answer.call_id
    return not (call.tool and answer.tool) or call.tool == answer.tool
