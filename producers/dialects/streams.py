"""A streamed reply, as the body that it would have had unstreamed."""

import base64
import json
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stepseal.producers.dialects.fields import as_list, as_object, as_text, lookup, set_fields

Event = dict[str, Any]

LAST_EVENT = re.compile(rb'^data: ?\[DONE\]|"type": ?"(message_stop|response\.(completed|failed|incomplete))"', re.M)
_DONE = "[DONE]"
_AWS_EVENT = re.compile(rb":(?:event|exception)-type\x07..(\w+)", re.DOTALL)
_AWS_PRELUDE = struct.Struct(">III")  # The lengths of the frame and of its headers, and a checksum.


def server_sent_events(text: str) -> Iterator[Event]:
    for event in text.replace("\r\n", "\n").split("\n\n"):
        data = "\n".join(line[5:] for line in event.split("\n") if line.startswith("data:"))
        if data.strip() == _DONE:
            yield {"type": _DONE}
        with suppress(ValueError, RecursionError):  # The last event of a stream that was cut, for one.
            if isinstance(value := json.loads(data), dict):
                yield value


def aws_events(data: bytes) -> Iterator[Event]:
    """Bedrock frames its events in binary. Each comes out as its SDK gives it: under its name."""
    start = 0
    while start + _AWS_PRELUDE.size <= len(data):
        size, header_size, _ = _AWS_PRELUDE.unpack_from(data, start)
        frame = data[start + _AWS_PRELUDE.size : start + size - 4]
        start += max(size, _AWS_PRELUDE.size)
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            if name := _AWS_EVENT.search(frame[:header_size]):
                payload = json.loads(frame[header_size:])
                is_models_own = name[1] == b"chunk"
                yield (
                    dict(json.loads(base64.b64decode(payload["bytes"])))
                    if is_models_own
                    else {name[1].decode(): payload}
                )


def assemble(events: list[Event]) -> tuple[dict[str, Any], bool]:
    """The body, and whether the stream reached its end. One in no known dialect is taken to have."""
    kinds = {str(event.get("type")) for event in events}
    names = {name for event in events for name in event}
    if "choices" in names:
        body, ended = _chat(events)
    elif "message_start" in kinds:
        body, ended = _anthropic(events), "message_stop" in kinds
    elif names & {"candidates", "promptFeedback"}:
        body, ended = _gemini(events)
    elif "messageStart" in names:
        body, ended = _bedrock(events), "messageStop" in names
    elif any(kind.startswith("response.") for kind in kinds):
        body = _responses(events)
        ended = bool(kinds & {"response.completed", "response.failed", "response.incomplete"})
    else:
        body, ended = {}, True
    body["error"] = next(filter(None, map(_error, events)), body.get("error"))
    return body, ended or _DONE in kinds


def _error(event: Event) -> Any:
    if event.get("type") == "error":
        return event.get("error") or event
    return event.get("error") or next((value for name, value in event.items() if name.endswith("Exception")), None)


@dataclass
class _ChatCall:
    index: Any
    id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)


class _ChatCalls:
    """Compatible servers give all calls one index, or none, or each piece a new one, and repeat or omit ids."""

    def __init__(self) -> None:
        self.calls: list[_ChatCall] = []
        self._by_index: dict[Any, _ChatCall] = {}
        self._by_id: dict[str | None, _ChatCall] = {}

    def add(self, delta: Event) -> None:
        index, call_id = delta.get("index"), delta.get("id") or None
        name = lookup(delta, "function.name", "custom.name") or None
        piece = as_text(lookup(delta, "function.arguments", "custom.input") or "")
        call = self._continued(index, call_id, name, piece)
        if call is None:
            self.calls.append(call := _ChatCall(index))
        call.id, call.name = call.id or call_id, call.name or name
        self._by_index[index] = self._by_id[call.id] = call
        if piece:
            call.pieces.append(piece)

    def _continued(self, index: Any, call_id: str | None, name: str | None, piece: str) -> _ChatCall | None:
        call = self._by_index.get(index)
        if call_id and not (call and call.id == call_id):
            call = self._by_id.get(call_id, call)
        if not name:
            return call or (self.calls[-1] if self.calls and not call_id else None)
        if call is None or call.name is None:
            return call
        is_other = call.name != name or (call_id and call.id not in (None, call_id))
        if call.index != index:  # Under the same id: one call numbered by its pieces, or two that share an id.
            is_other = is_other or not piece or not call.pieces
        starts_again = piece.startswith("{") and call.pieces and call.pieces[-1].rstrip().endswith("}")
        return None if is_other or starts_again else call


def _chat(events: list[Event]) -> tuple[dict[str, Any], bool]:
    texts: dict[str, list[str]] = defaultdict(list)
    blocks: list[Any] = []
    calls, reason = _ChatCalls(), None
    for choice in (each for event in events for each in event.get("choices") or () if not each.get("index")):
        delta = choice.get("delta") or {}
        reason = choice.get("finish_reason") or reason
        for name in ("content", "refusal", "reasoning_content", "reasoning"):
            if isinstance(delta.get(name), str):
                texts[name].append(delta[name])
        blocks += delta["content"] if isinstance(delta.get("content"), list) else []
        for part in delta.get("tool_calls") or ():
            calls.add(part)
        if delta.get("function_call"):
            calls.add({"function": delta["function_call"]})
    message: dict[str, Any] = {"role": "assistant", **{name: "".join(parts) for name, parts in texts.items()}}
    message["content"] = [*blocks, *as_list(message.get("content"))]
    message["tool_calls"] = [
        {"id": each.id, "name": each.name, "arguments": "".join(each.pieces)} for each in calls.calls
    ]
    last = {name: event[name] for event in events for name in ("model", "usage") if event.get(name)}
    return {"choices": [{"message": message, "finish_reason": reason}], **last}, bool(reason)


def _responses(events: list[Event]) -> dict[str, Any]:
    body: Event = next((event["response"] for event in reversed(events) if isinstance(event.get("response"), dict)), {})
    done: list[Any] = []
    unfinished: list[str] = []
    for event in events:
        if event.get("type") == "response.output_item.done":
            done.append(event["item"])
            unfinished = []
        elif event.get("type") in ("response.output_text.delta", "response.refusal.delta"):
            unfinished.append(event["delta"])
    if unfinished:
        done.append({"type": "output_text", "text": "".join(unfinished)})
    return body | {"object": "response", "output": body.get("output") or done}


def _anthropic(events: list[Event]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
    for event in events:
        match event.get("type"):
            case "message_start":
                message = event["message"]
            case "content_block_start":
                blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                for name, piece in event["delta"].items():
                    if name != "type" and isinstance(piece, str):
                        pieces[event["index"], name].append(piece)
            case "message_delta":
                message["stop_reason"] = lookup(event, "delta.stop_reason")
                message["usage"] = as_object(message.get("usage")) | set_fields(as_object(event.get("usage")))
    for (index, name), parts in pieces.items():
        if whole := "".join(parts):
            blocks.setdefault(index, {})["input" if name == "partial_json" else name] = whole
    return message | {"role": "assistant", "content": [*as_list(message.get("content")), *blocks.values()]}


def _gemini(events: list[Event]) -> tuple[dict[str, Any], bool]:
    body: dict[str, Any] = {}
    candidate: dict[str, Any] = {}
    parts: list[dict[str, Any]] = []
    for event in events:
        body |= event
        for each in (each for each in event.get("candidates") or () if not each.get("index")):
            candidate |= each
            for part in as_list(lookup(each, "content.parts")):
                if "text" not in part:
                    _add_gemini_part(parts, part)
                elif parts and "text" in parts[-1] and parts[-1].get("thought") == part.get("thought"):
                    parts[-1]["text"].append(part["text"])
                else:
                    parts.append(part | {"text": [part["text"]]})
    parts = [part | {"text": "".join(part["text"])} if "text" in part else part for part in parts]
    body["candidates"] = [candidate | {"content": {"parts": parts}}]
    return body, "finishReason" in candidate or "promptFeedback" in body


def _add_gemini_part(parts: list[dict[str, Any]], part: dict[str, Any]) -> None:
    """Vertex can send a call's arguments in pieces. Each is kept under its JSON path, less the leading `$.`."""
    call = part.get("functionCall")
    if call is None or call.get("name") or not (parts and "functionCall" in parts[-1]):
        parts.append(part)
    for piece in as_list(lookup(call, "partialArgs")):
        arguments, path = parts[-1]["functionCall"].setdefault("args", {}), piece["jsonPath"].removeprefix("$.")
        value = lookup(piece, "stringValue", "numberValue", "boolValue")
        so_far = arguments.pop(path, "")
        if isinstance(value, str):
            so_far += value  # In place, since the dict has let go of it.
        arguments[path] = so_far if isinstance(value, str) else value


def _bedrock(events: list[Event]) -> dict[str, Any]:
    blocks: dict[int, dict[str, Any]] = defaultdict(dict)
    pieces: dict[tuple[int, str, str], list[str]] = defaultdict(list)
    ending: dict[str, Any] = {}
    for event in events:
        ending |= as_object(event.get("messageStop")) | as_object(event.get("metadata"))
        if start := event.get("contentBlockStart"):
            blocks[start["contentBlockIndex"]] |= start["start"]
        elif change := event.get("contentBlockDelta"):
            block = blocks[index := change["contentBlockIndex"]]
            for kind, delta in change["delta"].items():
                if kind == "text":
                    pieces[index, "", kind].append(delta)
                elif kind == "toolResult":
                    block.setdefault(kind, {}).setdefault("content", []).extend(delta)
                elif kind in ("toolUse", "reasoningContent"):
                    for name, piece in delta.items():
                        pieces[index, kind, name].append(piece)
    for (index, kind, name), parts in pieces.items():
        (blocks[index].setdefault(kind, {}) if kind else blocks[index])[name] = "".join(parts)
    return ending | {"output": {"message": {"role": "assistant", "content": list(blocks.values())}}}
