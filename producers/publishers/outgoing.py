"""Turns what a caller gave into the bytes that get published."""

import logging
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from time import time_ns
from typing import Any, NamedTuple

from stepseal.core.errors import InvalidInput
from stepseal.core.ids import keyed_step_id
from stepseal.core.step import Step, check_size, check_step, parse_object
from stepseal.core.values import dumps, jsonable_fields, to_datetime

logger = logging.getLogger(__name__)

_FIELDS = frozenset(Step.model_fields)


class Outgoing(NamedTuple):
    session_id: str
    step_id: str
    body: bytes


def prepare(step: Step | Mapping[str, Any]) -> Outgoing:
    """Validate, salt and encode a step. Whatever this accepts, the sequencer accepts."""
    if type(step) is not dict:
        if not isinstance(step, Step | Mapping):
            raise InvalidInput(f"a step is a Step or a mapping of its fields, not a {type(step).__name__}")
        step = {name: getattr(step, name) for name in Step.model_fields} if isinstance(step, Step) else dict(step)
    if not _FIELDS.issuperset(step):
        unknown = ", ".join(sorted(repr(name) for name in step if name not in _FIELDS))
        raise InvalidInput(f"a step has no field {unknown}; put fields of your own in metadata")

    fields = jsonable_fields(step)
    if "created_at" in fields:
        try:
            fields["created_at"] = to_datetime(step["created_at"]).isoformat()
        except InvalidInput as error:
            raise InvalidInput(f"created_at: {error}") from None
    check_step(fields)
    if ("classification" in fields or "provenance" in fields) and (warning := idle_label(fields)):
        _warn_once(fields["session_id"], warning)

    random = os.urandom(32).hex()
    if "idempotency_key" in fields:
        fields.pop("step_id", None)
        step_id = keyed_step_id(fields["session_id"], fields["idempotency_key"])
    else:
        step_id = fields.setdefault("step_id", random[:32])
    fields["salt"] = random[32:]
    fields["logged_at"] = time_ns() // 1000
    body = dumps(fields)
    check_size(body)
    return tuple.__new__(Outgoing, (fields["session_id"], step_id, body))  # Skips a Python-level call.


def idle_label(fields: Mapping[str, Any]) -> str | None:
    """A warning, if a step looks protected and is not."""
    provenance = fields.get("provenance") or {}
    for name in ("subject_id", "classification"):
        if provenance.get(name) is not None and fields.get(name) is None:
            return f"`{name}` protects nothing inside `provenance`; give it as a field of the step"
    if fields.get("classification") not in (None, "public") and fields.get("subject_id") is None:
        return "`classification` protects nothing without a `subject_id`: every reader sees this step"
    return None


@lru_cache(maxsize=1024)
def _warn_once(session_id: str, warning: str) -> None:
    logger.warning("In the session %.80r, %s.", session_id, warning)


def prepare_all(steps: Iterable[Step | Mapping[str, Any]]) -> list[Outgoing]:
    if isinstance(steps, Step | Mapping | str | bytes):
        raise InvalidInput("log_steps takes a list of steps; log_step takes one")
    outgoing: list[Outgoing] = []
    for step in steps:
        try:
            outgoing.append(prepare(step))
        except InvalidInput as error:
            raise InvalidInput(f"step {len(outgoing) + 1}: {error}") from None
    return outgoing


def step_fields(step: Outgoing) -> dict[str, Any]:
    return {name: value for name, value in parse_object(step.body).items() if name in Step.model_fields}


def readdressed(step: Outgoing, session_id: str) -> Outgoing:
    fields = step_fields(step) | {"session_id": session_id}
    if "idempotency_key" in fields:
        fields.pop("step_id", None)
    return prepare(fields)
