"""A receipt: the caller's handle on a step that was handed to the log."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepseal.core.ids import audit_id
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.stream.embedded.log import EmbeddedLog
from stepseal.stream.sequencer import Outcome


class Receipt:
    """`audit_id` is known at once; `wait` says what became of the step."""

    __slots__ = ("__weakref__", "_delivery", "_outcome", "_settle", "reason", "session_id", "step_id")

    def __init__(self, step: Outgoing, settle: "Callable[[Sequence[Receipt], float | None], None]") -> None:
        self.session_id, self.step_id, _ = step
        self.reason: str | None = None
        self._outcome: Outcome | None = None
        self._delivery: Any = None  # The publisher's own note of where the step went.
        self._settle = settle

    @property
    def audit_id(self) -> str:
        return audit_id(self.session_id, self.step_id)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Block until the step is "sealed", a "duplicate", a "conflict" or "rejected" (see `reason`)."""
        if self._outcome is None:
            self._settle([self], timeout)
        assert self._outcome is not None
        return self._outcome

    def __repr__(self) -> str:
        return f"Receipt({self.audit_id!r})"


class Publisher(Protocol):
    def publish(self, steps: Sequence[Outgoing], partition: int | None = None) -> list[Receipt]:
        """Only control records name a partition."""

    def flush(self, timeout: float | None = None) -> None:
        """Return once everything published before the call is durable; raise otherwise."""

    def settle(self, receipts: Sequence[Receipt], timeout: float | None = None) -> None:
        """Give each receipt its outcome."""

    def written(self) -> dict[int, int]:
        """For each partition, the offset after this publisher's last flushed step."""

    def close(self) -> None: ...


class EmbeddedPublisher:
    """Steps are sealed and durable when `publish` returns, so nothing is ever left to wait for."""

    def __init__(self, log: EmbeddedLog) -> None:
        self._log = log

    def publish(self, steps: Sequence[Outgoing], partition: int | None = None) -> list[Receipt]:
        outcomes = self._log.append([(step.session_id.encode(), step.body) for step in steps])
        settle = self.settle  # One bound method for all, or each receipt would add another for the collector.
        receipts = [Receipt(step, settle) for step in steps]
        for receipt, outcome in zip(receipts, outcomes, strict=True):
            receipt._outcome, receipt.reason = outcome
        return receipts

    def flush(self, timeout: float | None = None) -> None:
        pass

    def settle(self, receipts: Sequence[Receipt], timeout: float | None = None) -> None:
        pass

    def written(self) -> dict[int, int]:
        return {}

    def close(self) -> None:
        self._log.close()
