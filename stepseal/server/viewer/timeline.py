"""A session laid out for reading: calls beside their results, in pages."""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepseal.core.errors import NotFound
from stepseal.core.recorded import RecordedStep
from stepseal.core.step import StepType

PAGE_ROWS = 100


@dataclass
class Row:
    step: RecordedStep
    result: RecordedStep | None = None  # Shown beside it.
    partner: int | None = None  # The number of a call or result that has a row of its own.


class Page(NamedTuple):
    rows: list[Row]
    number: int
    last: int


def lay_out(steps: Sequence[RecordedStep]) -> list[Row]:
    """A result answers the oldest open call with its id, or else its tool's name.

    It moves up beside the call only past other tool steps. Past a thought or a conclusion, it would seem to
    have been known by then.
    """
    rows: list[Row] = []
    waiting: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    movable_from = 0
    for step in steps:
        if step.step_type == StepType.TOOL_CALL:
            waiting[_pairing(step)].append(len(rows))
        elif _answers(step) and (calls := waiting[_pairing(step)] or _just_called(step, rows, waiting)):
            call = rows[at := calls.popleft()]
            if at >= movable_from:
                call.result = step
            else:
                call.partner = step.step_number
                rows.append(Row(step, partner=call.step.step_number))
            continue
        elif step.step_type != "tool_start":
            movable_from = len(rows) + 1
        rows.append(Row(step))
    return rows


def turn_to(rows: list[Row], page: int, step_number: int | None) -> Page:
    """The page that holds the step, if one is asked for."""
    last = max(1, -(-len(rows) // PAGE_ROWS))
    if step_number is not None:
        holding = (
            at
            for at, row in enumerate(rows)
            if step_number in (row.step.step_number, row.result and row.result.step_number)
        )
        if (at := next(holding, None)) is None:
            raise NotFound(f"this session has no step {step_number:,}")
        page = at // PAGE_ROWS + 1
    page = min(page, last)
    return Page(rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS], page, last)


def repeats_input(step: RecordedStep) -> bool:
    """Whether the content only spells out the name and the input, as that of an imported call does."""
    return bool(step.content == f"{step.name}({json.dumps(step.input, sort_keys=True, ensure_ascii=False)})")


def _pairing(step: RecordedStep) -> tuple[str, str]:
    return ("id", step.tool_call_id) if step.tool_call_id else ("name", str(step.name or step.metadata.get("tool", "")))


def _answers(step: RecordedStep) -> bool:
    if step.step_type == StepType.OBSERVATION:  # What a person says in a chat answers no call.
        return step.metadata.get("role") not in ("user", "system", "developer")
    return step.step_type == StepType.TOOL_RESULT or (step.step_type == StepType.ERROR and bool(step.tool_call_id))


def _just_called(step: RecordedStep, rows: list[Row], waiting: dict[tuple[str, str], deque[int]]) -> deque[int] | None:
    """An answer that names no call or tool belongs to the call straight before it."""
    if rows and _pairing(step) == ("name", ""):
        calls = waiting[_pairing(rows[-1].step)]
        if calls and calls[0] == len(rows) - 1:
            return calls
    return None
