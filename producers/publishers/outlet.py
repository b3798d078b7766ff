"""The last stop of every step before a publisher, where a re-run, a fork or a branch can take it instead."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from stepseal.core.step import parse_object
from stepseal.core.text import step_line
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.producers.publishers.receipt import Publisher, Receipt


class Diversion(Protocol):
    """Takes the steps that would have gone to the ledger."""

    def divert(self, steps: Sequence[Outgoing]) -> list[Receipt]: ...


_diversion: ContextVar[Diversion | None] = ContextVar("stepseal_diversion", default=None)
current_diversion = _diversion.get


@contextmanager
def diverted(diversion: Diversion | None) -> Iterator[None]:
    """For this thread or task, and the tasks that it starts."""
    before = _diversion.get()
    _diversion.set(diversion)
    try:
        yield
    finally:
        _diversion.set(before)


def send(publisher: Publisher, steps: Sequence[Outgoing], echo: bool) -> list[Receipt]:
    if (diversion := current_diversion()) is not None:
        return diversion.divert(steps)
    receipts = publisher.publish(steps)
    if echo:
        sys.stderr.write("".join(f"{step_line(parse_object(step.body))}\n" for step in steps))
    return receipts
