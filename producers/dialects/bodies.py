"""The bodies of a request to a model and of its reply: OpenAI's two APIs, Anthropic, Gemini and Bedrock."""

from dataclasses import dataclass
from typing import Any

from stepseal.producers.dialects.fields import as_list, as_object, as_text, label, lookup, take
from stepseal.producers.dialects.messages import is_message, read_message
from stepseal.producers.dialects.model import Message
from stepseal.producers.dialects.usage import read_usage

HISTORY_FIELDS = ("messages", "input", "contents")
SYSTEM_FIELDS = ("system", "instructions", "system_prompt")
_GEMINI_SYSTEM = ("systemInstruction", "system_instruction", "config.system_instruction")
_USAGE_FIELDS = ("usage", "usageMetadata", "usage_metadata")
_GEMINI_FAILURES = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")
_STOP_FIELDS = ("finish_reason", "finishReason", "stop_reason", "stopReason")
_EARLY_STOPS = frozenset(
    {"length", "content_filter", "max_tokens", "refusal", "model_context_window_exceeded"}
    | {"guardrail_intervened", "content_filtered"}
    | {"MAX_TOKENS", "SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"}
)


@dataclass
class Reply:
    message: Message
    """With the reply's usage and model. It has no parts if the body holds no answer."""
    error: str | None = None
    incomplete: str | None = None
    """Why the answer stops short, if the provider says."""


def history_field(request: Any) -> str | None:
    """The field of a request that lists its messages."""
    return next((name for name in HISTORY_FIELDS if isinstance(lookup(request, name), list)), None)


def gemini_system(request: dict[str, Any]) -> Message | None:
    system = lookup(request, *_GEMINI_SYSTEM)
    return read_message({"role": "system", "content": lookup(system, "parts") or system}) if system else None


def read_request(request: Any) -> list[Message]:
    """The system prompt, and then one message for each that is listed."""
    if not isinstance(request, dict):
        return []
    system = lookup(request, *SYSTEM_FIELDS)
    first = read_message({"role": "system", "content": system}) if system else gemini_system(request)
    items = as_list(lookup(request, history_field(request) or "input"))
    return [*filter(None, [first]), *(read_message(item, "user") for item in items)]


def read_reply(body: Any) -> Reply:
    """A body in a form that no dialect has gives a message with no parts."""
    rest = as_object(body)
    reply = Reply(Message("assistant", []), reply_error(rest), _early_stop(rest))
    if answer := (rest if is_message(rest) else take_answer(rest)):
        reply.message = read_message(answer)
    else:
        reply.message.model = label(lookup(rest, "model", "modelVersion"))
        reply.message.usage = read_usage(as_object(lookup(rest, *_USAGE_FIELDS)))
    return reply


def _early_stop(body: dict[str, Any]) -> str | None:
    reason = label(lookup(_first(lookup(body, "choices", "candidates")) or body, *_STOP_FIELDS))
    return reason if reason in _EARLY_STOPS else label(lookup(body, "incomplete_details.reason"))


def reply_error(body: dict[str, Any]) -> str | None:
    """A reply may say that it failed, whatever its HTTP status."""
    if error := body.get("error"):
        return as_text(lookup(error, "message") or error)
    if body.get("status") == "failed":
        return "the response failed"
    if reason := lookup(body, "promptFeedback.blockReason", "prompt_feedback.block_reason"):
        return f"the prompt was blocked: {reason}"
    reason = lookup(_first(body.get("candidates")), "finishReason", "finish_reason")
    return str(reason) if reason in _GEMINI_FAILURES else None


def take_answer(body: dict[str, Any]) -> dict[str, Any] | None:
    """Remove a reply's message, with its usage and model. Choices after the first stay in the body."""
    choice, candidate, output = _first(body.get("choices")), _first(body.get("candidates")), body.get("output")
    if is_message(lookup(choice, "message")):
        answer = choice["message"] | {"finish_reason": choice.get("finish_reason")}
        body["choices"] = body["choices"][1:]
    elif isinstance(lookup(candidate, "content"), dict):
        answer = {name: value for name, value in candidate.items() if name != "content"}
        answer |= candidate["content"] | {"role": "model"}
        body["candidates"] = body["candidates"][1:]
    elif isinstance(output, list) and (any(map(is_message, output)) or (output and body.get("object") == "response")):
        answer = {"role": "assistant", "content": [block for item in body.pop("output") for block in _blocks(item)]}
    elif is_message(lookup(output, "message")):
        answer = body.pop("output")["message"]
    else:
        return None
    usage: Any = next((take(body, name) for name in _USAGE_FIELDS if isinstance(body.get(name), dict)), {})
    return dict(answer, usage=usage, model=lookup(body, "model", "modelVersion", "model_version"))


def _first(items: Any) -> Any:
    return items[0] if isinstance(items, list) and items else None


def _blocks(item: Any) -> list[Any]:
    return item["content"] if lookup(item, "role") and isinstance(item.get("content"), list) else [item]
