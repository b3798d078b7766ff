"""The JSON form of Python values, as tabled in docs/format.md."""

import base64
import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from pydantic import BaseModel

from stepseal.core.arrays import array_kind, array_values, cell_count
from stepseal.core.errors import InvalidInput
from stepseal.core.redaction import without_url_keys

MAX_DEPTH = 100
MAX_CONTAINERS = 2_000_000  # Shared references can unfold exponentially; stop before they do.
_MAX_CELLS = 8 * 2**20  # No more would fit in a step.
_MAX_INTEGER_BITS = 14_000  # JSON parsers stop at 4,300 digits.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TIME_RANGE = "from year 1 to 9999"


class _Rules(NamedTuple):
    max_depth: int = MAX_DEPTH
    max_cells: int = _MAX_CELLS
    as_first_released: bool = False


_USUAL = _Rules()


def jsonable(value: Any, max_depth: int = MAX_DEPTH, max_cells: int = _MAX_CELLS) -> Any:
    """Return `value` as plain JSON data. Only cycles and excessive size are refused."""
    is_usual = max_depth == MAX_DEPTH and max_cells == _MAX_CELLS
    return _plain(value, [], [MAX_CONTAINERS], _USUAL if is_usual else _Rules(max_depth, max_cells))


def jsonable_as_first_released(value: Any) -> Any:
    """To match what version 0.1.0 recorded: hidden fields too, and a table as its repr. Never store it."""
    return _plain(value, [], [MAX_CONTAINERS], _Rules(as_first_released=True))


@lru_cache(maxsize=1024)
def hidden_fields(kind: type) -> frozenset[str]:
    """Those that a dataclass or a pydantic model keeps out of its repr or its dump."""
    fields = {name: not field.repr for name, field in getattr(kind, "__dataclass_fields__", {}).items()}
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        fields[name] = fields.get(name) or field.exclude or not field.repr
    return frozenset(name for name, is_hidden in fields.items() if is_hidden)


def jsonable_fields(step: dict[str, Any]) -> dict[str, Any]:
    """As `jsonable`, without null fields but `content`, and quick for text. May share values with `step`."""
    fields = step.copy()
    for name, value in step.items():
        kind = type(value)
        if kind is str:
            if value.isascii():
                continue
        elif kind is dict:
            for key, item in value.items():
                if not (type(key) is str is type(item) and key.isascii() and item.isascii()):
                    break
            else:
                continue
        elif value is None and name != "content":
            del fields[name]
            continue
        fields[name] = _plain(value, [id(step)], [MAX_CONTAINERS], _USUAL)
    return fields


def _plain(value: Any, parents: list[int], budget: list[int], rules: _Rules) -> Any:
    kind = type(value)
    if kind is str:
        return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()
    if kind is int:
        return value if value.bit_length() <= _MAX_INTEGER_BITS else hex(value)
    if kind is float:
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or kind is bool:
        return value

    identity = id(value)
    if identity in parents:
        raise InvalidInput(f"a {kind.__name__} contains itself; a cyclic value can't be recorded")
    if kind is not dict and kind is not list:
        value = simpler(value, rules)
        kind = type(value)
        if kind is not dict and kind is not list and kind is not frozenset:
            return _plain(value, parents, budget, rules)
    if len(parents) >= rules.max_depth:
        raise InvalidInput(f"a value is nested more than {rules.max_depth} levels deep")
    budget[0] -= 1
    if budget[0] < 0:
        raise InvalidInput(f"a value holds more than {MAX_CONTAINERS:,} lists and objects")

    parents.append(identity)
    result: Any
    if kind is dict:
        result = {}
        for key, item in value.items():
            if type(key) is not str or not key.isascii():
                key = _key(key, value, result)
            result[key] = item if type(item) is str and item.isascii() else _plain(item, parents, budget, rules)
    else:
        result = [_plain(item, parents, budget, rules) for item in value]
        if kind is frozenset:  # Set order changes between runs, which would turn a retry into a conflict.
            result.sort(key=lambda item: (0, item, b"") if type(item) in (int, float) else (1, 0, dumps(item)))
    parents.pop()
    return result


def _key(key: Any, source: dict[Any, Any], taken: dict[str, Any]) -> str:
    plain = jsonable(key)
    text = plain if isinstance(plain, str) else dumps(plain).decode()
    if text != key:
        while text in source or text in taken:  # {1: …, "1": …} keeps both values.
            text += "'"
    return text


def simpler(value: Any, rules: _Rules = _USUAL) -> Any:
    """One step towards JSON: a scalar, or a plain container whose items may still need work."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, UUID | Decimal | PurePath):
        return str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(bytes(value)).decode()
    if isinstance(value, Mapping):
        return dict(value.items())
    kind: type = type(value)
    hidden = () if rules.as_first_released else hidden_fields(kind)
    if isinstance(value, BaseModel):
        return {name: item for name, item in iter(value) if name not in hidden}
    if isinstance(value, Set):
        return frozenset(value)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, BaseException):
        return {"type": type(value).__name__, "message": _text(str, value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name, None) for name in names if name not in hidden}
    if array_kind(value) and (kind.__module__ == "numpy" or not rules.as_first_released):
        if cell_count(value) > rules.max_cells:
            raise InvalidInput(f"a {kind.__name__} has more than {rules.max_cells:,} values")
        with suppress(Exception):  # A tensor may have no values to read.
            if type(items := array_values(value)) is not kind:  # A long double stays one.
                return items
    return _text(repr, value) if rules.as_first_released else without_url_keys(_text(repr, value))


def _text(describe: Any, value: Any) -> str:
    try:
        return str(describe(value))
    except Exception:  # A broken __repr__ must not cost the step.
        return f"<{type(value).__name__}>"


dumps = msgspec.json.Encoder().encode


def to_datetime(value: datetime | date | str | float) -> datetime:
    """A time as given to the SDK, in UTC. One without a zone is local time, as elsewhere in Python."""
    try:
        if isinstance(value, str):
            value = datetime.fromisoformat(value)
        elif isinstance(value, int | float):
            value = datetime.fromtimestamp(value, UTC)
        elif not isinstance(value, datetime):
            value = datetime.combine(value, time())
        return value.astimezone(UTC)
    except (ValueError, TypeError, OverflowError, OSError):
        raise InvalidInput(
            f"{value!r:.60} is not a time {_TIME_RANGE}: give a datetime, ISO 8601 text or seconds since 1970"
        ) from None


def to_micros(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def from_micros(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def parse_time(text: str) -> datetime:
    """A time as stored in a step. It must name its zone, or readers would disagree on it."""
    try:
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is not None:
            return moment.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"must be an RFC 3339 time with a zone, {_TIME_RANGE}")
