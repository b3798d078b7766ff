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

    def check(self, size_bytes: int, surely: bool = False) -> None:
        """While the limit can't be learnt, this goes by the memo, or raises LogUnavailable if asked to be sure."""
        if size_bytes <= MIN_LIMIT_BYTES:
            return
        if self._bytes is None and (surely or time.monotonic() >= self._ask_at):
            try:
                self._learn()
            except StepsealError:
                self._ask_at = time.monotonic() + _ASK_AGAIN_S
                if surely:
                    raise
        if size_bytes > (limit := self._bytes or self._remembered()):
            raise InvalidInput(f"the step is {size_bytes:,} bytes; the limit of {self._cluster} is {limit:,}")

    def _learn(self) -> None:
        with closing(KafkaLog(self._cluster)) as log:
            self._bytes = _ask(log)
        if self._memo:
            with suppress(OSError):
                self._memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._memo.write_text(f"{self._bytes}\n", "ascii")

    def _remembered(self) -> int:
        if self._memo:
            with suppress(OSError, ValueError):
                return int(self._memo.read_text("ascii"))
        return MAX_STEP_BYTES


def _ask(log: KafkaLog) -> int:
    with suppress(ConfigurationError):
        return log.keyring().max_step_bytes
    with suppress(ConfigurationError, KeyError):  # An agent is often not allowed to read the ledger.
        return min(limit_within(int(log.topic_settings(log.cluster.steps_topic)["max.message.bytes"])), MAX_STEP_BYTES)
    return MAX_STEP_BYTES
