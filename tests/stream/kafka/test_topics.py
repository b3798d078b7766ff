"""What a worker refuses to start on, and that the cure it names works."""

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, ResourceType

from stepseal import ConfigurationError
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.upkeep import refusals
from tests.brokers import delete_topic
from tests.sites import step
from tests.waiting import until

pytestmark = pytest.mark.kafka


def configure(log, topic, name, value):
    entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
    log.admin.incremental_alter_configs([resource])[resource].result()


def seal_and_stop(site, *contents):
    site.seal_in_threads()
    ledger = site.open()
    outcomes = ledger.wait(ledger.log_steps(step(content=content) for content in contents))
    site.stop_sealing()
    return outcomes


def refusal(site):
    site.seal_in_threads()
    error = until(lambda: site.worker_errors)[0]
    site.stop_sealing()
    assert isinstance(error, ConfigurationError)
    return str(error)


def contents(site):
    site.seal_in_threads()
    assert site.open().verify().ok
    return [each.content for each in site.open().replay_session("s").steps]


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("retention.ms", "604800000", "-1"),
        ("retention.bytes", "1000000000", "-1"),
        ("cleanup.policy", "compact", "delete"),
    ],
)
def test_a_ledger_topic_that_would_drop_records_is_refused(kafka_site, cli, name, wrong, right):
    log = kafka_site.log
    configure(log, log.cluster.entries_topic, name, wrong)
    until(lambda: refusals(log, []))

    result = cli("worker", at=kafka_site)
    assert result.code == 2
    assert f"--topic {log.cluster.entries_topic} --add-config {name}={right}" in result.err

    configure(log, log.cluster.entries_topic, name, right)
    until(lambda: not refusals(log, []))


@pytest.mark.parametrize(("topic", "cure"), [("steps", "stepseal init --resume"), ("entries", "stepseal restore")])
def test_a_changed_partition_count_is_refused(kafka_site, cli, topic, cure):
    log = kafka_site.log
    name = f"{log.cluster.name}.{topic}"
    log.admin.create_partitions([NewPartitions(name, 3)])[name].result()
    until(lambda: refusals(log, []))

    result = cli("worker", at=kafka_site)
    assert result.code == 2
    assert "has 3 partitions, but the ledger has 2" in result.err
    assert cure in result.err


def test_a_re_created_steps_topic_is_refused_until_the_loss_is_recorded(kafka_site, cli):
    log = kafka_site.log
    seal_and_stop(kafka_site, "a", "b")
    delete_topic(log, log.cluster.steps_topic)
    assert "was deleted; `stepseal init --resume`" in cli("worker", at=kafka_site).err
    assert "was deleted" in cli("status", at=kafka_site).out
    topics.create(log, 2, 1)
    assert "re-created" in refusal(kafka_site)
    assert "re-created" in refusals(log, [])[0]

    assert "re-created" in cli("init", "--resume", at=kafka_site).out
    assert refusals(log, []) == []
    # The new steps take the old ones' offsets, and must not be given their outcomes.
    ledger = kafka_site.open()
    receipts = ledger.log_steps([step(content="c", idempotency_key="k")] * 2)
    kafka_site.seal_in_threads()
    assert ledger.wait(receipts) == ["sealed", "duplicate"]
    kafka_site.stop_sealing()
    assert contents(kafka_site) == ["a", "b", "c"]


def expire(site, offset):
    asked = TopicPartition(site.log.cluster.steps_topic, site.open()._service.backend.partition_of("s"), offset)
    for future in site.log.admin.delete_records([asked]).values():
        future.result()


def test_input_that_expired_unsealed_is_refused_until_the_loss_is_recorded(kafka_site, cli):
    seal_and_stop(kafka_site, "sealed")
    with kafka_site.open() as ledger:
        ledger.log_steps([step(content="expired"), step(content="kept")])
    expire(kafka_site, 2)

    assert "expired before they were sealed; `stepseal init --resume`" in refusal(kafka_site)
    assert "expired before they were sealed" in refusals(kafka_site.log, [])[0]
    assert "offsets 1 to 1" in cli("init", "--resume", at=kafka_site).out
    assert refusals(kafka_site.log, []) == []
    assert contents(kafka_site) == ["sealed", "kept"]


def test_input_that_expired_after_sealing_is_no_loss(kafka_site, cli):
    kafka_site.seal_in_threads()
    ledger = kafka_site.open()
    ledger.wait(ledger.log_steps([step(content="a", idempotency_key="k")] * 3))
    kafka_site.stop_sealing()
    expire(kafka_site, 3)
    assert refusals(kafka_site.log, []) == []

    for _ in range(2):
        assert "Nothing was lost" in cli("init", "--resume", at=kafka_site).out
    assert seal_and_stop(kafka_site, "b") == ["sealed"]


def test_a_deleted_ledger_topic_is_not_replaced_by_a_new_ledger(kafka_site, cli):
    seal_and_stop(kafka_site, "a")
    delete_topic(kafka_site.log, kafka_site.log.cluster.entries_topic)
    for command in ("init", "worker"):
        result = cli(command, at=kafka_site)
        assert result.code == 2
        assert "is gone or was re-created. Run `stepseal restore`" in result.err
