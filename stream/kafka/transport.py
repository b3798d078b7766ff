"""One partition's transactional writer on Kafka."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from confluent_kafka import Message, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from stepseal.core.control import Keyring
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.stream.kafka.cluster import Cluster, entries_message_bytes
from stepseal.stream.kafka.deadlines import discard, within
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.records import checkpoint_value, entry_value, signpost_headers
from stepseal.stream.log import Run
from stepseal.stream.sequencer import Input

_SLOWEST_BYTES_PER_S = 2**20  # A large commit is given longer, or a slow link would never carry it.


def transactional_producer(cluster: Cluster, transactional_id: str) -> Producer:
    """Returns once every earlier producer with this id is fenced and its transaction settled."""
    tuning = {"compression.type": "lz4", "linger.ms": 20, "retry.backoff.ms": 10}
    required = {
        "transactional.id": transactional_id,
        "enable.idempotence": True,
        "acks": "all",
        "message.max.bytes": entries_message_bytes(MAX_STEP_BYTES),
        "batch.size": 1_000_000,
        "queue.buffering.max.messages": 100_000,
        "queue.buffering.max.kbytes": 2**18,
    }
    producer = Producer(cluster.config(tuning, required))
    try:
        # Otherwise the first record waits for librdkafka's once-a-second scan for unknown topics.
        within(cluster.timeout_s, producer.list_topics, cluster.entries_topic, cluster.timeout_s)
        within(cluster.timeout_s, producer.init_transactions, cluster.timeout_s)
    except BaseException:
        discard([producer])
        raise
    return producer


class KafkaTransport:
    def __init__(self, log: KafkaLog, partition: int, reserve: Callable[[int], None] = lambda _: None) -> None:
        self._reserve = reserve
        self._log = log
        self._cluster = log.cluster
        self._partition = partition
        self._producer: Producer | None = None
        self._end = 0

    def fence(self) -> None:
        self.close()
        with self._cluster.errors():
            self._producer = transactional_producer(self._cluster, f"{self._cluster.group}.{self._partition}")
            self._end = within(self._cluster.timeout_s, self._find_end, self._producer)

    def _find_end(self, producer: Producer) -> int:
        """By writing a record and aborting it. Asking may get a stale leader's answer, and that would fork."""
        cluster, report = self._cluster, dict[Any, Message]()
        producer.begin_transaction()
        producer.produce(cluster.entries_topic, b"", None, self._partition, report.__setitem__)
        producer.flush(cluster.timeout_s)
        offset = report[None].offset() if None in report else None
        if offset is None or offset < 0:
            raise (
                cluster.explain(next(iter(report)))
                if report and None not in report
                else cluster.unavailable("can't write the ledger")
            )
        producer.abort_transaction(cluster.timeout_s)
        return offset

    def read_ledger(self, position: int) -> Iterator[Run]:
        return self._log.read_until(self._partition, position, self._end)

    def sealed_offset(self) -> int:
        return self._log.sealed_offset(self._partition)

    def input_topic_id(self) -> str:
        return str(self._log.describe(self._cluster.steps_topic).topic_id)

    def input_range(self) -> tuple[int, int]:
        (low,) = self._log.offsets(self._cluster.steps_topic, [self._partition], OffsetSpec.earliest())
        (high,) = self._log.offsets(self._cluster.steps_topic, [self._partition], OffsetSpec.latest())
        return low, high

    def read_input(self, start: int, end: int) -> Iterator[Input]:
        for batch in self._log.input.batches(self._partition, start, end):
            yield from (record for record in batch.records(self._reserve) if start <= record.offset < end)

    def commit(self, runs: Sequence[Run], next_offset: int, keyring: Keyring | None = None) -> int:
        producer, cluster, partition = self._producer, self._cluster, self._partition
        assert producer is not None
        group, checkpoints = self._log.group_metadata(), list[Message]()
        size_bytes = sum([len(entry.body) for run in runs for entry in run.entries])
        wait_s = cluster.timeout_s + size_bytes / _SLOWEST_BYTES_PER_S

        def delivered(_error: Any, message: Message) -> None:  # A failed delivery fails the commit.
            checkpoints.append(message)

        def transact() -> None:
            producer.begin_transaction()
            produce, topic = producer.produce, cluster.entries_topic
            for run in runs:
                for entry in run.entries:
                    produce(topic, entry_value(entry), None, partition)
                if run.note:
                    value = checkpoint_value(run.note, run.next_offset)
                    produce(topic, value, None, partition, delivered, headers=signpost_headers(keyring))
            offsets = [TopicPartition(cluster.steps_topic, partition, next_offset)]
            producer.send_offsets_to_transaction(offsets, group, wait_s)
            producer.commit_transaction(wait_s)

        with cluster.errors():
            within(wait_s, transact)  # If this is left behind, the next `fence` settles it.
        return (checkpoints[-1].offset() or 0) if checkpoints else 0

    def close(self) -> None:
        producers, self._producer = [self._producer], None
        if producers[0] is not None:
            discard(producers)


def now_ms() -> int:
    return time.time_ns() // 1_000_000
