"""`@recorded`: a function's calls and results become steps, and a re-run answers them from the ledger."""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar, overload

from stepseal.core.errors import InvalidInput
from stepseal.core.text import as_line
from stepseal.core.values import jsonable
from stepseal.producers.recorder.calls import LIVE, TOOL_START, Call, recording_session
from stepseal.producers.recorder.requested import Request
from stepseal.producers.recorder.results import Annotation

F = TypeVar("F", bound=Callable[..., Any])

recorded_names: set[str] = set()
_SUMMARY_CHARS = 1000


@overload
def recorded(function: F, /) -> F: ...
@overload
def recorded(*, name: str | None = None, ignore: Collection[str] = ()) -> Callable[[F], F]: ...
def recorded(function: Any = None, /, *, name: str | None = None, ignore: Collection[str] = ()) -> Any:
    """Log each call made inside a `ledger.session(…)` block. Outside one, the function just runs.

    `name` is the tool's name as the model knows it. Parameters in `ignore` are neither stored nor compared.
    """
    if function is None:
        return lambda function: _wrap(function, name, ignore)
    return _wrap(function, name, ignore)


def _wrap(function: Callable[..., Any], name: str | None, ignore: Collection[str]) -> Callable[..., Any]:
    tool = _Tool(function, name, ignore)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not (call := tool.start(args, kwargs)):
            return function(*args, **kwargs)
        if call.answer:
            return tool.replay_async(call) if call.awaited else tool.replay(call)
        with call.running():
            value = function(*args, **kwargs)
        call.awaited = inspect.iscoroutine(value)  # As from an async function under another decorator.
        if call.awaited:
            return tool.finish_async(call, value)
        return tool.finish(call, value)

    @functools.wraps(function)
    async def run_async(*args: Any, **kwargs: Any) -> Any:
        # Logged from the event loop itself: through a thread, identical calls could swap places.
        if not (call := tool.start(args, kwargs)):
            return await function(*args, **kwargs)
        if call.answer:
            return await tool.replay_async(call)
        with call.running():
            value = await function(*args, **kwargs)
        return tool.finish(call, value)

    return run_async if inspect.iscoroutinefunction(function) else run


class _Tool:
    def __init__(self, function: Callable[..., Any], name: str | None, ignore: Collection[str]) -> None:
        if not callable(function):
            raise InvalidInput('@recorded goes on a function; give a name as @recorded(name="…")')
        self.name = name or getattr(function, "__name__", type(function).__name__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{self.name} is a generator, which can't be recorded: return a list")
        self._signature = inspect.signature(function)
        self._parameters = parameters = self._signature.parameters
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._rest = next((key for key, each in parameters.items() if each.kind is each.VAR_KEYWORD), None)
        if not self._rest and (unknown := self._ignored - parameters.keys()):
            raise InvalidInput(f"{self.name} has no parameter {min(unknown)!r} to ignore")
        self._ignored |= {"self", "cls"}.intersection(list(parameters)[:1])
        self._types = {key: Annotation(function, key) for key in (*parameters, "return")}
        recorded_names.add(self.name)

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if not (session := recording_session(self.name)):
            return None
        try:
            binding = self._signature.bind(*args, **kwargs)
        except TypeError:  # Logged as given; the function then raises its own error.
            positional = dict(zip(self._parameters, args, strict=False))
            passed = bound = self._plain(positional | kwargs)
        else:
            passed = self._plain(binding.arguments)
            binding.apply_defaults()
            bound = self._plain(binding.arguments)

        def same_tool(request: Request) -> bool:
            return request.name == self.name

        request = session.requests.take(
            session.session_id, lambda each: same_tool(each) and not self._changed(each.arguments, bound), same_tool
        )
        metadata: dict[str, Any] = {"asked": passed}
        if request and request.arguments is not None:
            metadata["asked"] = request.arguments
            if changed := self._changed(request.arguments, bound):
                metadata["arguments_changed"] = changed
        return Call(
            session,
            TOOL_START if request else "tool_call",  # A request is a `tool_call` already.
            f"{self.name}({as_line(bound, _SUMMARY_CHARS) if bound else ''})",
            self.name,
            tool_call_id=request.tool_call_id if request else f"call_{os.urandom(8).hex()}",
            input=bound,
            metadata=metadata,
        )

    def finish(self, call: Call, value: Any) -> Any:
        try:
            plain, form = self._types["return"].encode(value)
        except InvalidInput as error:
            call.finish(None, {"unrecorded": str(error)})
        else:
            call.finish(plain, {"form": form})
        return value

    async def finish_async(self, call: Call, pending: Awaitable[Any]) -> Any:
        with call.running():
            value = await pending
        return self.finish(call, value)

    async def replay_async(self, call: Call) -> Any:
        await call.wait_if_cancelled()
        return self.replay(call)

    def replay(self, call: Call) -> Any:
        assert call.answer
        result, replacement = call.answer.result, call.answer.replacement
        if error := call.recorded_error():
            call.fail(error)
            raise error
        if replacement is not LIVE or result is None:
            is_plain = type(replacement) in (dict, list, str, int, float)
            return self.finish(call, self._types["return"].coerce(jsonable(replacement)) if is_plain else replacement)
        plain = result.content if result.output is None else result.output
        form = result.metadata.get("form")
        call.finish(plain, {"form": form})
        try:
            return self._types["return"].decode(plain, form)
        except InvalidInput as why:
            call.diverge(str(why))

    def _plain(self, arguments: dict[str, Any]) -> dict[str, Any]:
        flat = dict(arguments)
        if self._rest and isinstance(rest := flat.get(self._rest), dict):
            del flat[self._rest]
            flat |= rest
        plain: dict[str, Any] = jsonable({key: value for key, value in flat.items() if key not in self._ignored})
        return plain

    def _changed(self, asked: Any, bound: dict[str, Any]) -> list[str]:
        """Arguments that were altered, dropped, or moved off their default. A conversion to type is no change."""
        if not isinstance(asked, dict):
            return [] if asked in (None, "") else list(bound)
        if len(bound) == 1 and asked and not asked.keys() & bound.keys() and isinstance(*bound.values(), dict):  # type: ignore[call-arg]
            asked = dict.fromkeys(bound, asked)  # The fields of one model, which frameworks offer as the parameters.
        changed = [
            key
            for key, value in asked.items()
            if key not in self._ignored and not (key in bound and self._same(key, value, bound[key]))
        ]
        for key, parameter in self._parameters.items():
            unasked = key in bound and key not in asked and parameter.default is not parameter.empty
            if unasked and jsonable(parameter.default) != bound[key]:
                changed.append(key)
        return changed

    def _same(self, key: str, asked: Any, bound: Any) -> bool:
        return bool(asked == bound or (key in self._types and jsonable(self._types[key].coerce(asked)) == bound))
