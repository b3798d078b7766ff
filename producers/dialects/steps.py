"""A message as steps."""

from collections import deque
from itertools import groupby
from typing import Any

from stepseal.producers.dialects.fields import as_text, keep, set_fields
from stepseal.producers.dialects.model import Attachment, Call, Message, Part, Result, Text, Thinking

Draft = dict[str, Any]
"""A step's fields, still without its session, agent and key."""

_MAX_SUMMARY_CHARS = 4000
_MAX_LABEL_CHARS = 1024


def steps_of(message: Message) -> list[Draft]:
    """At least one step. The first carries the usage, so that it counts once, and the fields that have no place."""
    steps: list[Draft] = []
    for is_said, group in groupby(message.parts or [Text("")], lambda part: isinstance(part, Text | Attachment)):
        parts = list(group)
        steps += [_said(message.role, parts)] if is_said else map(part_step, parts)
    if message.usage:
        steps[0]["metrics"] = message.usage.metrics
    if message.model:
        for step in steps:
            step["provenance"] = {"model_id": message.model[:_MAX_LABEL_CHARS]}
    keep(steps[0]["metadata"], set_fields(message.extra))
    return steps


def part_step(part: Part) -> Draft:
    """For a call or a result that came without a message around it."""
    match part:
        case Call():
            step = _tool_step("tool_call", part.name, part.id)
            shown = "" if part.arguments in (None, {}) else as_text(part.arguments)
            if len(shown) > _MAX_SUMMARY_CHARS:  # `input` has them in full.
                shown = shown[:_MAX_SUMMARY_CHARS] + "…"
            step |= {"content": f"{step.get('name', 'tool')}({shown})", "input": part.arguments}
        case Result():
            step = _tool_step("tool_result", part.name, part.call_id) | {"content": part.content}
            if part.error:
                step["error"] = part.error[:_MAX_SUMMARY_CHARS]
        case Thinking():
            step = _said("assistant", [Attachment(part.text or "[thinking withheld by the model's provider]")])
            step["metadata"] |= {"thinking": True} if part.text else {"thinking": True, "redacted": True}
        case _:
            return _said("assistant", [part])
    keep(step["metadata"], set_fields(part.extra))
    return step


def conclude(steps: list[Draft]) -> None:
    """Make a reply's text its conclusion, unless the reply goes on to use a tool."""
    for step in reversed(steps):
        if step["step_type"] in ("tool_call", "tool_result"):
            return
        if step["metadata"].get("role") == "assistant" and not step["metadata"].get("thinking"):
            step["step_type"] = "conclusion"
            return


def name_tool(step: Draft, name: str | None) -> None:
    if name:
        step["name"] = step["metadata"]["tool"] = name[:_MAX_LABEL_CHARS]


def pair_results(steps: list[Draft]) -> None:
    """Give each result the name and id of its call, where it has only one of them or neither."""
    names: dict[str, str | None] = {}
    waiting: dict[str | None, deque[Draft]] = {}  # The latest calls, by name, and all of them under None.
    previous = None
    for step in steps:
        if step["step_type"] == "tool_call":
            if previous != "tool_call":
                waiting = {}
            for name in {None, step.get("name")}:
                waiting.setdefault(name, deque()).append(step)
            if "tool_call_id" in step:
                names[step["tool_call_id"]] = step.get("name")
        elif step["step_type"] == "tool_result":
            if "tool_call_id" in step:
                name_tool(step, step.get("name") or names.get(step["tool_call_id"]))
            elif calls := waiting.get(step.get("name")):
                call = calls.popleft()
                name_tool(step, call.get("name"))
                if "tool_call_id" in call:
                    step["tool_call_id"] = call["tool_call_id"]
        previous = step["step_type"]


def _tool_step(step_type: str, name: str | None, call_id: str | None) -> Draft:
    step: Draft = {"step_type": step_type, "metadata": {}}
    name_tool(step, name)
    if call_id:
        step["tool_call_id"] = call_id[:_MAX_LABEL_CHARS]
    return step


def _said(role: str, parts: list[Part]) -> Draft:
    """Text and pictures that follow each other make one step."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    others = [
        part.value if isinstance(part, Attachment) else part.extra  # Citations, for one.
        for part in parts
        if isinstance(part, Attachment) or part.extra
    ]
    step: Draft = {"step_type": "reasoning" if role == "assistant" else "observation", "metadata": {"role": role}}
    step["content"] = "\n".join(texts) if texts else others[0] if len(others) == 1 else others
    if texts and others:
        step["metadata"]["parts"] = others
    return step
