"""A call's arguments as JSON data. No argument may keep the call from running."""

from hashlib import sha256
from typing import Any

import msgspec

from stepseal.core.arrays import array_kind, array_values, cell_count, slices
from stepseal.core.errors import InvalidInput
from stepseal.core.redaction import Redact, redact_value
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.core.values import MAX_DEPTH, dumps, jsonable, simpler

_MAX_CELLS = 250_000
_MAX_BYTES = MAX_STEP_BYTES // 2 - 2**16  # A step holds them twice: as passed, and with defaults.
_MAX_DEPTH = MAX_DEPTH - 3  # A step holds them this far down.
_encode = msgspec.json.Encoder(enc_hook=jsonable).encode


def stored_arguments(arguments: dict[str, Any], redact: Redact | None) -> dict[str, Any]:
    """The largest give way to their hashes until the rest fit in a step."""
    plain = {jsonable(name): stored_value(value, redact) for name, value in arguments.items()}
    sizes = {name: len(dumps(value)) for name, value in plain.items()}
    while sum(sizes.values()) > _MAX_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        plain[name] = {"sha256": sha256(dumps(redact_value(plain[name], redact))).hexdigest()}
        del sizes[name]
    return plain


def stored_value(value: Any, redact: Redact | None) -> Any:
    try:
        try:
            return jsonable(value, max_depth=_MAX_DEPTH, max_cells=_MAX_CELLS)
        except InvalidInput:
            return jsonable(_pruned(value, {}, redact), max_depth=_MAX_DEPTH)
    except Exception as error:  # Reading a user's object runs the user's code.
        why = str(error) if isinstance(error, InvalidInput) else f"reading it raised {type(error).__name__}"
        return {"unrecorded": why, "type": type(value).__name__}


def _pruned(value: Any, seen: dict[int, tuple[int, Any]], redact: Redact | None) -> Any:
    """With each container only once, so that a cycle ends and a dense graph stays small, and large arrays hashed."""
    if id(value) in seen:
        return {"same_as": seen[id(value)][0]}
    if array_kind(value) and cell_count(value) > _MAX_CELLS:
        return _hashed(value, redact)
    simple = value if value is None or type(value) in (dict, list, bool) else simpler(value)
    if not isinstance(simple, dict | list):
        return simple
    seen[id(value)] = len(seen), value  # Kept alive, or another could get its id.
    if isinstance(simple, list):
        return [_pruned(item, seen, redact) for item in simple]
    return {key: _pruned(item, seen, redact) for key, item in simple.items()}


def _hashed(array: Any, redact: Redact | None) -> dict[str, Any]:
    digest, is_numbers = sha256(), type(array).__module__ == "numpy" and array.dtype.kind in "biufc"
    for part in slices(array):
        if is_numbers:
            digest.update(part.tobytes())
        else:
            values = array_values(part)
            digest.update(_encode(redact_value(jsonable(values), redact) if redact else values))
    return {"shape": list(getattr(array, "shape", [len(array)])), "sha256": digest.hexdigest()}
