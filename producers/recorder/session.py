"""A session block, which saves repeating the ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

from stepseal.core.step import StepType
from stepseal.core.values import jsonable
from stepseal.producers.recorder.requested import Request, Requested

if TYPE_CHECKING:
    from stepseal.producers.publishers.outgoing import Outgoing
    from stepseal.producers.publishers.receipt import Receipt

P = ParamSpec("P")
T = TypeVar("T")

# A stack, innermost last. Each thread and task has its own, even when they share one Session.
_open: ContextVar[tuple[Session, ...]] = ContextVar("stepseal_sessions", default=())
_diversion: ContextVar[Diversion | None] = ContextVar("stepseal_diversion", default=None)
_requested: WeakKeyDictionary[object, Requested] = WeakKeyDictionary()  # By where the steps go.
_entered: list[None] = []  # One for each open block, in any thread: a count that needs no lock.

current_diversion = _diversion.get


class Diversion(Protocol):
    """Takes the steps that would have gone to the ledger: a re-run, a fork or a branch."""

    def _divert(self, steps: Sequence[Outgoing]) -> list[Receipt]: ...


@contextmanager
def diverted(diversion: Diversion | None) -> Iterator[None]:
    """For this thread or task, and the tasks that it starts."""
    before = _diversion.get()
    _diversion.set(diversion)
    try:
        yield
    finally:
        _diversion.set(before)


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    import asyncio  # A synchronous agent need not pay for this import.

    return await asyncio.to_thread(function, *args, **kwargs)


def current_session() -> Session | None:
    sessions = _open.get()
    return sessions[-1] if sessions else None


def any_session_open() -> bool:
    return bool(_entered)


class Session:
    """Use with `with` or `async with`. An exception that leaves the block is logged as an error step.

    Leaving the block does not end the session; `end` does.
    """

    def __init__(self, log_step: Callable[..., Receipt], session_id: str, agent_id: str, **defaults: Any) -> None:
        self.session_id = session_id
        self.agent_id = agent_id
        self._log_step = log_step
        self._defaults = {"session_id": session_id, "agent_id": agent_id, **defaults}
        # A session made in a re-run stays in it, even in a thread that the block does not reach.
        self._diversion = current_diversion()

    def log_step(self, step_type: StepType | str, content: Any, **fields: Any) -> Receipt:
        receipt = self._write(step_type, content, **fields)
        kind, name, call_id = jsonable(step_type).lower(), fields.get("name"), fields.get("tool_call_id")
        if kind == "tool_call" and name:
            self._requests.add(self.session_id, Request(name, call_id, jsonable(fields.get("input"))))
        elif kind == "tool_result":
            self._requests.take(
                self.session_id, lambda each: each.tool_call_id == call_id if call_id else name in (None, each.name)
            )
        elif kind == "session_end":
            self._requests.forget(self.session_id)
        return receipt

    def carry(self, function: Callable[P, T]) -> Callable[P, T]:
        """`function`, made to run inside this block, and any re-run around it, in whichever thread calls it."""
        context = copy_context()
        context.run(_open.set, (*_open.get(), self))

        @functools.wraps(function)
        def carried(*args: P.args, **kwargs: P.kwargs) -> T:
            return context.copy().run(function, *args, **kwargs)

        return carried

    async def alog_step(self, step_type: StepType | str, content: Any, **fields: Any) -> Receipt:
        return await in_thread(self.log_step, step_type, content, **fields)

    def end(self, outcome: Any, **fields: Any) -> Receipt:
        return self.log_step(StepType.SESSION_END, outcome, **fields)

    async def aend(self, outcome: Any, **fields: Any) -> Receipt:
        return await in_thread(self.end, outcome, **fields)

    def __enter__(self) -> Self:
        _open.set((*_open.get(), self))
        _entered.append(None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave()
        self._log_failure(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave()
        if error:
            await in_thread(self._log_failure, error)

    def _leave(self) -> None:
        _open.set(_open.get()[:-1])
        _entered.pop()

    def _write(self, step_type: StepType | str, content: Any, **fields: Any) -> Receipt:
        if self._diversion is None or current_diversion() is not None:
            return self._log_step(step_type=step_type, content=content, **self._defaults | fields)
        with diverted(self._diversion):
            return self._write(step_type, content, **fields)

    @property
    def _requests(self) -> Requested:
        """Shared by every block of one session, since an agent may open one for each turn."""
        ledger = getattr(self._log_step, "__self__", self)
        owner = current_diversion() or self._diversion or ledger
        return _requested.get(owner) or _requested.setdefault(owner, Requested())

    def _log_failure(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            try:
                self.log_step(StepType.ERROR, error, error=type(error).__name__)
            except Exception as failure:  # The agent's own exception matters more.
                error.add_note(f"stepseal could not record this error: {failure}")
