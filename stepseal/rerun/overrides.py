"""Overrides: other values for fields of a decision's input and context."""

import difflib
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import jiter

from stepseal.core.errors import InvalidInput

_ROOTS = ("input", "context")
_MAX_KNOWN_PATHS = 5000
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_KINDS = {bool: "true or false", int: "a number", float: "a number", dict: "a JSON object", list: "a JSON array"}


class Overrides:
    """Remembers which paths it has met, so that one which matches nothing is not taken for "no effect"."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self._unmatched = dict.fromkeys(self.values)
        self._known: set[str] = set()

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A copy of `fields` (input and context), with each override whose field is there."""
        changed = deepcopy(fields)
        for path, value in self.values.items():
            if place := _find(changed, str(path)):
                holder, key = place
                holder[key] = _like(holder[key], deepcopy(value), path)
                self._unmatched.pop(path, None)
        if self._unmatched and len(self._known) < _MAX_KNOWN_PATHS:
            self._known.update(_paths(fields, ""))
        return changed

    def require_matched(self) -> None:
        for path in self._unmatched:
            exact = [f"{root}.{path}" for root in _ROOTS if f"{root}.{path}" in self._known]
            close = exact or difflib.get_close_matches(str(path), self._known, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(sorted(self._known)):.300}"
            raise InvalidInput(f"the override {path!r:.100} matches no field of any decision; {hint}")


def _find(holder: Any, path: str) -> tuple[Any, Any] | None:
    """A key may itself have dots in it."""
    keys = holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ()
    for key in keys:
        if path == str(key):
            return holder, key
        if path.startswith(f"{key}.") and (place := _find(holder[key], path[len(str(key)) + 1 :])):
            return place
    return None


def _paths(value: Any, prefix: str) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, dict) and item:
            yield from _paths(item, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def _like(recorded: Any, value: Any, path: str) -> Any:
    """Text, as typed on a command line, is read as the kind of value that it replaces."""
    if not isinstance(value, str) or isinstance(recorded, str):
        return value
    try:
        word = value.strip().lower()
        read = _WORDS[word] if word in _WORDS else jiter.from_json(value.encode(), allow_inf_nan=False)
    except ValueError:
        read = value
    if read is None or recorded is None or _KINDS.get(type(read)) == _KINDS[type(recorded)]:
        return read
    raise InvalidInput(f"{path} is {_KINDS[type(recorded)]} in the record, and {value!r:.60} is not")
