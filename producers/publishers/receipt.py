"""A receipt: the caller's handle on a step that was handed to the log."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepseal.core.entry import Outcome
from stepseal.core.ids import audit_id
from stepseal.producers.publishers.outgoing import Outgoing


class Receipt:
    """A step that was handed to the log. `audit_id` is known at once, and `wait` says what became of the step.

    `session_id` and `step_id` name the step. `outcome` is what `wait` returns, or None while that is not known.
    `reason` says why a step is a conflict or was rejected.
    """

    __slots__ = ("__weakref__", "_settle", "delivery", "outcome", "reason", "session_id", "step_id")

    def __init__(self, step: Outgoing, settle: "Callable[[Sequence[Receipt], float | None], None]") -> None:
        self.session_id, self.step_id, _ = step
        self.reason: str | None = None
        self.outcome: Outcome | None = None
        self.delivery: Any = None  # The publisher's own note of where the step went.
        self._settle = settle

    @property
    def audit_id(self) -> str:
        """The id by which `Ledger.replay` finds the step."""
        return audit_id(self.session_id, self.step_id)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Block until the step is "sealed", a "duplicate", a "conflict" or "rejected" (see `reason`)."""
        if self.outcome is None:
            self._settle([self], timeout)
        assert self.outcome is not None
        return self.outcome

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
