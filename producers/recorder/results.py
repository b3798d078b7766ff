"""Results and exceptions, to JSON and back. A record can choose only among types that the code already has."""

import base64
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter

from stepseal.core.errors import InvalidInput
from stepseal.core.values import dumps, jsonable

_SCALARS: dict[type, Callable[[Any], Any]] = {
    float: float,  # NaN and the infinities are stored as text.
    bytes: base64.b64decode,
    datetime: datetime.fromisoformat,
    date: date.fromisoformat,
    time: time.fromisoformat,
    timedelta: lambda seconds: timedelta(seconds=seconds),
    Decimal: Decimal,
    UUID: UUID,
    type(Path()): Path,
}
_SCALARS_BY_NAME = {kind.__name__: read for kind, read in _SCALARS.items()}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")


class _OwnClass(Exception):
    """The value holds an instance that only an annotation can bring back."""


def _shape(value: Any) -> Any:
    """What JSON loses of a value made of standard types; None if it loses nothing."""
    kind = type(value)
    if kind is str and not value.isascii() and jsonable(value) != value:  # Such as a file name that is not UTF-8.
        return {"is": "str", "bytes": jsonable(value.encode(errors="surrogatepass"))}
    if value is None or kind in (str, int, bool) or (kind is float and value - value == 0):
        return None
    if kind in _SCALARS:
        return kind.__name__
    if kind is not dict and kind not in _SEQUENCES.values():
        raise _OwnClass
    items = value.values() if kind is dict else value
    if kind in (set, frozenset):  # In the order that `jsonable` gives them.
        by_json = {dumps(jsonable(item)): item for item in value}
        items = [by_json[dumps(plain)] for plain in jsonable(value)]
    shape: dict[str, Any] = {"is": kind.__name__}
    if any(shapes := [_shape(item) for item in items]):
        shape["items"] = shapes
    if kind is dict and any(type(key) is not str or _shape(key) for key in value):
        shape["keys"] = [[jsonable(key), _shape(key)] for key in value]
    return None if kind in (dict, list) and len(shape) == 1 else shape


def _shaped(plain: Any, shape: Any) -> Any:
    if shape is None:
        return plain
    if isinstance(shape, str):
        return _SCALARS_BY_NAME[shape](plain)
    if shape["is"] == "str":
        return base64.b64decode(shape["bytes"]).decode(errors="surrogatepass")
    items = plain.values() if shape["is"] == "dict" else plain
    if "items" in shape:
        items = [_shaped(item, inner) for item, inner in zip(items, shape["items"], strict=True)]
    if shape["is"] != "dict":
        return _SEQUENCES[shape["is"]](items)
    return dict(zip([_shaped(*key) for key in shape["keys"]] if "keys" in shape else plain, items, strict=True))


def _holds_iterator(value: Any) -> bool:
    if isinstance(value, BaseModel):
        value = dict(iter(value))
    elif is_dataclass(value):
        value = [getattr(value, each.name, None) for each in fields(value)]
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        items: Collection[Any] = value.values() if isinstance(value, Mapping) else value
        return any(map(_holds_iterator, items))
    return isinstance(value, Iterator)


def _adapter(annotation: Any) -> TypeAdapter[Any] | None:
    # Inside a tuple, because a model or dataclass on its own takes no config.
    with suppress(PydanticUserError, TypeError):
        return TypeAdapter(tuple[annotation], config=_CONFIG)
    return None


class Annotation:
    """The declared type of a function's parameter, or of its "return"."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name

    @cached_property
    def _declared(self) -> Any:
        """Resolved on first use, and alone: a name that only type checkers see must not spoil the others."""
        import inspect

        with suppress(Exception):
            function = inspect.unwrap(self._function)
            holder = types.SimpleNamespace(__annotations__={self._name: function.__annotations__[self._name]})
            nearby = dict(inspect.getclosurevars(function).nonlocals)
            return typing.get_type_hints(holder, function.__globals__, nearby, include_extras=True)[self._name]
        return Any

    @cached_property
    def _adapter(self) -> TypeAdapter[Any] | None:
        return None if self._declared is Any else _adapter(self._declared)

    def coerce(self, plain: Any) -> Any:
        """JSON data as the declared type, or as it is if it does not fit."""
        with suppress(ValueError, TypeError):
            return _validate(self._adapter, plain) if self._adapter else plain
        return plain

    def encode(self, value: Any) -> tuple[Any, dict[str, Any]]:
        """The value as JSON data, and what `decode` needs besides."""
        plain = jsonable(value)
        with suppress(_OwnClass):
            return plain, {"shape": _shape(value)}
        if _holds_iterator(value):  # Serialising it would leave the caller an empty one.
            raise InvalidInput("it is or holds an iterator, which can be read only once: return a list")
        name = type(value).__qualname__
        if adapter := self._adapter_for(name):
            with suppress(Exception):  # A user's serialiser or validator must not cost the caller its result.
                plain = jsonable(adapter.dump_python((value,), mode="json", round_trip=True, warnings="error")[0])
                # A subclass of a standard type, such as a Counter under `-> dict`, comes back as that type.
                if isinstance(value, dict | list | tuple | str | int | float):
                    shape = _shape(standard := _validate(adapter, plain))
                    if standard == value:
                        return jsonable(standard), {"shape": shape}
        return plain, {"class": name}

    def decode(self, plain: Any, form: Any) -> Any:
        """`form` is from `encode`, and None for a result that the recorder did not write."""
        if not isinstance(form, dict):
            return self.coerce(plain)
        try:
            if "class" not in form:
                return _shaped(plain, form["shape"])
            adapter = self._adapter_for(form["class"])
            value = _validate(adapter, plain) if adapter else plain
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise InvalidInput(f"the recorded result does not fit the function's return type: {error}") from None
        try:
            _shape(value)
        except _OwnClass:
            return value
        raise InvalidInput(
            f"the recorded {form['class']!s:.80} is or holds an instance of a class that the function's return "
            "annotation does not give: annotate it with a type that pydantic can validate"
        )

    def _adapter_for(self, name: str) -> TypeAdapter[Any] | None:
        """A member of the declared union, or a subclass of one, where that is what was returned."""
        declared = self._declared
        is_union = typing.get_origin(declared) in (typing.Union, types.UnionType)
        for member in typing.get_args(declared) if is_union else (declared,):
            if isinstance(member, type) and member not in (Any, object) and member.__module__ != "builtins":
                for kind in _family(member):
                    if kind.__qualname__ == name:
                        return self._adapter if kind is declared else _adapter(kind)
        return self._adapter


def _validate(adapter: TypeAdapter[Any], plain: Any) -> Any:
    return adapter.validate_json(dumps([plain]), strict=False, by_name=True)[0]


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in reversed(children):  # Newest first: a reloaded module defines a class again.
        yield from _family(child)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def encode_exception(error: BaseException) -> dict[str, Any]:
    """Only attributes of standard types are kept: one such as `request` may hold credentials."""
    own = dict(vars(error))
    if isinstance(error, OSError) and error.filename is not None:
        own["filename"] = error.filename
    attributes = {}
    for name, value in own.items():
        with suppress(_OwnClass, InvalidInput):
            if not name.startswith("_"):
                attributes[name] = [jsonable(value), _shape(value)]
    message = jsonable(error)["message"]
    try:
        arguments = [jsonable(error.args), _shape(error.args)]
    except (_OwnClass, InvalidInput):
        arguments = [[message], None]
    classes = [_class_name(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    record = {"classes": classes, "message": message, "args": arguments, "attributes": attributes}
    if isinstance(error, ExceptionGroup):
        record |= {"args": [[jsonable(error.message)], None], "members": list(map(encode_exception, error.exceptions))}
    return record


def decode_exception(record: dict[str, Any]) -> Exception:
    """Of the recorded class if it is loaded, else of its nearest loaded base. No constructor of a user's is run."""
    loaded = {_class_name(kind): kind for kind in reversed(list(_family(Exception))) if "_stand_in" not in vars(kind)}
    names, message = record["classes"], str(record["message"])
    for name in names:
        if name in loaded:
            with suppress(Exception):
                if name == names[0] and jsonable(error := _instance(loaded[name], record))["message"] == message:
                    return error
            with suppress(Exception):
                body = {"__str__": lambda _: message, "_stand_in": True}
                return _instance(type(names[0].rpartition(":")[2], (loaded[name],), body), record)
    return Exception(message)


def _instance(kind: type, record: dict[str, Any]) -> Exception:
    arguments = tuple(_shaped(*record["args"]))
    if "members" in record:
        arguments += (list(map(decode_exception, record["members"])),)
    base: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins" and issubclass(each, Exception))
    error: Exception = base.__new__(kind, *arguments)
    with suppress(TypeError):
        base.__init__(error, *arguments)
    error.args = arguments
    for name, value in record["attributes"].items():
        if name == "filename" and isinstance(error, OSError):
            error.filename = _shaped(*value)
        elif not name.startswith("_"):
            vars(error)[name] = _shaped(*value)
    return error
