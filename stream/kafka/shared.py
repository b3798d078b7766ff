"""What the partitions of one worker share."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka.admin import OffsetSpec

from stepseal.core.errors import StepsealError
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.slots import Slots

_LARGE_BATCHES = 2
_FIRST_RECOVERIES = 6
_LOOK_INTERVAL_S, _FRESH_S = 1.0, 3.0


class Ends(NamedTuple):
    topic_id: str
    offsets: list[int]


class Shared:
    def __init__(self, log: KafkaLog) -> None:
        # Hashing a long step gives up the GIL. Passing it between partitions that often costs a tenth of the CPU.
        self.computing = threading.Lock()
        self.large_batches = Slots(_LARGE_BATCHES)
        self.first_recoveries = Slots(_FIRST_RECOVERIES)  # Each may read its whole partition.
        self.writers = Slots(log.keyring().partitions)
        self.crowded = False  # Whether idle partitions should give up their writers.
        self._log = log
        self._looking = threading.Lock()
        self._looked_at = 0.0
        self._seen: tuple[float, Ends] | None = None

    def input_ends(self) -> Ends | None:
        """The steps topic a moment ago, asked once for all partitions. None if that is not known."""
        if time.monotonic() - self._looked_at >= _LOOK_INTERVAL_S and self._looking.acquire(blocking=False):
            try:
                self._looked_at, topic = time.monotonic(), self._log.cluster.steps_topic
                with suppress(StepsealError):  # Each partition then asks for itself.
                    offsets = self._log.offsets(topic, range(self._log.keyring().partitions), OffsetSpec.latest())
                    self._seen = self._looked_at, Ends(str(self._log.describe(topic).topic_id), offsets)
            finally:
                self._looking.release()
        seen = self._seen
        return seen[1] if seen and time.monotonic() - seen[0] < _FRESH_S else None
