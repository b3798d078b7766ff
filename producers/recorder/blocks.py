"""Which session block a call is made in.

A context variable says so, except around generators. A block that a generator holds open stays in its consumer's
context while the generator is paused, and is missing from the context if each item is fetched in a fresh one, as
Starlette does. So such a block is found by the generator's frame.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from opcode import opmap
from types import FrameType
from typing import Any

Lane = tuple[int, object]  # A thread, and the task that it is running.

_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")
_AFTER_AWAIT = 3  # What RESUME's argument says of the pause before it.


@dataclass(eq=False)
class Block:
    writer: Any
    lane: Lane | None
    outer: "Block | None"
    generator: FrameType | None = None

    def is_inside(self, other: "Block") -> bool:
        block: Block | None = self
        while block and block is not other:
            block = block.outer
        return block is other


_entered: ContextVar[tuple[Block, ...]] = ContextVar("stepseal_blocks", default=())  # Innermost last.
_open: dict[Block, None] = {}  # In any thread.
_held: dict[FrameType, tuple[Block, ...]] = {}  # By the generator that holds them open.
borrowed_lane: ContextVar[Lane | None] = ContextVar("stepseal_lane", default=None)


def current_lane() -> Lane:
    """Calls from several lanes have no fixed order."""
    task = None
    with suppress(KeyError, RuntimeError, AttributeError):
        task = sys.modules["asyncio"].current_task()
    return borrowed_lane.get() or (threading.get_ident(), task)


def enter(writer: Any) -> None:
    block = Block(writer, current_lane(), innermost(), _holder())
    _open[block] = None
    if block.generator:
        _held[block.generator] = (*_held.get(block.generator, ()), block)
    _entered.set((*_inherited(), block))


def leave(writer: Any) -> None:
    """Blocks need not end in the order, or in the context, in which they began."""
    nearby = [innermost(), *reversed(_entered.get())]
    block = next((each for each in nearby if each in _open and each and each.writer is writer), None)
    if not (block := block or next((each for each in list(_open) if each.writer is writer), None)):
        return
    _open.pop(block, None)
    if block.generator and (others := tuple(each for each in _held.pop(block.generator) if each is not block)):
        _held[block.generator] = others
    _entered.set(tuple(each for each in _inherited() if each is not block))


@contextmanager
def pinned(writer: Any) -> Iterator[None]:
    """Calls go to `writer`, whatever blocks are open around this one."""
    block = Block(writer, current_lane(), innermost())
    _entered.set((*_entered.get(), block))
    try:
        yield
    finally:
        _entered.set(tuple(each for each in _entered.get() if each is not block))


def innermost() -> Block | None:
    """None outside any block, and where it could be either of two sessions."""
    blocks = _inherited()
    plain = next((block for block in reversed(blocks) if not block.generator), None)
    if not _held:
        return plain
    for frame in _frames():
        if held := _held.get(frame):
            return plain if plain and plain.is_inside(held[-1]) else held[-1]
    lane = current_lane()
    if plain and plain.lane == lane:
        return plain
    # A task or thread got a copy of the context, from a generator or from its consumer.
    possible = [block for block in blocks if block is plain or (block.generator and block.lane != lane)]
    if not possible:
        return None
    last = possible[-1]
    is_paused = last.generator is not None and _is_paused(last.generator)
    rivals = (block for block in possible if is_paused or not last.is_inside(block))
    return None if any(block.writer.session_id != last.writer.session_id for block in rivals) else last


def may_have_missed_one() -> bool:
    """Whether a call that has no block may have been meant for one."""
    return bool(_held or (_open and threading.current_thread() is not threading.main_thread()))


def _inherited() -> list[Block]:
    """A task keeps a plain block that has ended. A generator's may have ended where this context didn't see it."""
    return [block for block in _entered.get() if not block.generator or block in _open]


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def _holder() -> FrameType | None:
    """The generator whose `with` this is. One that is a context manager or a test's fixture lends its block."""
    generator = None
    for frame in _frames():
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name in _ENTERING or module.startswith(("_pytest.", "pytest_asyncio.")):
            generator = None
        elif not module.startswith("stepseal.producers.recorder."):
            if generator or not frame.f_code.co_flags & _YIELDS:
                break
            generator = frame
    return generator


def _is_paused(generator: FrameType) -> bool:
    """At a `yield`, as against running or awaiting."""
    code, at = generator.f_code.co_code, generator.f_lasti
    pauses = [code[each + 1] & 3 for each in (at, at + 2) if each < len(code) and code[each] == opmap["RESUME"]]
    return generator.f_back is None and pauses != [_AFTER_AWAIT]
