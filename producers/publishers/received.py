"""Steps that arrive as JSON. Their bytes are kept as sent, so no number is rounded or respelled."""

import os
from functools import cache
from time import time_ns
from typing import Any

import msgspec
from msgspec.structs import astuple

from stepseal.core.errors import InvalidInput
from stepseal.core.ids import keyed_step_id
from stepseal.core.step import PublishedStep, check_size, check_step, parse_object
from stepseal.core.values import dumps
from stepseal.producers.publishers.outgoing import Outgoing

_FIELDS = frozenset(PublishedStep.model_fields)
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def split_list(body: bytes, most: int) -> list[msgspec.Raw]:
    """The first `most` items of a JSON list."""
    try:
        return [each for each in astuple(msgspec.json.decode(body, type=_list_of(most))) if each is not None]
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not a JSON list of steps: {error}") from None


@cache
def _list_of(most: int) -> type[msgspec.Struct]:
    """Decoding into this skips further items. As a list, millions of tiny ones would take a gigabyte."""
    return msgspec.defstruct("Steps", [(f"step_{at}", msgspec.Raw, None) for at in range(most)], array_like=True)


def receive(body: bytes) -> tuple[Outgoing, dict[str, Any]]:
    """One step, ready to publish, and its fields. An id, a salt and a time are added where it has none."""
    fields = parse_object(body)
    if not _FIELDS.issuperset(fields):  # A misspelt `subject_id` would escape consent.
        unknown = ", ".join(sorted(f"{name!r:.60}" for name in fields.keys() - _FIELDS)[:5])
        raise InvalidInput(f"a step has no field {unknown}; put fields of your own in metadata")
    check_step(fields)

    random = os.urandom(32).hex()
    added: dict[str, Any] = {}
    if key := fields.get("idempotency_key"):
        step_id = keyed_step_id(fields["session_id"], key)
    elif not (step_id := fields.get("step_id") or ""):
        step_id = added["step_id"] = random[:32]
    if not fields.get("salt"):
        added["salt"] = random[32:]
    if fields.get("logged_at") is None:
        added["logged_at"] = time_ns() // 1000
    if not added.keys().isdisjoint(fields):  # Sent as null.
        body = dumps(_decode_object(body) | added)
    elif added:
        body = b"%b,%b" % (body[:-1], dumps(added)[1:])
    check_size(body)
    return Outgoing(fields["session_id"], step_id, body), fields
