"""A reply as the transport stores it, and what it says."""

import base64
import codecs
from contextlib import suppress
from typing import Any

import jiter

from stepseal.producers.dialects.bodies import Reply, read_reply
from stepseal.producers.dialects.streams import assemble, aws_events, server_sent_events

EVENT_STREAM, AWS_EVENT_STREAM = "text/event-stream", "application/vnd.amazon.eventstream"
CUT_SHORT = "the stream ended before the reply did"


def parse_json(data: bytes) -> Any:
    return jiter.from_json(data, allow_inf_nan=False)


def stored_body(body: bytes) -> dict[str, Any]:
    """A stream that was cut inside a character stays text, which can be redacted. `base64` has the stray bytes."""
    with suppress(ValueError):
        return {"json": parse_json(body)}
    with suppress(UnicodeDecodeError):
        text, used = codecs.utf_8_decode(body, "strict", False)
        return {"text": text} | ({"base64": base64.b64encode(body[used:]).decode()} if body[used:] else {})
    return {"base64": base64.b64encode(body).decode()}


def reply_in(body: bytes, content_type: str) -> Reply:
    """A malformed reply says nothing: the agent must get it all the same, and it is stored whole."""
    try:
        if AWS_EVENT_STREAM in content_type:
            events = list(aws_events(body))
        elif EVENT_STREAM in content_type and not body.startswith(b"{"):
            events = list(server_sent_events(body.decode(errors="ignore")))
        elif not isinstance(events := parse_json(body), list):  # Gemini streams an array, unless asked for events.
            return read_reply(events)
        whole, ended = assemble(events)
        reply = read_reply(whole)
    except (TypeError, AttributeError, LookupError, ValueError, RecursionError):
        return read_reply(None)
    reply.incomplete = reply.incomplete if ended else CUT_SHORT
    return reply
