"""One message in any dialect: OpenAI, Anthropic, Gemini, Bedrock, LangChain, Inspect, Vercel or OpenTelemetry."""

from typing import Any

from stepseal.producers.dialects.fields import as_list, as_object, embedded_json, label, lookup, take
from stepseal.producers.dialects.model import Attachment, Call, Message, Part, Text, Thinking
from stepseal.producers.dialects.parts import BOOKKEEPING, is_result, read_parts, stands_alone
from stepseal.producers.dialects.steps import Draft, steps_of
from stepseal.producers.dialects.tools import ITEM_KINDS, read_call, read_result
from stepseal.producers.dialects.usage import read_usage

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "agent": "assistant", "function": "tool"}
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_SPEAKERS = frozenset({*_ROLES.values(), "system", "developer", "message"})
_UNREAD_CALLS = ("toolInvocations", "function_calls", "functionCall", "tool_use", "tool_uses", "tool_call")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    return (
        isinstance(value.get("role"), str)
        or (kind in ("human", "ai") and "content" in value)
        or (kind in _LANGCHAIN_TYPES and value.keys() >= {"content", "additional_kwargs"})
        or (kind in ITEM_KINDS and ("call_id" in value or ("id" in value and not kind.startswith("function"))))
        or kind in ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")
        or (kind == "reasoning" and "summary" in value)
        or _from_langchain(value) is not None
    )


def read_message(value: Any, role: str | None = None) -> Message:
    """Never fails, and loses no field. `role` is for a message that names none."""
    if not isinstance(value, dict):
        return Message(role or ("user" if isinstance(value, str) else "unknown"), [_whole(value)])
    if "role" not in value and stands_alone(value):
        return Message("assistant", read_parts(value))
    unwrapped = _from_langchain(value)
    rest = unwrapped or dict(value)
    is_item = rest.get("role") is None and "type" in rest
    role = (label(take(rest, "role", "type")) or role or "unknown").lower()
    message = Message(_ROLES.get(role, role), [], extra=rest, revised=unwrapped is not None)
    if is_item and message.role not in _SPEAKERS and role not in BOOKKEEPING:
        message.unknown_kind = role[:64]
    elif role == "unknown":
        message.unknown_kind = "message without a role"
    else:
        message.unknown_kind = next((name for name in _UNREAD_CALLS if rest.get(name)), None)
    content = take(rest, "content", "parts", "text")
    blocks = as_list(content)
    if message.role == "tool" and not any(map(is_result, blocks)):
        return Message("tool", [read_result(rest | {"content": content})], revised=message.revised)

    message.parts = [part for block in blocks for part in read_parts(block)]
    if message.role == "assistant":
        _add_thoughts(message, rest)
    _add_calls(message, rest)
    message.parts = message.parts or [_whole(take(rest, "refusal") or "")]
    if isinstance(rest.get("usage"), dict):
        message.usage = read_usage(rest.pop("usage"))
    elif isinstance(rest.get("usage_metadata"), dict):
        message.usage, message.revised = read_usage(rest.pop("usage_metadata")), True
    elif isinstance(counts := lookup(rest, "response_metadata.token_usage", "response_metadata.usage"), dict):
        message.usage, message.revised = read_usage(counts), True
    message.model = label(take(rest, "model", "model_name"))
    if message.is_revised and not message.model:
        message.model = label(lookup(rest, "response_metadata.model_name", "response_metadata.model"))
    return message


def _whole(value: Any) -> Part:
    return Text(value) if isinstance(value, str) else Attachment(value)


def _from_langchain(value: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of a message as `messages_to_dict` or `dumpd` wraps them, or of a chunk."""
    kind, fields = value.get("type"), value.get("data")
    if kind == "constructor" and "lc" in value and (path := as_list(value.get("id"))):
        kind, fields = path[-1], value.get("kwargs")
    elif isinstance(kind, str) and kind.endswith("MessageChunk") and fields is None:
        fields = value
    if not (isinstance(kind, str) and isinstance(fields, dict) and "content" in fields):
        return None
    kind = kind.removesuffix("Chunk").removesuffix("Message").lower()
    if kind not in _LANGCHAIN_TYPES or (fields is not value and "content" in value):
        return None
    beside = {} if fields is value else {k: v for k, v in value.items() if k not in ("data", "lc", "id", "kwargs")}
    return beside | {name: each for name, each in fields.items() if each not in ({}, [])} | {"type": kind}


def _add_thoughts(message: Message, rest: dict[str, Any]) -> None:
    for name in _THOUGHT_FIELDS:
        thought = rest.pop(name) if isinstance(rest.get(name), str) else ""
        if thought.strip() and not any(thought in str(step["content"]) for step in _steps_so_far(message)):
            message.parts.insert(0, Thinking(thought))
    if isinstance(rest.get("thinking_blocks"), list):
        message.parts[:0] = [part for block in rest.pop("thinking_blocks") for part in read_parts(block)]


def _steps_so_far(message: Message) -> list[Draft]:
    return steps_of(Message(message.role, message.parts)) if message.parts else []


def _add_calls(message: Message, rest: dict[str, Any]) -> None:
    listed = as_list(embedded_json(take(rest, "tool_calls", "function_call")) or [])
    # LangChain keeps apart the calls whose arguments it could not parse, and those that it has not looked at.
    unparsed = as_list(rest.pop("invalid_tool_calls")) if rest.get("invalid_tool_calls") else []
    if not (listed or unparsed) and rest.get("toolCalls"):
        unparsed = as_list(rest.pop("toolCalls"))
    if not (listed or unparsed):
        raw = as_object(rest.get("additional_kwargs"))
        unparsed = as_list(raw.get("tool_calls") or raw.get("function_call") or None)
    message.revised |= bool(unparsed)
    in_content = {part.id: part for part in message.parts if isinstance(part, Call) and part.id}
    for call in map(read_call, listed + unparsed):
        if same := in_content.get(call.id or ""):  # LangChain lists again the calls that the content holds.
            same.arguments, same.revised = same.arguments or call.arguments, True
        else:
            message.parts.append(call)
