"""One block of a message's content, in every dialect."""

from typing import Any

from stepseal.producers.dialects.fields import as_list, as_object, keep, label, lookup, set_fields, take
from stepseal.producers.dialects.model import Attachment, Call, Part, Text, Thinking, Unknown
from stepseal.producers.dialects.tools import is_tool_item, joined_text, read_call, read_result, read_tool_item

_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "tool_call", "tool-call", "function_call", "server_tool_use", "mcp_tool_use")
_RESULTS = ("tool_result", "tool-result", "tool_call_response", "function_call_output", "function_response")
# Gemini and Bedrock name a part by its one key. OpenTelemetry and LangChain give these as its type.
_MORE_CALLS = ("functionCall", "toolUse", "toolCall", "tool_call", "server_tool_call", "invalid_tool_call")
_MORE_RESULTS = ("functionResponse", "toolResult", "toolResponse", "tool_response", "server_tool_call_response")
_CODE = ("executableCode", "executable_code")
_CODE_RESULTS = ("codeExecutionResult", "code_execution_result")
_BY_KEY = (*_MORE_CALLS, *_MORE_RESULTS, *_CODE, *_CODE_RESULTS, "reasoningContent", "citationsContent")
_ATTACHMENTS = frozenset(
    {"image", "image_url", "audio", "input_audio", "output_audio", "video", "file", "document", "blob", "uri"}
    | {"input_image", "input_file", "input_video", "computer_screenshot", "search_result", "container_upload"}
    | {"inlineData", "inline_data", "fileData", "file_data", "thoughtSignature", "thought_signature", "text-plain"}
    | {"cachePoint", "guardContent", "searchResult", "source", "step-start", "data", "media", *_TEXT}
)
BOOKKEEPING = frozenset(
    {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "mcp_tool_listing", "additional_tools"}
    | {"compaction", "compaction_trigger", "item_reference", "configuration_update", "fallback"}
    | {
        "reasoning_deadline",
        "current_time_reminder",
        "tool_addition",
        "tool_removal",
        "toolAddition",
        "toolRemoval",
        "tool_reference",
    }
)


def kind_of(block: Any) -> str:
    if not isinstance(block, dict):
        return "text" if isinstance(block, str) else ""
    if kind := label(block.get("type")):
        return "tool_result" if kind.endswith("_tool_result") else kind.lower()
    if block.get("thought") is True:
        return "thinking"
    return next((key for key in ("function_call", "function_response", "text", *_BY_KEY) if block.get(key)), "")


def is_result(block: Any) -> bool:
    return kind_of(block) in (*_RESULTS, *_MORE_RESULTS, "tool-error")


def stands_alone(item: dict[str, Any]) -> bool:
    """Whether a block may be in a list of messages, as the Responses API has them."""
    kind = item.get("type")
    return isinstance(kind, str) and (kind in (*_CALLS, *_RESULTS, *_THINKING) or is_tool_item(kind))


def read_parts(block: Any) -> list[Part]:
    """One part, or a call and its result where the block holds both."""
    kind = kind_of(block)
    if not isinstance(block, dict):
        return [Text(block) if kind else Attachment(block)]
    if kind in _TEXT and isinstance(lookup(block, "text", "content", "refusal"), str):
        rest = dict(block)
        text = take(rest, "text", "content", "refusal")
        return [Text(text, extra=rest if any(value for name, value in rest.items() if name != "type") else {})]
    if kind in _THINKING:
        return [read_thinking(block)]
    if kind == "tool_use" and "tool_type" in block:  # Inspect's, for a tool that the provider ran.
        rest = dict(block)
        outcome = {name: rest.pop(name, None) for name in ("result", "error")}
        return _revised([read_call(rest), read_result(outcome | {"id": rest.get("id"), "name": rest.get("name")})])
    if kind in _CALLS or kind in _RESULTS:
        return [_unwrapped(kind, block)]
    if parts := _later_parts(kind, block):
        return _revised(parts)
    names = [kind] if kind else list(set_fields(block))
    if not names or any(name in _ATTACHMENTS or name in BOOKKEEPING for name in names):
        return [Attachment(block)]
    return [Unknown(block, str(names[0])[:64])]


def read_thinking(block: dict[str, Any]) -> Thinking:
    rest = {name: value for name, value in block.items() if name not in ("type", "thought")}
    text = joined_text(take(rest, "thinking", "text", "content") or take(rest, "summary"))
    part = Thinking(text, block if block.get("type") in _THINKING else None, extra=rest)
    if not text and isinstance(rest.get("reasoning"), str) and rest["reasoning"] and not rest.get("redacted"):
        part.text, part.revised = rest.pop("reasoning"), True  # LangChain's and Inspect's.
    return part


def _later_parts(kind: str, block: dict[str, Any]) -> list[Part]:
    if kind in _MORE_CALLS or kind in _MORE_RESULTS or kind == "tool-error":
        return [_unwrapped(kind, block)]
    if kind == "server_tool_result":
        return [read_result(block)]
    if "toolCallId" in block and (kind.startswith("tool-") or kind == "dynamic-tool") and "state" in block:
        return _vercel_ui_parts(dict(block))
    inner = as_object(block.get(kind))
    if kind in _CODE:
        return [Call("code_execution", label(inner.pop("id", None)), inner)]
    if kind in _CODE_RESULTS:
        return [read_result(inner | {"name": "code_execution"})]
    if kind == "reasoningContent":
        return [read_thinking(as_object(inner.pop("reasoningText", None)) | inner | {"type": "thinking"})]
    if kind == "citationsContent" and isinstance(text := joined_text(inner.pop("content", None)), str):
        return [Text(text, extra=inner)]
    return read_tool_item(kind, block) if is_tool_item(kind) else []


def _vercel_ui_parts(rest: dict[str, Any]) -> list[Part]:
    outcome = {"output": rest.pop("output", None), "error": rest.pop("errorText", None)}
    call = read_call({"name": rest.pop("toolName", None) or rest["type"].removeprefix("tool-")} | rest)
    is_done = rest["state"] in ("output-available", "output-error")
    return [call, read_result(outcome | {"name": call.name, "id": call.id})] if is_done else [call]


def _unwrapped(kind: str, block: dict[str, Any]) -> Part:
    """A call or result that is the block itself, or lies in it under the name of its kind."""
    read = read_call if kind in _CALLS or kind in _MORE_CALLS else read_result
    if not isinstance(inner := block.get(kind), dict):
        return read(block)
    beside = set_fields({name: value for name, value in block.items() if name not in (kind, "type")})
    if kind.startswith("server_tool_call"):  # OpenTelemetry has the id and name outside, and only the detail inside.
        return read(beside | {"arguments" if read is read_call else "content": inner})
    if tool_type := lookup(inner, "toolType", "tool_type"):  # Gemini's own tools have no other name.
        inner = {"name": str(tool_type).lower()} | inner
    if kind == "toolResult" and [list(as_object(each)) for each in as_list(inner.get("content"))] == [["json"]]:
        inner = inner | {"content": as_list(inner["content"])[0]["json"]}
    part = read(inner)
    keep(part.extra, beside)
    part.revised |= bool(beside) or (kind == "tool_call" and "type" not in block)
    return part


def _revised(parts: list[Part]) -> list[Part]:
    for part in parts:
        part.revised = True
    return parts
