"""A session block, which saves repeating the ids."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from stepseal.core.step import StepType

if TYPE_CHECKING:
    from stepseal.producers.receipt import Receipt

P = ParamSpec("P")
T = TypeVar("T")

# A stack, innermost last. Each thread and task has its own, even when they share one Session.
_open: ContextVar[tuple[Session, ...]] = ContextVar("stepseal_sessions", default=())


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    import asyncio  # A synchronous agent need not pay for this import.

    return await asyncio.to_thread(function, *args, **kwargs)


def current_session() -> Session | None:
    sessions = _open.get()
    return sessions[-1] if sessions else None


class Session:
    """Use with `with` or `async with`. An exception that leaves the block is logged as an error step.

    Leaving the block does not end the session; `end` does.
    """

    def __init__(self, log_step: Callable[..., Receipt], session_id: str, agent_id: str, **defaults: Any) -> None:
        self.session_id = session_id
        self.agent_id = agent_id
        self._log_step = log_step
        self._defaults = {"session_id": session_id, "agent_id": agent_id, **defaults}

    def log_step(self, step_type: StepType | str, content: Any, **fields: Any) -> Receipt:
        return self._log_step(step_type=step_type, content=content, **self._defaults | fields)

    async def alog_step(self, step_type: StepType | str, content: Any, **fields: Any) -> Receipt:
        return await in_thread(self.log_step, step_type, content, **fields)

    def end(self, outcome: Any, **fields: Any) -> Receipt:
        return self.log_step(StepType.SESSION_END, outcome, **fields)

    async def aend(self, outcome: Any, **fields: Any) -> Receipt:
        return await in_thread(self.end, outcome, **fields)

    def __enter__(self) -> Self:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _open.set(_open.get()[:-1])
        self._log_failure(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _open.set(_open.get()[:-1])
        if error:
            await in_thread(self._log_failure, error)

    def _log_failure(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            try:
                self.log_step(StepType.ERROR, error, error=type(error).__name__)
            except Exception as failure:  # The agent's own exception matters more.
                error.add_note(f"stepseal could not record this error: {failure}")
