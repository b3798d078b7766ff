"""Putting a backup into an empty entries topic."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from confluent_kafka.admin import OffsetSpec

from stepseal.core.errors import ConfigurationError
from stepseal.retries import poll
from stepseal.stream.backup import checked
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.transport import KafkaTransport
from stepseal.stream.log import MAX_BATCH_BYTES, MAX_BATCH_STEPS, Run


def restore(log: KafkaLog, path: Path, replicas: int | None, progress: Callable[[int], None]) -> int:
    with checked(path) as backup:
        topics.create(log, backup.genesis.partitions, replicas, backup.genesis.max_step_bytes)
        topic, partitions = log.cluster.entries_topic, range(backup.genesis.partitions)
        if any(log.offsets(topic, partitions, OffsetSpec.latest(), committed=False)):
            raise ConfigurationError(f"{topic} is not empty: restore under another name, or delete it first")
        for partition, runs in backup.partitions:
            _write(log, partition, runs, progress)
    ends = partial(log.offsets, topic, partitions, OffsetSpec.latest())
    if not poll(lambda: ends() == ends(committed=False), log.cluster.timeout_s, 0.02):  # The markers come later.
        raise log.cluster.unavailable("the entries were written, but are not readable yet")
    return backup.entries


def _write(log: KafkaLog, partition: int, runs: Iterable[Run], progress: Callable[[int], None]) -> None:
    with closing(KafkaTransport(log, partition)) as transport:
        transport.fence()
        held: list[Run] = []
        records = size_bytes = 0
        for run in runs:
            if records >= MAX_BATCH_STEPS or size_bytes >= MAX_BATCH_BYTES:
                transport.commit(held, held[-1].next_offset)
                held, records, size_bytes = [], 0, 0
            held.append(run)
            records += len(run.entries) + 1
            size_bytes += sum(len(entry.body) for entry in run.entries)
            progress(len(run.entries))
        transport.commit(held, held[-1].next_offset)
