"""Publishing to the embedded log."""

from collections.abc import Sequence

from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.producers.publishers.receipt import Receipt
from stepseal.stream.embedded.log import EmbeddedLog


class EmbeddedPublisher:
    """Steps are sealed and durable when `publish` returns, so nothing is ever left to wait for."""

    def __init__(self, log: EmbeddedLog) -> None:
        self._log = log

    def publish(self, steps: Sequence[Outgoing], partition: int | None = None) -> list[Receipt]:
        outcomes = self._log.append([(step.session_id.encode(), step.body) for step in steps])
        settle = self.settle  # One bound method for all, or each receipt would add another for the collector.
        receipts = [Receipt(step, settle) for step in steps]
        for receipt, outcome in zip(receipts, outcomes, strict=True):
            receipt.outcome, receipt.reason = outcome
        return receipts

    def flush(self, timeout: float | None = None) -> None:
        pass

    def settle(self, receipts: Sequence[Receipt], timeout: float | None = None) -> None:
        pass

    def written(self) -> dict[int, int]:
        return {}

    def close(self) -> None:
        self._log.close()
