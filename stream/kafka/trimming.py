"""Deleting from both topics what the archive holds, and getting the broker to delete its files."""

import logging
import time
from contextlib import suppress

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from stepseal.core.entry import parse_header
from stepseal.core.errors import ConfigurationError, IntegrityError
from stepseal.stream.archive.layout import Headers, Segment
from stepseal.stream.archive.log import Archive
from stepseal.stream.follower import Follower
from stepseal.stream.kafka.log import KafkaLog, Trimmed
from stepseal.stream.kafka.records import runs, signpost_of

logger = logging.getLogger(__name__)

ROLL_MS = 3_600_000
_ROLL = "segment.ms"


def trim(log: KafkaLog, archive: Archive) -> int:
    """Returns how many entries left the topic. Its last archived checkpoint stays, and says where the rest is."""
    count = 0
    for partition, part in enumerate(archive.index().partitions):
        low = log.start(partition)
        if segments := [each for each in part.segments if each.position > low]:
            with suppress(Trimmed):  # Another archiver got further.
                count += _trim(log, archive, partition, segments)
    return count


def _trim(log: KafkaLog, archive: Archive, partition: int, segments: list[Segment]) -> int:
    follower = Follower(archive.load(segments[0].headers, Headers).tip_before(partition, segments[0].start))
    for segment in segments:
        for run in archive.runs(partition, segment):
            follower.take(run)
    if not follower.is_whole:  # An erasure may have come since these segments were listed.
        if archive.index().partitions[partition].size > follower.tip.size:
            return 0
        follower.require_whole()
    tip, cluster = follower.tip, log.cluster
    first = list(log.messages(partition, run.position, run.position + 1))
    if tip.keyring.ledger != log.keyring().ledger or [each.note for each in runs(first)] != [run.note]:
        raise IntegrityError(f"partition {partition} of the archive in {archive.location} is not what the topic holds")
    if (signpost := signpost_of(first[0])) is None or signpost.archive != archive.location:
        return 0  # Readers could not find the archive from here.
    ends = {cluster.entries_topic: run.position}
    if tip.keyring.steps_topic_id == str(log.describe(cluster.steps_topic).topic_id):
        ends = {cluster.steps_topic: tip.next_offset} | ends  # First, so that a kill in between leaves work to see.
    for topic, offset in ends.items():
        _delete_before(log, TopicPartition(topic, partition, offset))
    return tip.size - segments[0].start


def _delete_before(log: KafkaLog, end: TopicPartition) -> None:
    log.ask(lambda admin, wait_s: admin.delete_records([end], request_timeout=wait_s, operation_timeout=wait_s))


def unrolled(log: KafkaLog, archive: Archive) -> list[int]:
    """The partitions that need one more record before the broker can delete the files that held erased content.

    A broker deletes only whole files, never the one that it is writing, and begins another only when a record comes.
    """
    cluster, due = log.cluster, []
    roll_ms = max(_limit_roll(log, topic) for topic in (cluster.steps_topic, cluster.entries_topic))
    for partition, part in enumerate(archive.index().partitions):
        since_ms = part.erased_ms + roll_ms + roll_ms // 20  # Clocks differ a little.
        if part.erased_ms and since_ms < time.time() * 1000:
            last = [raw for run in archive.load(part.segments[-1].headers, Headers).runs for raw in run.headers][-1]
            if parse_header(last).received_ms < since_ms:
                due.append(partition)
    return due


def _limit_roll(log: KafkaLog, topic: str) -> int:
    """How long the broker writes to one file, after asking for no more than an hour."""
    if (roll_ms := int(log.topic_settings(topic).get(_ROLL, ROLL_MS))) <= ROLL_MS:
        return roll_ms
    entry = ConfigEntry(_ROLL, str(ROLL_MS), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
    try:
        log.ask(lambda admin, wait_s: admin.incremental_alter_configs([resource], request_timeout=wait_s))
    except ConfigurationError:
        logger.warning(
            "trimmed records can stay on the brokers' disks for %.0f hours: run `kafka-configs.sh --bootstrap-server "
            "%s --alter --topic %s --add-config %s=%d`",
            *(roll_ms / 3_600_000, log.cluster.servers, topic, _ROLL, ROLL_MS),
        )
        return roll_ms
    return ROLL_MS
