"""The setting `redact`, applied to steps that are ready to publish. It comes before attestation, echo and any spool."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from stepseal.core.redaction import Redact, redact_fields, redact_value
from stepseal.core.step import check_size, check_step, parse_object
from stepseal.core.values import dumps, jsonable
from stepseal.producers.publishers.outgoing import Outgoing

_decode = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text)).decode  # No number is respelled.
_EVENT = re.compile(r"^data: ?(\{[^\r\n]*+)", re.MULTILINE)
_PIECES = {"content", "text", "delta", "arguments", "partial_json", "thinking", "reasoning", "reasoning_content"}
_PIECES |= {"input", "refusal", "transcript", "stringValue"}
_PLACES = ("index", "output_index", "content_index", "summary_index")


def redacted(steps: Sequence[Outgoing], redact: Redact | None) -> Sequence[Outgoing]:
    """A step in which nothing was found keeps its bytes."""
    return [_redacted(step, redact) for step in steps] if redact else steps


def _redacted(step: Outgoing, redact: Redact) -> Outgoing:
    fields, changed = _decode(step.body), {}
    match fields:
        case {"step_type": "model_result", "output": {"text": str(stream)} as output}:
            if (clean := _redact_stream(stream, redact)) != stream:
                changed = {"output": output | {"text": clean}}
        case {"step_type": "model_result", "output": {"json": list(events)} as output}:  # Gemini streams an array.
            if _redact_events(events, redact):
                changed = {"output": output}
    if changed:
        changed["metadata"] = (fields.get("metadata") or {}) | {"redacted": True}
    if not (changed := changed | redact_fields(fields | changed, lambda text: jsonable(redact(text)))):
        return step
    check_size(body := dumps(fields | changed))
    check_step(parse_object(body))
    return step._replace(body=body)


def _redact_stream(stream: str, redact: Redact) -> str:
    events: dict[int, Any] = {}
    for line in _EVENT.finditer(stream):
        with suppress(ValueError, RecursionError):
            events[line.start()] = _decode(line[1])

    def written(line: re.Match[str]) -> str:
        return f"data: {dumps(events[line.start()]).decode()}" if line.start() in events else line[0]

    return _EVENT.sub(written, stream) if _redact_events(list(events.values()), redact) else stream


def _redact_events(events: list[Any], redact: Redact) -> bool:
    """A streamed reply spells a secret over several events. What is left of such a text goes in its first event."""
    texts = defaultdict(list)
    for event in (each for each in events if isinstance(each, dict)):
        with suppress(RecursionError):
            for path, holder in _pieces(event, (str(event.get("type")),)):
                texts[path].append(holder)
    changed = False
    for (*_, key), holders in texts.items():
        whole = "".join(holder[key] for holder in holders)
        if (clean := redact_value(whole, redact)) is not whole:
            changed = True
            for holder in holders:
                holder[key], clean = jsonable(clean), ""
    return changed


def _pieces(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each object that holds a piece of text, and a path that the pieces of one text share."""
    if isinstance(value, list):
        for item in value:
            yield from _pieces(item, path)
    elif isinstance(value, dict):
        path += tuple(str(value[name])[:9] for name in _PLACES if name in value)
        for key, item in value.items():
            if key in _PIECES and isinstance(item, str):
                yield (*path, key), value
            elif isinstance(item, dict | list):
                yield from _pieces(item, (*path, key))
