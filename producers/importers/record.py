"""What every reader yields, and the JSON that they all parse."""

import json
from typing import Any, NamedTuple

from stepseal.core.errors import InvalidInput
from stepseal.core.values import MAX_DEPTH, jsonable

TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep"


class Record(NamedTuple):
    """A JSON value or a table's row. `line` is where it starts; in Parquet, the row's number."""

    line: int
    value: Any


class Problem(NamedTuple):
    """Something that was left out. Without a line, it concerns the whole file."""

    line: int | None
    reason: str

    def describe(self, file: str) -> str:
        return f"{file}: {self.reason}" if self.line is None else f"{file}:{self.line}: {self.reason}"


class BadLine(Problem):
    """A line that could not be parsed. Its text may still show what it belongs to."""

    text: str


class Cells(dict[str, Any]):
    """A row of a CSV file. Every value is text, as it was typed."""

    separator = ","


class Columns(dict[str, Any]):
    """A row of a Parquet file."""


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


def undecodable(text: str) -> bool:
    """Whether text read with `surrogateescape` had bytes that the encoding lacks."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


NOT_TEXT = "the text is not UTF-8: save the file as UTF-8, or name its encoding with --encoding"


def lookup(value: Any, *paths: str) -> Any:
    """The first value that is set at one of these dotted paths."""
    for path in paths:
        found = value
        for key in path.split("."):
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            return found
    return None


def label(value: Any) -> str | None:
    """A name or id as text, if the value can be one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    return str(value).strip() or None


def keep(metadata: dict[str, Any], extra: dict[str, Any]) -> None:
    """Add fields to metadata. One whose name is taken gets an underscore in front."""
    for key, value in extra.items():
        while key in metadata and metadata[key] != value:
            key = f"_{key}"
        metadata[key] = value
