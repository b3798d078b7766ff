"""Kafka can't remove one record, so an erased body goes when both topics are trimmed past its erasure."""

from collections.abc import Sequence

from confluent_kafka.admin import OffsetSpec

from stepseal.core.entry import parse_header
from stepseal.core.erasure import Erasures
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.records import runs
from stepseal.stream.removal import Pending

_UNTRIMMED = "the topics still hold it: run `stepseal archive --trim`"


class KafkaRemoval:
    def __init__(self, log: KafkaLog) -> None:
        self._log = log

    def prepare(self) -> None:
        """A worker that knows only format 1 rejects the upgrade."""

    def remove(self, erasures: Sequence[Erasures]) -> Pending:
        pending: Pending = {}
        for partition, own in enumerate(erasures):
            if own.records:
                first_offset, first_index = self._start(partition)
                for each in own.records:
                    if each.ranges and (first_offset <= each.header.offset or first_index <= each.header.index):
                        pending[each.number] = _UNTRIMMED
        return pending

    def _start(self, partition: int) -> tuple[int, float]:
        """The first offset that the steps topic holds, and the first entry that the entries topic does."""
        log, cluster = self._log, self._log.cluster
        (offset,) = log.offsets(cluster.steps_topic, [partition], OffsetSpec.earliest())
        (low,), (high,) = (
            log.offsets(cluster.entries_topic, [partition], spec)
            for spec in (OffsetSpec.earliest(), OffsetSpec.latest())
        )
        held = (run.entries[0] for run in runs(log.messages(partition, low, high)) if run.entries)
        return offset, next((parse_header(entry.header).index for entry in held), float("inf"))
