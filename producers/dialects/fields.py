"""Picks values out of JSON whose shape nobody has checked."""

import json
from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.values import jsonable

_MAX_UNDERSCORES = 16
_spell = json.JSONEncoder(ensure_ascii=False, sort_keys=True, default=str).encode


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise InvalidInput("an object has the same key twice")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def embedded_json(value: Any) -> Any:
    """The object or list that a text spells, else the value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return jsonable([[[[DECODER.decode(value)]]]])[0][0][0][0]  # Leaves room to sit inside a step.
        except (ValueError, RecursionError):
            pass
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _spell(value)


def as_list(value: Any) -> list[Any]:
    """A list as it is, nothing as an empty one, and any other value as its one item."""
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def as_object(value: Any) -> dict[str, Any]:
    """A copy of an object, to `take` from. Any other value gives an empty one."""
    return dict(value) if isinstance(value, dict) else {}


def lookup(value: Any, *paths: str) -> Any:
    """The first value that is set at one of these dotted paths."""
    for path in paths:
        found = value
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            return found
    return None


def take(fields: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of these fields that is set."""
    for name in names:
        if fields.get(name) is not None:
            return fields.pop(name)
    return None


def label(value: Any) -> str | None:
    """A name or id as text, if the value can be one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    return str(value).strip() or None


def keep(metadata: dict[str, Any], extra: dict[str, Any]) -> None:
    """Add fields to metadata. One whose name is taken gets an underscore in front."""
    for key, value in extra.items():
        tries = 0
        while key in metadata and metadata[key] != value:
            key, tries = f"_{key}" if tries < _MAX_UNDERSCORES else f"{key}_{len(metadata)}", tries + 1
        metadata[key] = value


def set_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
