"""A ledger's step limit, as a client that publishes learns it."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from stepseal.core.errors import ConfigurationError, InvalidInput, StepsealError
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.stream.kafka.cluster import MIN_LIMIT_BYTES, Cluster, limit_within
from stepseal.stream.kafka.log import KafkaLog

_PATIENCE_S = 5  # An agent goes on through an outage, so it must not wait long or often.
_ASK_AGAIN_S = 30


class StepLimit:
    """Asks only once a step is large enough for it to matter. `memo` is a file that keeps the answer for an outage."""

    def __init__(self, cluster: Cluster, memo: Path | None = None) -> None:
        self._memo = memo
        self._cluster = replace(cluster, timeout_s=min(cluster.timeout_s, _PATIENCE_S))
        self._bytes: int | None = None
        self._ask_at = 0.0

    def check(self, size_bytes: int) -> None:
        if size_bytes > MIN_LIMIT_BYTES and size_bytes > (limit := self.learn() or self.remembered() or MAX_STEP_BYTES):
            raise InvalidInput(f"the step is {size_bytes:,} bytes; the limit of {self._cluster} is {limit:,}")

    def learn(self, again: bool = False) -> int | None:
        """None if Kafka can't be reached, or lately could not be and `again` is false."""
        if self._bytes is None and (again or time.monotonic() >= self._ask_at):
            with suppress(StepsealError), closing(KafkaLog(self._cluster)) as log:
                self._bytes = _ask(log)
            self._ask_at = time.monotonic() + _ASK_AGAIN_S
            if self._memo and self._bytes:
                with suppress(OSError):
                    self._memo.write_text(f"{self._bytes}\n", "ascii")
        return self._bytes

    def remembered(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(self._memo.read_text("ascii")) if self._memo else None
        return None


def _ask(log: KafkaLog) -> int:
    with suppress(ConfigurationError):
        return log.keyring().max_step_bytes
    with suppress(ConfigurationError, KeyError):  # An agent is often not allowed to read the ledger.
        return min(limit_within(int(log.topic_settings(log.cluster.steps_topic)["max.message.bytes"])), MAX_STEP_BYTES)
    return MAX_STEP_BYTES
