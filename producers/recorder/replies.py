"""What a model's reply says, in the forms of OpenAI's chat and responses APIs and Anthropic's messages."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stepseal.producers.dialects.messages import message_steps
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.dialects.usage import read_usage


@dataclass
class Reply:
    model: str | None = None
    text: str = ""
    thinking: str = ""
    blocks: list[Any] = field(default_factory=list)  # Reasoning blocks as sent, redacted ones too.
    tools: list[Draft] = field(default_factory=list)  # Calls asked for, and results of the provider's own tools.
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def read_reply(body: Any, events: str | None = None) -> Reply:
    """From a JSON body or an event stream. A form that is not known gives an empty reply."""
    try:
        return _reply(_assemble(list(_events(events))) if events is not None else body)
    except (TypeError, AttributeError, LookupError, ValueError):
        return Reply()


def reported_results(request: Any) -> dict[str, Draft]:
    """By call id, the tool results that a request sends back after the model's last turn."""
    results: dict[str, Draft] = {}
    messages = (request.get("messages") or request.get("input")) if isinstance(request, dict) else None
    for message in reversed(messages if isinstance(messages, list) else []):
        if isinstance(message, dict) and message.get("role") == "assistant":
            break
        for step in message_steps(message):
            if step["step_type"] == "tool_result" and "tool_call_id" in step:
                results[step["tool_call_id"]] = step
    return dict(reversed(results.items()))


def _reply(body: dict[str, Any]) -> Reply:
    if "choices" in body:
        messages = [choice["message"] for choice in body["choices"][:1]]
    else:
        messages = body.get("output") or ([body] if "role" in body else [])
    reply = Reply(model=body.get("model"), metrics=read_usage(body.get("usage") or {}).metrics)
    if error := body.get("error"):
        reply.error = str(error.get("message", error) if isinstance(error, dict) else error)
    said: list[str] = []
    thought: list[str] = []
    for message in messages:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for block in (message, *parts):
            if block.get("type") in ("thinking", "redacted_thinking", "reasoning"):
                reply.blocks.append(block)
        for step in message_steps(message):
            if step["step_type"] in ("tool_call", "tool_result"):
                reply.tools.append(step)
            elif isinstance(step["content"], str) and not step["metadata"].get("redacted"):
                (thought if step["metadata"].get("thinking") else said).append(step["content"])
    reply.text, reply.thinking = "\n".join(filter(None, said)), "\n".join(thought)
    return reply


def _events(text: str) -> Iterator[dict[str, Any]]:
    for event in text.replace("\r\n", "\n").split("\n\n"):
        data = "\n".join(line[5:] for line in event.split("\n") if line.startswith("data:"))
        with suppress(ValueError, RecursionError):  # "[DONE]", or the last event of a stream that was cut.
            if isinstance(value := json.loads(data), dict):
                yield value


def _assemble(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The body that the same reply would have had unstreamed."""
    if any("choices" in event for event in events):
        body = _chat(events)
    elif any(event.get("type") == "message_start" for event in events):
        body = _message(events)
    else:
        body = next((event["response"] for event in reversed(events) if "response" in event), {})
        done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        body["output"] = body.get("output") or done
    return body | {"error": next((event["error"] for event in events if event.get("error")), body.get("error"))}


def _chat(events: list[dict[str, Any]]) -> dict[str, Any]:
    texts: dict[str, list[str]] = {}
    calls: dict[Any, dict[str, Any]] = {}
    for choice in (each for event in events for each in event.get("choices") or () if not each.get("index")):
        delta = choice.get("delta") or {}
        for name in ("content", "refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(name), str):
                texts.setdefault(name, []).append(delta[name])
        for part in delta.get("tool_calls") or ():
            call = calls.setdefault(part.get("index", part.get("id")), {"id": None, "name": None, "arguments": []})
            function = part.get("function") or {}
            call["id"], call["name"] = call["id"] or part.get("id"), call["name"] or function.get("name")
            call["arguments"].append(function.get("arguments") or "")
    message: dict[str, Any] = {"role": "assistant", **{name: "".join(parts) for name, parts in texts.items()}}
    message["tool_calls"] = [call | {"arguments": "".join(call["arguments"])} for call in calls.values()]
    last = {name: event[name] for event in events for name in ("model", "usage") if event.get(name)}
    return {"choices": [{"message": message}], **last}


def _message(events: list[dict[str, Any]]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                message = event["message"]
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                for name, piece in event["delta"].items():
                    if name != "type" and isinstance(piece, str):
                        pieces.setdefault((event["index"], name), []).append(piece)
            case "message_delta":
                counts = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
                message["usage"] = (message.get("usage") or {}) | counts
    for (index, name), parts in pieces.items():
        if whole := "".join(parts):
            blocks[index]["input" if name == "partial_json" else name] = whole
    return message | {"content": list(blocks.values())}
