"""Creating a ledger's topics, and refusing ones that would lose steps."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaError
from confluent_kafka.admin import ConfigResource, NewTopic, OffsetSpec, ResourceType

from stepseal.core.control import Control, Keyring
from stepseal.core.errors import ConfigurationError, LogUnavailable, NotFound
from stepseal.retries import poll, retry
from stepseal.stream.kafka.cluster import ENTRIES_MESSAGE_BYTES, STEPS_MESSAGE_BYTES
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.records import checkpoint_value, entry_value
from stepseal.stream.kafka.transport import KafkaTransport, now_ms, transactional_producer
from stepseal.stream.keys import KeyFolder, genesis_entry
from stepseal.stream.sealer import Sealer

DEFAULT_PARTITIONS = 4

_BOTH = {
    "cleanup.policy": "delete",
    "unclean.leader.election.enable": "false",
    "message.timestamp.type": "LogAppendTime",
}
_STEPS = _BOTH
_ENTRIES = {**_BOTH, "retention.ms": "-1", "retention.bytes": "-1"}
_STEPS_RETENTION_MS = 30 * 86_400_000


def init(log: KafkaLog, keys: KeyFolder, partitions: int | None = None, replicas: int | None = None) -> bool:
    """Create whatever is missing and check the rest. Returns whether the ledger is new."""
    cluster = log.cluster
    try:
        keyring = log.keyring()
    except NotFound:
        _refuse_lost_ledger(log)
    else:
        if partitions not in (None, keyring.partitions):
            raise ConfigurationError(f"{cluster} has {keyring.partitions} partitions, fixed when it was created")
        check(log)
        return False

    count = create(log, partitions, replicas)
    with cluster.errors():
        producer = transactional_producer(cluster, f"{cluster.group}.init")
        if any(next(log.read(partition), None) for partition in range(count)):
            return False  # Another init got there first.
        keyring = keys.create_genesis(count, str(log.describe(cluster.steps_topic).topic_id))
        producer.begin_transaction()
        for partition in range(count):
            entry, tip = genesis_entry(keyring, partition, now_ms())
            for value in (entry_value(entry), checkpoint_value(keys.sign_checkpoint(tip), 0)):
                producer.produce(cluster.entries_topic, value, partition=partition)
        producer.commit_transaction(cluster.timeout_s)
    # A commit returns before its markers are written.
    if not poll(
        lambda: all(log.offsets(cluster.entries_topic, range(count), OffsetSpec.latest())), cluster.timeout_s, 0.02
    ):
        raise cluster.unavailable("the genesis was written, but is not readable yet")
    return True


def create(log: KafkaLog, partitions: int | None, replicas: int | None) -> int:
    """Make whichever topics are missing, and check them. Returns their partition count."""
    count = _create_topics(log, partitions, replicas)
    _check_topics(log, count)
    return count


def check(log: KafkaLog) -> Keyring:
    try:
        keyring = log.keyring()
    except NotFound:
        _refuse_lost_ledger(log)
        raise
    _check_topics(log, keyring.partitions)
    return keyring


def resume(log: KafkaLog, keys: KeyFolder) -> list[str]:
    """Accept a steps topic that was re-created or has lost input, on the root key's word.

    Workers must be stopped. Returns what was recorded, a line for each partition that needed it.
    """
    genesis = log.keyring()
    root = keys.require(genesis.root)
    create(log, genesis.partitions, None)
    recorded = []
    for partition in range(genesis.partitions):
        transport = KafkaTransport(log, partition)
        with (
            tempfile.TemporaryDirectory() as scratch,
            closing(transport),
            closing(Sealer(partition, genesis, transport, keys, Path(scratch, "state.db"))) as sealer,
        ):
            try:
                sealer.recover()
                continue
            except ConfigurationError as error:
                why = str(error).partition(";")[0]
            unchecked = sealer.read_unchecked()
            low, _ = transport.input_range()
            data = {
                "steps_topic_id": transport.input_topic_id(),
                "why": why,
                "was_at_offset": sealer.tip.next_offset,
                "goes_on_at_offset": low,
                "entries_signed_unchecked": unchecked,
            }
            sequence = max(now_ms(), sealer.tip.keyring.sequence + 1)
            sealer.resume(Control("resume", sequence, data).sign(root, genesis.ledger), low, now_ms())
            recorded.append(f"partition {partition}: {why}")
    return recorded


def _refuse_lost_ledger(log: KafkaLog) -> None:
    try:
        offsets = log.group_offsets()
    except NotFound:  # Kafka deletes a topic's offsets with it.
        return
    if max(offsets) > 0:
        raise ConfigurationError(
            f"steps were sealed at {log.cluster}, but {log.cluster.entries_topic} is gone or was re-created. "
            "Run `stepseal restore`, or start a ledger under another name"
        )


def _create_topics(log: KafkaLog, partitions: int | None, replicas: int | None) -> int:
    cluster = log.cluster
    if partitions is None:
        try:
            partitions = len(log.describe(cluster.steps_topic).partitions)
        except NotFound:
            partitions = DEFAULT_PARTITIONS
    if replicas is None:
        replicas = min(3, len(log.ask(lambda admin, wait_s: admin.describe_cluster(request_timeout=wait_s)).nodes))
    configs = {
        cluster.steps_topic: {
            **_STEPS,
            "retention.ms": str(_STEPS_RETENTION_MS),
            "max.message.bytes": str(STEPS_MESSAGE_BYTES),
        },
        cluster.entries_topic: {**_ENTRIES, "max.message.bytes": str(ENTRIES_MESSAGE_BYTES)},
    }
    in_sync = {"min.insync.replicas": str(min(2, replicas))}
    topics = [NewTopic(name, partitions, replicas, config=config | in_sync) for name, config in configs.items()]
    admin = log.admin
    for name, future in admin.create_topics(topics, request_timeout=cluster.timeout_s).items():
        try:
            error = future.exception(cluster.timeout_s + 1)
        except TimeoutError:
            raise cluster.unavailable(f"timed out creating {name}") from None
        if error and error.args[0].code() == KafkaError.INVALID_REPLICATION_FACTOR:
            raise ConfigurationError(f"{error.args[0].str()} Lower --replicas.")
        if error and error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise cluster.explain(error.args[0])
        _await_leaders(log, name)
    return partitions


def _await_leaders(log: KafkaLog, topic: str) -> None:
    def ends() -> list[int]:
        return log.offsets(topic, range(len(log.describe(topic).partitions)), OffsetSpec.latest())

    retry(ends, (NotFound, LogUnavailable), log.cluster.timeout_s, 0.05)


def _configuration(log: KafkaLog, topic: str) -> Any:
    resource = ConfigResource(ResourceType.TOPIC, topic)
    return log.ask(lambda admin, wait_s: admin.describe_configs([resource], request_timeout=wait_s))[resource]


def _check_topics(log: KafkaLog, partitions: int) -> None:
    cluster, problems = log.cluster, []
    for topic, required, least_bytes in (
        (cluster.steps_topic, _STEPS, STEPS_MESSAGE_BYTES),
        (cluster.entries_topic, _ENTRIES, ENTRIES_MESSAGE_BYTES),
    ):
        try:
            count = len(log.describe(topic).partitions)
        except NotFound:
            cure = "`stepseal init --resume`" if topic == cluster.steps_topic else "`stepseal restore`"
            raise ConfigurationError(f"the topic {topic} was deleted; {cure} makes it again") from None
        if count != partitions:
            cure = "delete it and run `stepseal init --resume`, which records that its unsealed steps are lost"
            if topic == cluster.entries_topic:
                cure = "run `stepseal backup`, delete the topic, and run `stepseal restore`"
            problems.append(f"{topic} has {count} partitions, but the ledger has {partitions}: {cure}")
        found = _configuration(log, topic)
        wrong = {name: value for name, value in required.items() if found[name].value != value}
        if int(found["max.message.bytes"].value) < least_bytes:
            wrong["max.message.bytes"] = str(least_bytes)
        if wrong:
            has = ", ".join(f"{name}={found[name].value}" for name in wrong)
            wanted = ",".join(f"{name}={value}" for name, value in wrong.items())
            problems.append(
                f"{topic} has {has}, which can lose or misdate records: run "
                f"`kafka-configs.sh --bootstrap-server {cluster.servers} --alter --topic {topic} --add-config {wanted}`"
            )
    if problems:
        raise ConfigurationError("; ".join(problems))
