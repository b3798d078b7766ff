"""Leaves out what a session holds already, because the transport or `@recorded` saw the same call as a span did."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from stepseal.core.ids import keyed_step_id
from stepseal.producers.dialects.fields import as_object
from stepseal.producers.dialects.model import TOKEN_KEYS
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.otlp.history import mark
from stepseal.producers.recorder.recorder import RerunPeriod

SLACK_S = 1  # Both are timed by the agent's clock, but not at the same instant.
FIELDS = ("session_id", "step_type", "content", "name", "tool_call_id", "input", "error", "metrics")
"""What `heard` reads."""
_NO_CALL = dict.fromkeys(("name", "input", "tool_call_id"))
_TOOL_STEPS = ("tool_call", "tool_result")


class Heard(NamedTuple):
    """A step that did not come from a span. It holds no content."""

    session_id: str
    time_s: float
    signs: list[str]
    failed: bool
    step_id: str | None


def heard(step: Mapping[str, Any], time_s: float) -> Heard:
    signs = [*_signs(step), *_usage_signs(step)]
    if step["step_type"] == "model_result" and step.get("error"):
        signs.append("error")
    return Heard(step["session_id"], time_s, signs, bool(step.get("error")), step.get("step_id"))


def sessions_of(step: Draft) -> list[str]:
    """A sub-agent may name a session of its own while it runs in its parent's block."""
    return [step["session_id"], *filter(None, [step["metadata"].get("parent_session_id")])]


def period(steps: Iterable[Draft]) -> tuple[float, float]:
    times = [_time_s(step) for step in steps if step.get("created_at")]
    return min(times, default=0) - SLACK_S, max(times, default=0) + SLACK_S


def without_reruns(steps: list[Draft], reruns: Iterable[RerunPeriod]) -> list[Draft]:
    """A re-run emits its spans again, under the id of the session that it replays. Such a trace is left out whole."""
    periods = defaultdict(list)
    for rerun in reruns:
        periods[rerun.session_id].append(rerun)
    replayed = {
        step["metadata"]["trace_id"]
        for step in steps
        for rerun in periods.get(step["session_id"], ())
        if step.get("created_at") and rerun.start_s <= _time_s(step) <= rerun.end_s
    }
    return [step for step in steps if step["metadata"]["trace_id"] not in replayed] if replayed else steps


def _time_s(step: Draft) -> float:
    return datetime.fromisoformat(step["created_at"]).timestamp()


def without_echoes(steps: list[Draft], others: Iterable[Heard]) -> list[Draft]:
    """Each of `others` stands for at most one step, of a trace during which it was written."""
    waiting: dict[tuple[str, str], deque[Heard]] = defaultdict(deque)
    for other in sorted(others, key=lambda other: other.time_s):
        for sign in other.signs:
            waiting[other.session_id, sign].append(other)
    if not waiting:
        return steps
    traces = defaultdict(list)
    for step in steps:
        traces[step["metadata"]["trace_id"]].append(step)
    periods = {trace_id: period(members) for trace_id, members in traces.items()}
    used: set[tuple[int, bool]] = set()

    def take(step: Draft, signs: list[str], *, for_usage: bool) -> Heard | None:
        start, end = periods[step["metadata"]["trace_id"]]
        for queue in (waiting.get((session, sign)) for session in sessions_of(step) for sign in signs):
            while queue and (queue[0].time_s < start or (id(queue[0]), for_usage) in used):
                queue.popleft()
            if queue and queue[0].time_s <= end:
                used.add((id(queue[0]), for_usage))
                return queue[0]
        return None

    kept = []
    replaced: dict[str, str | None] = {}
    for step in map(dict, steps):
        if take(step, _usage_signs(step), for_usage=True):
            if step["step_type"] == "model_call":
                continue
            step["metrics"] = {name: value for name, value in step["metrics"].items() if name not in TOKEN_KEYS}
        if step.get("parent_id") in replaced:
            step["parent_id"] = replaced[step["parent_id"]]
        if same := take(step, _signs(step), for_usage=False):
            replaced[keyed_step_id(step["session_id"], step["idempotency_key"])] = same.step_id
            if step.get("error") and not same.failed:  # A prompt shows a tool's result, and not that it failed.
                kept.append(step | {"step_type": "error", "content": step["error"]})
            elif _usage_signs(step):
                kept.append(step | {"step_type": "model_call", "content": step["metadata"]["span_name"]} | _NO_CALL)
        else:
            kept.append(step)
    return kept


def _signs(step: Mapping[str, Any]) -> list[str]:
    kind, content = step["step_type"], step.get("content")
    if kind in _TOOL_STEPS:
        by_id = [mark(kind, step["tool_call_id"])] if step.get("tool_call_id") else []
        return [*by_id, mark(kind, step.get("name"), (step.get("input") or None) if kind == "tool_call" else content)]
    if kind == "error":
        return ["error"] if "span_id" in as_object(step.get("metadata")) else []
    return [mark(kind == "observation", content.strip() if isinstance(content, str) else content)]


def _usage_signs(step: Mapping[str, Any]) -> list[str]:
    counts = [as_object(step.get("metrics")).get(name) for name in TOKEN_KEYS[:2]]
    return [mark("usage", counts)] if any(counts) else []
