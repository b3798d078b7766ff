"""Kafka can't remove one record, so an erased body goes when both topics are trimmed past its erasure."""

from collections.abc import Sequence

from confluent_kafka.admin import OffsetSpec

from stepseal.core.entry import Header, parse_header
from stepseal.core.erasure import Erasures
from stepseal.core.errors import ConfigurationError
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.removal import Pending

_UNTRIMMED = "the topics still hold it: run `stepseal archive --trim`"


class KafkaRemoval:
    def __init__(self, log: KafkaLog) -> None:
        self._log = log

    def prepare(self) -> None:
        from stepseal.stream.kafka.members import old_workers  # A client that only publishes has no aiokafka.

        if hosts := old_workers(self._log.cluster):
            where = ", ".join(sorted(set(hosts)))
            raise ConfigurationError(f"a worker of version 0.1 is running, on {where}: replace it, and upgrade again")

    def remove(self, erasures: Sequence[Erasures]) -> Pending:
        log, pending = self._log, Pending()
        for partition, own in enumerate(erasures):
            if records := [each for each in own.records if each.ranges]:
                (low,) = log.offsets(log.cluster.steps_topic, [partition], OffsetSpec.earliest())
                held = (parse_header(run.entries[0].header).index for run in log.held(partition) if run.entries)
                first_index = next(held, float("inf"))
                for each in records:
                    if first_index <= each.header.index or self._has_input_up_to(each.header, low):
                        pending[each.number] = _UNTRIMMED
        return pending

    def _has_input_up_to(self, header: Header, low: int) -> bool:
        if low > header.offset:
            return False
        # A topic that was re-created has low offsets again, but no record as old.
        log, topic, partitions = self._log, self._log.cluster.steps_topic, [header.partition]
        (later,) = log.offsets(topic, partitions, OffsetSpec.for_timestamp(header.received_ms + 1))
        return low < (later if later >= 0 else log.offsets(topic, partitions, OffsetSpec.latest())[0])
