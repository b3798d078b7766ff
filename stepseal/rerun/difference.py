"""Where two values, or two sessions, differ."""

import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

from stepseal.core.recorded import RecordedStep, Trace, require_valid
from stepseal.core.results.experiments import Difference, Parting, SessionDiff, Side
from stepseal.core.text import as_line
from stepseal.core.values import dumps

FORK = "fork"
ABSENT = "(absent)"

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=[>;,])")
_MAX_SHOWN = 20
_COMPARED = ("step_type", "name", "stage", "input", "context", "content", "output", "error", "reasoning", "facts")
_missing = object()


def stable(value: Any) -> Any:
    """JSON data without what differs between equal runs: addresses in reprs, key order, and 1.0 for 1."""
    if isinstance(value, dict):
        return {key: stable(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [stable(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return _ADDRESS.sub("", value) if isinstance(value, str) else value


def differences(a: Any, b: Any) -> list[Difference]:
    """The first few paths at which two JSON values differ, each with both values."""
    return list(islice(_walk(stable(a), stable(b), ()), _MAX_SHOWN))


def _walk(a: Any, b: Any, path: tuple[str, ...]) -> Iterator[Difference]:
    """The path stays in parts, or a long key would be copied for every item under it."""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _walk(a.get(key, _missing), b.get(key, _missing), (*path, ".", key) if any(path) else (key,))
    elif isinstance(a, list) and isinstance(b, list):
        for index, pair in enumerate(zip_longest(a, b, fillvalue=_missing)):
            yield from _walk(*pair, (*path, f"[{index}]"))
    elif a != b or type(a) is not type(b):
        yield {"path": "".join(path), "a": ABSENT if a is _missing else a, "b": ABSENT if b is _missing else b}


def describe(difference: Difference, a_label: str, b_label: str) -> str:
    """One line. Long texts are shown from just before the place where they part."""
    a, b = difference["a"], difference["b"]
    if isinstance(a, str) and isinstance(b, str):
        same = next((index for index, (x, y) in enumerate(zip_longest(a, b)) if x != y), 0)
        if same > 60:
            a, b = f"…{a[same - 30 :]}", f"…{b[same - 30 :]}"
    a, b = (each if each == ABSENT else as_line(dumps(each).decode(), 160) for each in (a, b))
    return f"{as_line(difference['path'] or 'value')}: {a_label} {a}, {b_label} {b}"


def diff_sessions(a: Trace, b: Trace) -> SessionDiff:
    """Step by step, leaving out what no two runs share: ids, times, metrics and metadata."""
    steps_a, steps_b = (
        [step for step in trace.steps if step.step_type != FORK] for trace in map(require_valid, (a, b))
    )
    common = 0
    parting: Parting | None = None
    for one, other in zip_longest(steps_a, steps_b):
        found = differences(_substance(one), _substance(other)) if one and other else []
        if found or not (one and other):
            parting = {
                "a": one.to_dict() if one else None,
                "b": other.to_dict() if other else None,
                "differences": found,
            }
            break
        common += 1
    return {"a": _side(a), "b": _side(b), "same": parting is None, "common_steps": common, "parting": parting}


def _side(trace: Trace) -> Side:
    fork = next((step.metadata for step in trace.steps[:1] if step.step_type == FORK), None)
    return {"session_id": trace.session_id, "steps": len(trace.steps), "outcome": trace.outcome, "fork": fork}


def _substance(step: RecordedStep) -> dict[str, Any]:
    fields = {name: getattr(step, name) for name in _COMPARED}
    if step.metadata.get("recorder") == "http" and step.step_type == "model_result":
        fields["output"] = None  # The raw reply has its own id and time; what it says is in the other steps.
    if step.metadata.get("recorder") and step.input is not None:
        fields["content"] = None  # It only repeats the input.
    if step.step_type == "session_end":
        fields["outcome"] = step.metadata.get("outcome")
    return fields | {"step_type": str(step.step_type)}
