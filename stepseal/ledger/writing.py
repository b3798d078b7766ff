"""The part of `Ledger` that publishes steps."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stepseal.core.errors import InvalidInput
from stepseal.core.step import Step, parse_object
from stepseal.core.text import step_line
from stepseal.ledger.base import Base
from stepseal.producers.publishers.outgoing import Outgoing, prepare
from stepseal.producers.recorder.session import Session, in_thread

if TYPE_CHECKING:
    from stepseal.core.entry import Outcome
    from stepseal.producers.publishers.receipt import Receipt


class Writing(Base):
    def log_step(self, **fields: Any) -> Receipt:
        """Publish one step, given the fields of `Step`. Embedded, it is durable on return; on Kafka, queued."""
        return self._publish([prepare(fields)])[0]

    def log_steps(self, steps: Iterable[Step | Mapping[str, Any]]) -> list[Receipt]:
        """Publish steps in order. If any is invalid, none is published."""
        if isinstance(steps, Step | Mapping | str | bytes):
            raise InvalidInput("log_steps takes a list of steps; log_step takes one")
        outgoing: list[Outgoing] = []
        for step in steps:
            try:
                outgoing.append(prepare(step))
            except InvalidInput as error:
                raise InvalidInput(f"step {len(outgoing) + 1}: {error}") from None
        return self._publish(outgoing)

    def flush(self, timeout: float | None = None) -> None:
        """Return once the log holds every step published so far, durably. Raises otherwise."""
        self._backend.publisher.flush(timeout)

    def wait(self, receipts: Sequence[Receipt], timeout: float | None = None) -> list[Outcome]:
        """What `Receipt.wait` gives, for many receipts at about the cost of one."""
        self._backend.publisher.settle(receipts, timeout)
        return [receipt.wait(timeout) for receipt in receipts]

    def session(self, session_id: str, agent_id: str, **defaults: Any) -> Session:
        """A block whose steps all get these ids, and any other fields given here."""
        prepare({"session_id": session_id, "agent_id": agent_id, "step_type": "-", "content": None, **defaults})
        return Session(self.log_step, session_id, agent_id, **defaults)

    async def alog_step(self, **fields: Any) -> Receipt:
        return await in_thread(self.log_step, **fields)

    async def alog_steps(self, steps: Iterable[Step | Mapping[str, Any]]) -> list[Receipt]:
        return await in_thread(self.log_steps, steps)

    async def aflush(self, timeout: float | None = None) -> None:
        await in_thread(self.flush, timeout)

    def _publish(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        """Every step that this ledger writes passes through here."""
        receipts = self._backend.publisher.publish(steps)
        if self._echo:
            sys.stderr.write("".join(f"{step_line(parse_object(step.body))}\n" for step in steps))
        return receipts
