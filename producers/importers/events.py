"""Records that are one step each: our own, decision logs, audit trails and any other flat log."""

import ast
import json
import re
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.step import Step, StepType
from stepseal.core.text import normalized
from stepseal.core.times import read_time
from stepseal.producers.dialects.fields import embedded_json, keep, label
from stepseal.producers.dialects.messages import read_message
from stepseal.producers.dialects.model import Message
from stepseal.producers.dialects.steps import Draft, steps_of
from stepseal.producers.importers.earlier import keep_released_usage
from stepseal.producers.importers.numbers import MARKS, read_number
from stepseal.producers.importers.record import Cells

_FIELDS = frozenset(Step.model_fields)
_ALIASES = {
    "session_id": ("session", "conversation_id", "thread_id", "run_id", "case_id", "alert_id", "trace_id"),
    "agent_id": ("agent", "agent_name"),
    "step_type": ("event_type", "event", "type", "kind"),
    "content": ("detail", "details", "message", "text"),
    "created_at": ("timestamp", "time", "ts", "datetime", "date"),
    "name": ("tool", "tool_name", "step"),
}
_OBJECTS = ("metadata", "metrics", "facts", "provenance")
_STRUCTURED = (*_OBJECTS, "input", "context", "output", "reasoning")
_LABELS = _FIELDS - {*_STRUCTURED, "content", "created_at", "error"}
_SHARED = ("session_id", "agent_id", "created_at", "stage", "subject_id", "purpose", "classification")
_BUILT_IN_TYPES = frozenset(StepType)
_STEP_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_:-]{0,63}")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_CALL = re.compile(r"([A-Za-z_][\w.-]{0,200})\((.*)\)", re.DOTALL)
_MAX_PARSED_CALL_CHARS = 100_000
_MAX_WAITING = 10_000


def parse_map(pairs: Iterable[str]) -> dict[str, str]:
    """`FIELD=SOURCE` texts, as the source of each field."""
    sources = {}
    for pair in (each for text in pairs for each in re.split(r",(?=[^,=]+=)", text)):
        field, _, source = (part.strip() for part in pair.partition("="))
        if not _is_field(field) and _is_field(source):
            field, source = source, field
        sources[field] = source
    check_map(sources)
    return sources


def check_map(sources: Mapping[str, str]) -> None:
    for field, source in sources.items():
        if not _is_field(field) or not source:
            raise InvalidInput(
                f"--map {field!r:.60}: write FIELD=SOURCE, as in session_id=ticket. FIELD is messages or one "
                f"of {', '.join(Step.model_fields)}"
            )


def _is_field(name: str) -> bool:
    field, _, inner = name.partition(".")
    return field in _STRUCTURED if inner else field in _FIELDS or field == "messages"


def rename(record: dict[str, Any], sources: Mapping[str, str], used: set[str]) -> dict[str, Any]:
    """Apply `--map`, and add the fields whose source was found to `used`."""
    keys = {_plain_name(key): key for key in record}
    found = {}
    for field, source in sources.items():
        if (key := source if source in record else keys.get(_plain_name(source))) is not None:
            found[field] = record[key], key
        else:
            value: Any = record
            for part in source.split("."):
                value = embedded_json(value)
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None:
                found[field] = value, ""
    used.update(found)
    moved = {key for _, key in found.values()}
    renamed = type(record)()
    for key, value in record.items():
        if key not in moved:
            renamed[f"_{key}" if _plain_name(key) in found else key] = value
    renamed.update((field, value) for field, (value, _) in found.items())
    return renamed


@lru_cache(4096)
def _plain_name(key: str) -> str:
    """`Session ID`, `sessionId` and `session-id` are all `session_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", normalized(key, "NFKC").strip().lstrip("@")).lower()


@lru_cache(256)
def _layout(keys: tuple[str, ...]) -> dict[str, str]:
    """The key that holds each field of a step."""
    names = {_plain_name(key): key for key in keys} | {key: key for key in keys if key in _FIELDS}
    layout = {field: key for field, key in names.items() if field in _FIELDS}
    for field, aliases in _ALIASES.items():
        if field not in layout and (alias := next((each for each in aliases if each in names), None)):
            layout[field] = names[alias]
    if "date" in names and _plain_name(layout["created_at"]) == "time":
        layout["date"] = names["date"]
    if "step_type" not in layout and "role" in names:
        layout["role"] = names["role"]
    if _plain_name(layout.get("step_type", "")) == "step_type" and "name" not in names:
        layout.pop("name", None)  # In our own format, `tool` and `step` are the writer's own fields.
    return layout


def has_fields(record: dict[str, Any], *fields: str) -> bool:
    """Under any of the names that they go by."""
    return _layout(tuple(record)).keys() >= set(fields)


def is_own(record: dict[str, Any]) -> bool:
    """Whether the record uses our names, and so means what it says."""
    return _plain_name(_layout(tuple(record)).get("step_type", "")) == "step_type"


def as_message(record: dict[str, Any]) -> dict[str, Any]:
    """With `role` and `content` under those names, however a sheet's header spells them."""
    layout = _layout(tuple(record))
    names = {layout[field]: field for field in ("role", "content", "created_at") if field in layout}
    if "role" not in layout or ("role" in record and "content" in record):
        return record
    return {names.get(key, key): value for key, value in record.items()}


def inherit(record: dict[str, Any], outer: dict[str, Any], first: bool) -> dict[str, Any]:
    """A list's items share the session and agent named around it. The first keeps the other fields."""
    own, around = _layout(tuple(record)), _layout(tuple(outer))
    shared = {field: around[field] for field in ("session_id", "agent_id") if field in around}
    record = {field: outer[key] for field, key in shared.items() if field not in own} | record
    if first and (others := {key: value for key, value in outer.items() if key not in shared.values()}):
        keep(record, {"file": others})
    return record


def event_steps(record: dict[str, Any], date_order: str | None) -> tuple[list[Draft], Message | None]:
    """One step, or several for a chat message that calls tools; and the message, if the record is one."""
    layout = _layout(tuple(record))
    rest = dict(record)
    step = {field: rest.pop(key) for field, key in layout.items()}
    if "date" in step:
        day = step.pop("date")
        if _TIME_OF_DAY.match(time := str(step["created_at"] or "").strip()) or not time:
            step["created_at"] = f"{day or ''} {time}".strip()
        else:
            rest[layout["date"]] = day
    if isinstance(record, Cells):
        step = {
            field: _cell(field, text, record.separator)
            for field, text in step.items()
            if text.strip() or field == "content"
        }
        rest = {key: _cell("", text, record.separator) for key, text in rest.items() if text.strip()}
    for field in _LABELS.intersection(step):
        if isinstance(step[field], str) or label(step[field]):
            step[field] = label(step[field])
    if step.get("created_at") in (None, ""):
        step.pop("created_at", None)
    else:
        step["created_at"] = read_time(step["created_at"], date_order)
    if step.get("session_id") is None:
        raise _missing("session_id", record)
    if not is_own(record):
        for field in [field for field in step if not _fits(field, step[field])]:
            rest[layout[field]] = step.pop(field)
        _unwrap_message(step, rest, layout)
    _nest(step, rest)

    if role := step.pop("role", None):
        return _message_steps(step, rest | {"role": role})
    _complete(step, record)
    if rest and isinstance(metadata := step.get("metadata") or {}, dict):
        keep(metadata, rest)
        step["metadata"] = metadata
    return [{field: value for field, value in step.items() if value is not None or field == "content"}], None


def _message_steps(line: Draft, fields: dict[str, Any]) -> tuple[list[Draft], Message]:
    """The line's own id and measures go on one step: on all, they would clash and be counted twice."""
    fields |= {name: line.pop(name) for name in ("content", "name", "tool_call_id") if name in line}
    message = read_message(fields)
    if not message.is_revised:
        keep_released_usage(message)
    first, *others = steps_of(message)
    for field, value in line.items():
        if field not in first:
            first[field] = value
        elif isinstance(value, dict) and isinstance(first[field], dict):
            keep(first[field], value)
        elif value is not None:
            keep(first["metadata"], {field: value})
    shared = {field: line[field] for field in _SHARED if field in line}
    if line_id := line.get("idempotency_key") or line.get("step_id"):
        others = [step | {"idempotency_key": f"{line_id}:{n}"} for n, step in enumerate(others, 2)]
    return [first, *(shared | step for step in others)], message


def _unwrap_message(step: Draft, rest: dict[str, Any], layout: dict[str, str]) -> None:
    """A log's line may be a chat message that has a type too, or may hold one."""
    if isinstance(inner := step.get("content"), dict) and label(inner.get("role")) and "content" in inner:
        inner = dict(inner)
        if "role" in step:
            rest[f"_{layout['role']}"] = step["role"]
        step |= {name: inner.pop(name) for name in ("role", "content")}
        keep(rest, inner)
    elif step.get("step_type") == "message" and label(rest.get("role")):
        step["role"] = rest.pop("role")
    else:
        return
    if "step_type" in step:
        keep(rest, {layout["step_type"]: step.pop("step_type")})


def _missing(field: str, record: dict[str, Any]) -> InvalidInput:
    if field in _layout(tuple(record)):
        return InvalidInput(f"{field} is empty")
    return InvalidInput(f"no {field} among {', '.join(map(repr, record)):.200}: name its field with --map {field}=NAME")


def _cell(field: str, text: str, separator: str) -> Any:
    if field.endswith("_id") and _ROUNDED.fullmatch(text):  # Different ids would become one.
        raise InvalidInput(f"{field} {text} was rounded by a spreadsheet: format the column as text and save again")
    if field in _LABELS or field in ("created_at", "error", "role"):
        return text
    if field not in ("content", "reasoning") and (number := _number(text, separator)) is not None:
        return number
    value = embedded_json(text)
    if value is text and field in _STRUCTURED and text.startswith("{"):
        return _python_literal(text) or text  # As pandas writes a dict.
    return value


def _number(text: str, separator: str) -> int | float | None:
    """Only what reads one way. 007, 1.10, 1,234 and long runs of digits may be codes, and stay text."""
    readings = {read_number(text, mark) for mark in (MARKS if separator == ";" else ".")} - {None}
    if len(readings) != 1:
        return None
    [number] = readings
    if _PLAIN_NUMBER.fullmatch(text):
        return number if str(number) == text and len(text) < 19 else None
    return number if isinstance(number, float) else None  # 555 123 is as likely a phone number.


def _fits(field: str, value: Any) -> bool:
    if value is None or field in ("session_id", "step_type"):
        return True
    if field in _OBJECTS:
        return isinstance(value, dict)
    if field == "reasoning":
        return isinstance(value, dict | str)
    if field == "step_id":
        return isinstance(value, str) and bool(_STEP_ID.fullmatch(value))
    return isinstance(value, str) or (field not in _LABELS and field != "error")


def _nest(step: Draft, rest: dict[str, Any]) -> None:
    """A column such as `context.floor` is a key of `context`."""
    for key in [key for key in rest if "." in key]:
        field, _, inner = key.partition(".")
        if (field := field.lower()) in _STRUCTURED and isinstance(holder := step.get(field) or {}, dict):
            keep(holder, {inner: rest.pop(key)})
            step[field] = holder


def _complete(step: Draft, record: dict[str, Any]) -> None:
    """A decision log has no content of its own, and may have no type."""
    reasoning = step.get("reasoning")
    if step.get("step_type") is None:
        if not reasoning:
            raise _missing("step_type", record)
        step["step_type"] = "decision"
    elif isinstance(kind := step["step_type"], str) and (plain := _plain_name(kind).rstrip(".")) in _BUILT_IN_TYPES:
        step["step_type"] = plain
    if "content" not in step:
        thought = reasoning.get("thought") or reasoning.get("decision") if isinstance(reasoning, dict) else reasoning
        said = (each for each in (thought, step.get("output"), step.get("input"), reasoning) if each is not None)
        step["content"] = next(said, None)
        if step["content"] is None and (is_own(record) or len(record) <= len(_layout(tuple(record)))):
            raise _missing("content", record)


def _python_literal(text: str) -> Any:
    if len(text) > _MAX_PARSED_CALL_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


class ToolNames:
    """Names the tool steps of a log that writes a call as `tool(arguments)` and its result bare."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[Draft]] = {}
        self._calling: set[str] = set()

    def fill(self, step: Draft) -> bool:
        """False for a result that says nothing of its call, when no call is waiting either."""
        session, kind = step["session_id"], step["step_type"]
        if not isinstance(session, str):
            return True
        if kind == "tool_call":
            self._read_call(step)
            if session not in self._calling:  # Calls of an earlier round will not be answered now.
                self._waiting.pop(session, None)
            self._calling.add(session)
            waiting = self._waiting.setdefault(session, deque(maxlen=100))
            waiting.append({field: step[field] for field in ("name", "tool_call_id") if field in step})
            if len(self._waiting) > _MAX_WAITING:
                self._calling.discard(oldest := next(iter(self._waiting)))
                del self._waiting[oldest]
        else:
            self._calling.discard(session)
        if kind == "tool_result" and "name" not in step and "tool_call_id" not in step:
            if not self._waiting.get(session):
                return False
            step.update(self._waiting[session].popleft())
        if kind in ("tool_call", "tool_result") and "name" in step:
            step.setdefault("metadata", {}).setdefault("tool", step["name"])
        return True

    @staticmethod
    def _read_call(step: Draft) -> None:
        content = step["content"]
        if isinstance(content, str) and (call := _CALL.fullmatch(content.strip())):
            step.setdefault("name", call[1])
            arguments = embedded_json(call[2])
            if isinstance(arguments, str):
                arguments = _python_literal(arguments) or arguments or None
            step.setdefault("input", arguments)
        elif isinstance(content, dict) and (name := label(content.get("tool") or content.get("name"))):
            step.setdefault("name", name)
            step.setdefault("input", embedded_json(content.get("arguments", content.get("args"))))
