"""One chat message as steps, in the forms of OpenAI, Anthropic, Gemini, LangChain and OpenTelemetry."""

import json
from typing import Any

from stepseal.producers.importers.record import embedded_json, keep, label, lookup

Draft = dict[str, Any]
"""A step's fields, still without its session, agent and key."""

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "agent": "assistant", "function": "tool"}
_TEXT = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_THINKING = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "tool_call", "tool-call", "function_call", "server_tool_use", "mcp_tool_use")
_RESULTS = ("tool_result", "tool-result", "tool_call_response", "function_call_output", "function_response")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_CALL_IDS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "source_call_id", "id")
_TOOL_NAMES = ("name", "function_name", "tool_name", "toolName")
_TOKENS = {
    "input_tokens": ("input_tokens", "prompt_tokens", "prompt_token_count"),
    "output_tokens": ("output_tokens", "completion_tokens", "candidates_token_count"),
}
_MAX_SUMMARY_CHARS = 4000
_MAX_LABEL_CHARS = 1024
_spell = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=str).encode


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        isinstance(value.get("role"), str)
        or (value.get("type") in ("human", "ai") and "content" in value)
        or (value.get("type") in ("function_call", "function_call_output") and "call_id" in value)
        or (value.get("type") == "reasoning" and "summary" in value)
    )


def take(fields: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of these fields that is set."""
    for name in names:
        if fields.get(name) is not None:
            return fields.pop(name)
    return None


def message_steps(message: Any) -> list[Draft]:
    """At least one step, whatever the message holds. Fields that have no place go in `metadata`."""
    if not isinstance(message, dict):
        return [_said("user" if isinstance(message, str) else "unknown", message)]
    rest = dict(message)
    if "role" not in rest and rest.get("type") in (*_CALLS, *_RESULTS, *_THINKING):
        return _block_steps("assistant", [rest])
    role = (label(take(rest, "role", "type")) or "unknown").lower()
    role = _ROLES.get(role, role)
    content = take(rest, "content", "parts", "text")
    blocks = content if isinstance(content, list) else [] if content in (None, "") else [content]
    if role == "tool" and not any(_kind(block) in _RESULTS for block in blocks):
        return [result_step(rest | {"content": content})]

    steps = _block_steps(role, blocks)
    if role == "assistant":
        for name in _THOUGHT_FIELDS:
            thought = rest.pop(name) if isinstance(rest.get(name), str) else ""
            if thought.strip() and not any(thought in str(step["content"]) for step in steps):
                steps.insert(0, _thinking({"thinking": thought}))
        if isinstance(rest.get("thinking_blocks"), list):
            steps[:0] = _block_steps(role, rest.pop("thinking_blocks"))
    calls = embedded_json(take(rest, "tool_calls", "function_call")) or []
    steps += [call_step(call) for call in (calls if isinstance(calls, list) else [calls])]
    steps = steps or [_said(role, take(rest, "refusal") or "")]

    if isinstance(rest.get("usage"), dict):
        steps[0]["metrics"] = usage_metrics(rest.pop("usage"))
    if model := label(take(rest, "model", "model_name")):
        for step in steps:
            step["provenance"] = {"model_id": model}
    _keep_rest(steps[0], rest)
    return steps


def conclude(steps: list[Draft]) -> None:
    """Make a reply's text its conclusion, unless the reply goes on to use a tool."""
    for step in reversed(steps):
        if step["step_type"] in ("tool_call", "tool_result"):
            return
        if step["metadata"].get("role") == "assistant" and not step["metadata"].get("thinking"):
            step["step_type"] = "conclusion"
            return


def usage_metrics(usage: dict[str, Any]) -> dict[str, Any]:
    rest = {name: value for name, value in usage.items() if value is not None}
    ours = {name: count for name, names in _TOKENS.items() if (count := take(rest, *names)) is not None}
    return ours | rest


def call_step(call: Any) -> Draft:
    rest = dict(call) if isinstance(call, dict) else {"arguments": call}
    if isinstance(rest.get("function"), dict):
        rest |= rest.pop("function")
    rest.pop("type", None)
    arguments = embedded_json(take(rest, "arguments", "input", "args"))
    step = _tool_step("tool_call", rest)
    shown = "" if arguments in (None, {}) else as_text(arguments)
    if len(shown) > _MAX_SUMMARY_CHARS:  # `input` has them in full.
        shown = shown[:_MAX_SUMMARY_CHARS] + "…"
    step |= {"content": f"{step.get('name', 'tool')}({shown})", "input": arguments}
    _keep_rest(step, rest)
    return step


def result_step(result: dict[str, Any]) -> Draft:
    rest = dict(result)
    rest.pop("type", None)
    if isinstance(ids := rest.get("tool_call_ids"), list) and len(ids) == 1:
        rest.setdefault("tool_call_id", rest.pop("tool_call_ids")[0])
    content = take(rest, "content", "response", "result", "output")
    step = _tool_step("tool_result", rest)
    if isinstance(content, list) and content and all(_is_text_block(block) for block in content):
        content = "\n".join(block["text"] for block in content)
    step["content"] = content
    failure = take(rest, "error", "is_error", "isError")
    if failure or rest.get("status") == "error" or (isinstance(content, str) and content[:6] == "Error:"):
        reason = failure if failure and failure is not True else content
        step["error"] = as_text(reason or "failed")[:_MAX_SUMMARY_CHARS]
    _keep_rest(step, rest)
    return step


def name_tool(step: Draft, name: str | None) -> None:
    if name:
        step["name"] = step["metadata"]["tool"] = name[:_MAX_LABEL_CHARS]


def pair_results(steps: list[Draft]) -> None:
    """Give each result the name and id of its call, where it has only one of them or neither."""
    names: dict[str, str | None] = {}
    waiting: dict[str | None, list[Draft]] = {}  # The latest calls, by name, and all of them under None.
    previous = None
    for step in steps:
        if step["step_type"] == "tool_call":
            if previous != "tool_call":
                waiting = {}
            for name in {None, step.get("name")}:
                waiting.setdefault(name, []).append(step)
            if "tool_call_id" in step:
                names[step["tool_call_id"]] = step.get("name")
        elif step["step_type"] == "tool_result":
            if "tool_call_id" in step:
                name_tool(step, step.get("name") or names.get(step["tool_call_id"]))
            elif calls := waiting.get(step.get("name")):
                call = calls.pop(0)
                name_tool(step, call.get("name"))
                if "tool_call_id" in call:
                    step["tool_call_id"] = call["tool_call_id"]
        previous = step["step_type"]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _spell(value)


def _tool_step(step_type: str, rest: dict[str, Any]) -> Draft:
    step: Draft = {"step_type": step_type, "metadata": {}}
    name_tool(step, label(take(rest, *_TOOL_NAMES)))
    if call_id := label(take(rest, *_CALL_IDS)):
        step["tool_call_id"] = call_id[:_MAX_LABEL_CHARS]
    return step


def _kind(block: Any) -> str:
    if not isinstance(block, dict):
        return "text" if isinstance(block, str) else ""
    if kind := label(block.get("type")):
        return "tool_result" if kind.endswith("_tool_result") else kind.lower()
    if block.get("thought") is True:  # Gemini names a part by its one key.
        return "thinking"
    return next((key for key in ("function_call", "function_response", "text") if block.get(key)), "")


def _is_text_block(block: Any) -> bool:
    return (
        isinstance(block, dict)
        and isinstance(block.get("text"), str)
        and block.keys() <= {"type", "text", "cache_control"}
    )


def _block_steps(role: str, blocks: list[Any]) -> list[Draft]:
    """Blocks of text and pictures that follow each other make one step."""
    steps: list[Draft] = []
    said: list[Any] = []
    for block in blocks:
        kind = _kind(block)
        if kind not in (*_THINKING, *_CALLS, *_RESULTS):
            said.append(block)
            continue
        if said:
            steps.append(_said_in_blocks(role, said))
            said = []
        inner = block[kind] if isinstance(block.get(kind), dict) else block
        steps.append(_thinking(block) if kind in _THINKING else (call_step if kind in _CALLS else result_step)(inner))
    return [*steps, _said_in_blocks(role, said)] if said else steps


def _said_in_blocks(role: str, blocks: list[Any]) -> Draft:
    texts, others = [], []
    for block in blocks:
        rest = dict(block) if isinstance(block, dict) else {"text": block}
        if _kind(block) in _TEXT and isinstance(lookup(rest, "text", "content", "refusal"), str):
            texts.append(take(rest, "text", "content", "refusal"))
            if any(value for name, value in rest.items() if name != "type"):
                others.append(rest)  # Citations, for one.
        else:
            others.append(block)
    if not texts:
        return _said(role, others[0] if len(others) == 1 else others)
    step = _said(role, "\n".join(texts))
    if others:
        step["metadata"]["parts"] = others
    return step


def _said(role: str, content: Any) -> Draft:
    step_type = "reasoning" if role == "assistant" else "observation"
    return {"step_type": step_type, "content": content, "metadata": {"role": role}}


def _thinking(block: dict[str, Any]) -> Draft:
    rest = {name: value for name, value in block.items() if name not in ("type", "thought")}
    text = take(rest, "thinking", "text", "content") or take(rest, "summary")
    if isinstance(text, list) and all(_is_text_block(part) for part in text):
        text = "\n".join(part["text"] for part in text)
    step = _said("assistant", text or "[thinking withheld by the model's provider]")
    step["metadata"] |= {"thinking": True} if text else {"thinking": True, "redacted": True}
    _keep_rest(step, rest)
    return step


def _keep_rest(step: Draft, rest: dict[str, Any]) -> None:
    if rest:
        keep(step["metadata"], {name: value for name, value in rest.items() if value is not None})
