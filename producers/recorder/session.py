"""A session block, which saves repeating the ids."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, Unpack
from weakref import WeakKeyDictionary

from stepseal.core.arguments import StepDetails
from stepseal.core.signatures import documented
from stepseal.core.step import StepType
from stepseal.core.values import jsonable
from stepseal.producers.publishers.outlet import current_diversion, diverted
from stepseal.producers.publishers.receipt import Receipt
from stepseal.producers.recorder import blocks, frameworks
from stepseal.producers.recorder.recorder import Recorder, RerunPeriod
from stepseal.producers.recorder.requested import Request, Requested

P = ParamSpec("P")
T = TypeVar("T")

_requested: WeakKeyDictionary[object, Requested] = WeakKeyDictionary()  # By where the steps go.


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    import asyncio  # A synchronous agent need not pay for this import.

    return await asyncio.to_thread(function, *args, **kwargs)


def current_writer() -> "Writer | None":
    block = blocks.innermost()
    return block.writer if block else None


class Writer:
    """A session as the recorder holds it. One made in a re-run stays in it, even where the block does not reach."""

    def __init__(self, log_step: Callable[..., Receipt], recorder: Recorder, defaults: dict[str, Any]) -> None:
        self._log_step, self.defaults, self.diversion = log_step, defaults, current_diversion()
        self.session_id: str = defaults["session_id"]
        self.recorder, self.redact = recorder, recorder.redact

    def write(self, step_type: StepType | str, content: Any, **fields: Any) -> Receipt:
        step = {"step_type": step_type, "content": content, **self.defaults, **fields}
        with diverted(diversion := current_diversion() or self.diversion):
            receipt = self._log_step(**step)
        for watch in () if diversion else self.recorder.watchers:
            watch(step, receipt.step_id)
        return receipt

    async def in_order(
        self, work: Callable[..., T], *args: Any, if_cancelled: Callable[[T, BaseException], object] | None = None
    ) -> T:
        """Do work that logs on the recorder's thread, in the order asked, so that the event loop can go on.

        It is done even if the task is cancelled. `if_cancelled` then follows, with its result and the cancellation.
        """
        context, lane = copy_context(), blocks.current_lane()
        context.run(blocks.borrowed_lane.set, lane)
        future = None
        if lane[1] and not getattr(current_diversion() or self.diversion, "writes_nothing", False):
            with suppress(RuntimeError):  # The interpreter is exiting.
                future = self.recorder.submit(lambda: context.run(work, *args))
        if future is None:
            return work(*args)
        asyncio = sys.modules["asyncio"]
        try:
            result: T = await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError as error:
            if if_cancelled:
                cancelled = error
                self.recorder.submit(lambda: context.run(if_cancelled, future.result(), cancelled))
            raise
        return result

    @property
    def requests(self) -> Requested:
        """Shared by every block of one session, since an agent may open one for each turn."""
        owner: object = current_diversion() or self.diversion or self.recorder
        return _requested.get(owner) or _requested.setdefault(owner, Requested())


@documented
class Session:
    """Use with `with` or `async with`. An exception that leaves the block is logged as an error step.

    Leaving the block does not end the session; `end` does. Every step gets `session_id` and `agent_id`.
    """

    def __init__(
        self, log_step: Callable[..., Receipt], recorder: Recorder, session_id: str, agent_id: str, **defaults: Any
    ) -> None:
        self.session_id, self.agent_id = session_id, agent_id
        self._writer = Writer(log_step, recorder, {"session_id": session_id, "agent_id": agent_id, **defaults})
        self._reruns: list[RerunPeriod] = []

    def log_step(self, step_type: StepType | str, content: Any, **fields: Unpack[StepDetails]) -> Receipt:
        """Publish a step of this session."""
        receipt = self._writer.write(step_type, content, **fields)
        kind, name, call_id = jsonable(step_type).lower(), fields.get("name"), fields.get("tool_call_id")
        if kind == "tool_call" and name:
            self._writer.requests.add(self.session_id, Request(name, call_id, jsonable(fields.get("input"))))
        elif kind == "tool_result":
            self._writer.requests.take(
                self.session_id, lambda each: each.tool_call_id == call_id if call_id else name in (None, each.name)
            )
        elif kind == "session_end":
            self._writer.requests.forget(self.session_id)
        return receipt

    def carry(self, function: Callable[P, T]) -> Callable[P, T]:
        """`function`, made to run inside this block, and any re-run around it, in whichever thread calls it."""
        context = copy_context()

        def inside(*args: P.args, **kwargs: P.kwargs) -> T:
            with blocks.pinned(self._writer):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def carried(*args: P.args, **kwargs: P.kwargs) -> T:
            return context.copy().run(inside, *args, **kwargs)

        return carried

    async def alog_step(self, step_type: StepType | str, content: Any, **fields: Unpack[StepDetails]) -> Receipt:
        """`log_step`, without blocking the event loop."""
        return await in_thread(self.log_step, step_type, content, **fields)

    def end(self, outcome: Any, **fields: Unpack[StepDetails]) -> Receipt:
        """Log the `session_end` step, which gives the session its outcome."""
        return self.log_step(StepType.SESSION_END, outcome, **fields)

    async def aend(self, outcome: Any, **fields: Unpack[StepDetails]) -> Receipt:
        """`end`, without blocking the event loop."""
        return await in_thread(self.end, outcome, **fields)

    def __enter__(self) -> Self:
        blocks.enter(self._writer)
        if hasattr(current_diversion(), "writes_nothing"):  # A re-run or a fork, and not a branch.
            self._reruns.append(period := RerunPeriod(self.session_id))
            self._writer.recorder.reruns.append(period)
        return self

    def _leave(self) -> None:
        blocks.leave(self._writer)
        if self._reruns:
            self._reruns.pop().end()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave()
        self._log_failure(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave()
        if isinstance(error, Exception):
            await in_thread(self._log_failure, error)

    def _log_failure(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not frameworks.is_pause(error):
            try:
                self.log_step(StepType.ERROR, error, error=type(error).__name__)
            except Exception as failure:  # The agent's own exception matters more.
                error.add_note(f"stepseal could not record this error: {failure}")
