"""`@recorded`: a function's calls and results become steps, and a re-run answers them from the ledger."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Collection, Generator
from contextlib import closing, nullcontext, suppress
from typing import Any, TypeVar, overload

from stepseal.producers.recorder.calls import Call
from stepseal.producers.recorder.generators import Items
from stepseal.producers.recorder.tool import Tool

F = TypeVar("F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")

recorded_names: set[str] = set()


@overload
def recorded(function: F, /, *, name: str | None = None, ignore: Collection[str] = ()) -> F: ...
@overload
def recorded(*, name: str | None = None, ignore: Collection[str] = ()) -> Callable[[F], F]: ...
def recorded(
    function: F | None = None, /, *, name: str | None = None, ignore: Collection[str] = ()
) -> F | Callable[[F], F]:
    """Log each call made inside a `ledger.session(…)` block, and answer it in a re-run. Outside one, it just runs.

    If a call can't be logged, it raises and the function does not run. Once the function has run, the caller gets its
    result, and a failure to log that is raised by the ledger's `flush` or `close`.

    function: a function, generator or method, sync or async. It keeps its signature.
    name: the tool's name as the model knows it. By default, the function's own.
    ignore: parameters to neither store nor compare. `self`, `cls` and a framework's context are always ignored.
    """

    def decorate(function: F) -> F:
        wrapped: F = _wrap(function, name, ignore)
        return wrapped

    return decorate if function is None else decorate(function)


def _wrap(function: Any, name: str | None, ignore: Collection[str]) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrap(function.__func__, name, ignore))
    tool = Tool(function, name, ignore)
    recorded_names.add(tool.name)
    # A framework asks a tool which of these it is, so the wrapper must be the same.
    if inspect.isasyncgenfunction(function):
        return functools.wraps(function)(_async_generator(function, tool))
    if inspect.isgeneratorfunction(function):
        return functools.wraps(function)(_generator(function, tool))
    return functools.wraps(function)((_coroutine if inspect.iscoroutinefunction(function) else _plain)(function, tool))


def _plain(function: Callable[..., Any], tool: Tool) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not (call := tool.start(args, kwargs)):
            return function(*args, **kwargs)
        if call.answer and call.awaited:
            return _awaited(tool, call, function)
        with call.running():
            value = tool.replay(call) if call.answer else function(*args, **kwargs)
        call.awaited = inspect.iscoroutine(value)  # As from an async function under another decorator.
        if call.awaited:
            return _awaited(tool, call, lambda: value)
        call.finish(*tool.result(call, value))
        return value

    return run


def _coroutine(function: Callable[..., Any], tool: Tool) -> Callable[..., Any]:
    async def run(*args: Any, **kwargs: Any) -> Any:
        if not (call := await tool.astart(args, kwargs)):
            return await function(*args, **kwargs)
        return await _awaited(tool, call, lambda: function(*args, **kwargs))

    return run


async def _awaited(tool: Tool, call: Call, live: Callable[[], Any]) -> Any:
    if call.answer:
        await call.wait_if_cancelled()
    async with call.arunning():
        value = tool.replay(call) if call.answer else await live()
    await call.session.in_order(call.finish, *tool.result(call, value))
    return value


def _generator(function: Callable[..., Any], tool: Tool) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if not (call := tool.start(args, kwargs)):
            return (yield from function(*args, **kwargs))
        items, sent, thrown = Items(call, tool.item_type), None, None
        try:
            source = items.replayed() if call.answer else function(*args, **kwargs)
            while True:
                with call.resumed():
                    item = source.throw(thrown) if thrown else source.send(sent)
                items.add(item)
                try:
                    sent, thrown = (yield item), None
                except GeneratorExit:
                    with call.resumed():
                        source.close()
                    raise
                except BaseException as error:
                    sent, thrown = None, error
                items.receive(sent, thrown)
        except StopIteration as end:
            items.end(returned=end.value)
            return end.value
        except BaseException as error:
            items.end(error)
            raise

    return run


def _async_generator(function: Callable[..., Any], tool: Tool) -> Callable[..., Any]:
    async def run(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call = await tool.astart(args, kwargs)
        items, sent, thrown = call and Items(call, tool.item_type), None, None
        resumed = call.resumed if call else nullcontext
        try:
            if call and call.answer:
                assert items
                source = _as_async(items.replayed())
            else:
                source = function(*args, **kwargs)
            while True:
                with resumed():
                    item = await (source.athrow(thrown) if thrown else source.asend(sent))
                if items:
                    items.add(item)
                try:
                    sent, thrown = (yield item), None
                except GeneratorExit:
                    with resumed():
                        await source.aclose()
                    raise
                except BaseException as error:
                    sent, thrown = None, error
                if items:
                    items.receive(sent, thrown)
        except BaseException as error:
            is_done = isinstance(error, StopAsyncIteration)
            if call and items:
                await call.session.in_order(items.end, None if is_done else error)
            if not is_done:
                raise

    return run


async def _as_async(source: Generator[Any, Any, Any]) -> AsyncGenerator[Any, Any]:
    with suppress(StopIteration), closing(source):
        item = next(source)
        while True:
            try:
                sent = yield item
            except Exception as thrown:
                item = source.throw(thrown)
            else:
                item = source.send(sent)
