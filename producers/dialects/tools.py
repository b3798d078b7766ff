"""Tool calls and their results, in every dialect."""

from typing import Any

from stepseal.producers.dialects.fields import as_list, as_text, embedded_json, label, lookup, set_fields, take
from stepseal.producers.dialects.model import Call, Part, Result

_IDS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "source_call_id", "id", "toolUseId")
_NAMES = ("name", "function_name", "tool_name", "toolName")
# Where an item of OpenAI's Responses API has its arguments. Other calls have only arguments beside `_ENVELOPE`.
_ITEM_ARGUMENTS = ("arguments", "input", "action", "actions", "operation")
_ENVELOPE = frozenset({"type", "id", "call_id", "status", "caller", "created_by", "execution", "container_id"})
# Tools that OpenAI runs itself, and the field of the call that holds what came of it.
_HOSTED = {
    "web_search_call": "results",
    "file_search_call": "results",
    "code_interpreter_call": "outputs",
    "image_generation_call": "result",
    "mcp_call": "output",
}
_CLIENT_TOOLS = ("function", "custom_tool", "shell", "local_shell", "apply_patch", "computer")
ITEM_KINDS = (*_HOSTED, *(f"{tool}_call{end}" for tool in _CLIENT_TOOLS for end in ("", "_output")))
_VERCEL_OUTPUTS = ("text", "json", "content", "error-text", "error-json")


def read_call(value: Any) -> Call:
    rest = dict(value) if isinstance(value, dict) else {"arguments": value}
    revised = isinstance(rest.get("custom"), dict)
    for wrapper in ("function", "custom"):
        if isinstance(rest.get(wrapper), dict):
            rest |= rest.pop(wrapper)
    rest.pop("type", None)
    arguments = embedded_json(take(rest, "arguments", "input", "args"))
    name = label(take(rest, *_NAMES))
    if not name and label(rest.get("function")):  # Inspect's.
        name, revised = label(rest.pop("function")), True
    return Call(name, label(take(rest, *_IDS)), arguments, extra=rest, revised=revised)


def read_result(value: dict[str, Any]) -> Result:
    rest = dict(value)
    kind = rest.pop("type", None)
    if isinstance(ids := rest.get("tool_call_ids"), list) and len(ids) == 1:
        rest.setdefault("tool_call_id", rest.pop("tool_call_ids")[0])
    content = joined_text(take(rest, "content", "response", "result", "output"))
    result = Result(label(take(rest, *_NAMES)), label(take(rest, *_IDS)), content, extra=rest)
    failure = take(rest, "error", "is_error", "isError")
    if failure or rest.get("status") == "error" or (isinstance(content, str) and content[:6] == "Error:"):
        result.error = as_text((failure if failure and failure is not True else content) or "failed")
    elif reason := _failure_within(content, rest, value):
        result.error, result.revised = as_text(reason), True
    if kind == "tool-result" and lookup(content, "type") in _VERCEL_OUTPUTS and "value" in content:
        result.content, result.revised = joined_text(content["value"]), True
    return result


def _failure_within(content: Any, rest: dict[str, Any], whole: dict[str, Any]) -> Any:
    kind = str(lookup(content, "type"))
    if kind.endswith("_tool_result_error"):  # Anthropic's server tools.
        said = [as_text(content[name]) for name in ("error_code", "error_message") if content.get(name)]
        return ": ".join(said) or kind
    if kind in ("error-text", "error-json", "execution-denied"):  # Vercel's.
        return lookup(content, "value", "reason") or kind
    if "response" in whole and lookup(content, "error"):  # Gemini's.
        return content["error"]
    if rest.get("status") == "failed" or rest.get("outcome") in ("OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED"):
        return content or "failed"
    if whole.get("type") == "shell_call_output" and any(
        lookup(each, "outcome.type") == "timeout" for each in as_list(content)
    ):
        return "timeout"
    return None


def joined_text(content: Any) -> Any:
    """A list of nothing but plain text blocks as one text, and anything else as it is."""
    if isinstance(content, list) and content and all(map(_is_plain_text, content)):
        return "\n".join(block["text"] for block in content)
    return content


def _is_plain_text(block: Any) -> bool:
    return isinstance(lookup(block, "text"), str) and block.keys() <= {"type", "text", "cache_control"}


def is_tool_item(kind: str) -> bool:
    """The Responses API names each new tool's items by one rule, so those that come later are read too."""
    return kind.endswith(("_call", "_call_output")) or kind in ("program", "program_output", "tool_search_output")


def read_tool_item(kind: str, item: dict[str, Any]) -> list[Part]:
    """An item of the Responses API: a call, a result, or both for a tool that OpenAI ran."""
    rest = dict(item)
    if kind.endswith("_output"):
        if kind == "tool_search_output":
            rest |= {"output": rest.pop("tools", None), "name": "tool_search", "id": None}
        return [read_result(rest)]
    outcome = {"output": rest.pop(_HOSTED[kind], None), "error": rest.pop("error", None)} if kind in _HOSTED else {}
    name = label(take(rest, "name")) or kind.removesuffix("_call")
    arguments = None if kind == "image_generation_call" else take(rest, *_ITEM_ARGUMENTS)
    if arguments is None:
        arguments = set_fields({key: rest.pop(key) for key in list(rest) if key not in _ENVELOPE})
    if kind == "tool_search_call":  # One that the server ran has no `call_id`, and its output has another `id`.
        rest["item_id"] = rest.pop("id", None)
    call = read_call(rest | {"name": name, "arguments": arguments})
    status = item.get("status")
    if not (set_fields(outcome) or (outcome and status in ("completed", "failed"))):
        return [call]
    if outcome["output"] is None and not outcome["error"]:
        outcome["output"] = status  # A search's findings are sent only on request.
    return [call, read_result(outcome | {"name": name, "id": call.id, "status": status})]
