"""Makes `help()` show what an editor does: typed keywords by name, and the fields of a result."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NotRequired, Required, TypeVar, Unpack, get_args, get_origin

from typing_extensions import is_typeddict

C = TypeVar("C", bound=type)


def documented(cls: C) -> C:
    """Changes only signatures and docstrings, so a call costs no more."""
    for member in vars(cls).values():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if not inspect.isfunction(function):
            continue
        for name, kind in function.__annotations__.items():
            if getattr(kind, "__origin__", None) is Unpack:
                kept = [each for each in inspect.signature(function).parameters.values() if each.name != name]
                signature = inspect.signature(function).replace(parameters=[*kept, *_keywords(get_args(kind)[0])])
                vars(function)["__signature__"] = signature
        for result in dict.fromkeys(_results(function.__annotations__.get("return"))):
            fields = textwrap.fill(f"{result.__name__} has: {', '.join(result.__annotations__)}.", 100)
            function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{fields}"
    return cls


def _keywords(fields: Any) -> Iterator[inspect.Parameter]:
    """The required ones first."""
    for name, kind in sorted(
        fields.__annotations__.items(), key=lambda field: field[0] not in fields.__required_keys__
    ):
        default = inspect.Parameter.empty if name in fields.__required_keys__ else None
        kind = get_args(kind)[0] if get_origin(kind) in (Required, NotRequired) else kind
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _results(kind: Any) -> Iterator[Any]:
    """The typed dicts in a type, outermost first."""
    if is_typeddict(kind):
        yield kind
    for inner in kind.__annotations__.values() if is_typeddict(kind) else get_args(kind):
        yield from _results(inner)
