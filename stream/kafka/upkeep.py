"""What an operator does with a log on Kafka."""

from collections.abc import Callable
from pathlib import Path

from confluent_kafka import ConsumerGroupState
from confluent_kafka.admin import OffsetSpec

from stepseal.core.checkpoint import Checkpoint
from stepseal.core.errors import ConfigurationError, NotFound
from stepseal.stream.kafka import backup, topics
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.keys import KeyFolder
from stepseal.stream.upkeep import Activity, Health


class KafkaUpkeep:
    def __init__(self, log: KafkaLog, keys: KeyFolder) -> None:
        self._log, self._keys = log, keys

    def init(self, partitions: int | None, replicas: int | None) -> bool:
        return topics.init(self._log, self._keys, partitions, replicas)

    def resume(self) -> list[str]:
        return topics.resume(self._log, self._keys)

    def back_up(self, path: Path, progress: Callable[[int], None]) -> tuple[int, list[str]]:
        return backup.back_up(self._log, path, progress)

    def restore(self, path: Path, replicas: int | None, progress: Callable[[int], None]) -> int:
        return backup.restore(self._log, path, replicas, progress)

    def health(self, since_ms: int) -> Health:
        log, count = self._log, self._log.keyring().partitions
        problems = refusals(log)
        if not (worker_running := has_workers(log)):
            problems.append("no worker is running, so nothing is being sealed: start `stepseal worker`")
        try:
            return Health([_activity(log, each, since_ms) for each in range(count)], worker_running, problems)
        except NotFound:
            if not problems:
                raise
            return Health([], worker_running, problems)  # A topic is gone, and `problems` says which.

    def mend(self) -> None:
        """Each worker checks its own state when it starts."""


def _activity(log: KafkaLog, partition: int, since_ms: int) -> Activity:
    steps, last = log.cluster.steps_topic, log.last_checkpoint(partition)
    low, recent, high = (
        log.offsets(steps, [partition], spec)[0]
        for spec in (OffsetSpec.earliest(), OffsetSpec.for_timestamp(since_ms), OffsetSpec.latest())
    )
    waiting_from = max(last.next_offset if last else 0, low)
    return Activity(
        entries=Checkpoint.parse(last.note).size if last and last.note else 0,
        signed_ms=_written_ms(log, log.cluster.entries_topic, partition, last.position) if last else None,
        recent_steps=0 if recent < 0 else high - recent,
        waiting_steps=max(high - waiting_from, 0),
        oldest_waiting_ms=_written_ms(log, steps, partition, waiting_from) if waiting_from < high else None,
    )


def has_workers(log: KafkaLog) -> bool:
    """A worker that was killed counts until its session times out."""
    # Describing the group would count them, but can abort librdkafka while its coordinator is moving.
    listed = log.ask(lambda admin, wait_s: admin.list_consumer_groups(request_timeout=wait_s))
    gone = (ConsumerGroupState.EMPTY, ConsumerGroupState.DEAD)
    return any(group.group_id == log.cluster.group and group.state not in gone for group in listed.valid)


def refusals(log: KafkaLog) -> list[str]:
    """Why a worker would not start on these topics."""
    try:
        genesis = topics.check(log)
    except ConfigurationError as error:
        return [str(error)]
    steps, problems = log.cluster.steps_topic, []
    replaced = str(log.describe(steps).topic_id) != genesis.steps_topic_id
    for partition, low in enumerate(log.offsets(steps, range(genesis.partitions), OffsetSpec.earliest())):
        if low or replaced:
            sealed = log.sealed_offset(partition)  # Before the end is asked for, because both only grow.
            (high,) = log.offsets(steps, [partition], OffsetSpec.latest())
            if not low <= sealed <= high:
                why = "steps expired before they were sealed" if low > sealed else f"{steps} was re-created"
                problems.append(f"partition {partition}: {why}; stop the workers, and run `stepseal init --resume`")
    return problems


def _written_ms(log: KafkaLog, topic: str, partition: int, offset: int) -> int | None:
    return next((message.timestamp()[1] for message in log.messages(topic, partition, offset, offset + 1)), None)
