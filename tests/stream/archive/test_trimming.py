"""A ledger on Kafka whose topics are trimmed."""

import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from stepseal import ConfigurationError, IntegrityError, InvalidInput, Ledger
from stepseal.stream.archive import copying
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.batches import split
from stepseal.stream.kafka.upkeep import refusals
from tests.brokers import LocalBroker, delete_topic
from tests.retention.contents import holding
from tests.retention.test_erasure import SECRET, contents, everywhere, three
from tests.sites import Site, step
from tests.stream.archive.test_archive import archive
from tests.stream.kafka.test_topics import configure
from tests.waiting import until

pytestmark = pytest.mark.kafka


@pytest.fixture
def site(kafka_site):
    kafka_site.seal_in_threads()
    return kafka_site


def held(site, topic):
    """Every value that a topic still gives, aborted ones too."""
    log, values = site.log, []
    name, config = f"{log.cluster.name}.{topic}", {"isolation.level": "read_uncommitted", "enable.partition.eof": True}
    with closing(Consumer(log.cluster.config({}, config | {"group.id": "test"}))) as consumer:
        for partition, low in enumerate(log.offsets(name, range(log.keyring().partitions), OffsetSpec.earliest())):
            consumer.assign([TopicPartition(name, partition, low)])
            while not (message := consumer.poll(60)).error():
                values.append(message.value())
    return values


def test_every_reader_goes_across_the_boundary_and_positions_stay_valid(site, ledger, cli, folder, tmp_path):
    sessions = everywhere(ledger)
    for session in sessions * 2:
        ledger.log_step(**step(session, "old")).wait()
    before, kept = list(ledger.entries()), ledger.checkpoint()
    stale = shutil.copytree(site.projection, tmp_path / "stale")
    unread = ledger.log_steps([step("late", "once", idempotency_key="k"), step("late", "twice", idempotency_key="k")])
    ledger.sessions()

    assert archive(site, folder, trim=True).trimmed == len(before) + 2 + len(sessions)
    assert held(site, "steps") == [] and [each[:10] for each in held(site, "entries")] == [b"checkpoint"] * 2
    assert ledger.wait(unread) == ["sealed", "conflict"]

    site.stop_sealing()
    shutil.rmtree(site.settings["state"])
    site.seal_in_threads()
    fresh = site.open(projection=tmp_path / "fresh")
    receipts = fresh.log_steps([*(step(each, "new") for each in sessions), step("late", "once", idempotency_key="k")])
    assert fresh.wait(receipts) == ["sealed", "sealed", "duplicate"]
    for reader in (ledger, fresh, site.open(projection=stale)):
        assert contents(reader, sessions[0]) == ["old", "old", "new"] and reader.verify(checkpoint=kept).ok
    everything = [each.hash for each in fresh.entries()]
    for count, entry in enumerate(before, 1):
        seen = {each.hash for each in before[:count]}
        assert [each.hash for each in fresh.entries(after=entry.position)] == [h for h in everything if h not in seen]
    for command in (["init"], ["init", "--resume"], ["rebuild"], ["backup", tmp_path / "backup"]):
        site.stop_sealing()
        assert (result := cli(*command, at=site)).code == 0, result.err
    assert f"Saved {len(everything)} entries" in result.out and refusals(site.log, []) == []
    assert sum(each["entries"] for each in fresh.status()["partitions"]) == len(everything)


def test_a_read_that_a_trim_overtakes_misses_nothing(site, ledger, folder):
    partition = ledger._service.backend.partition_of("s")
    for number in range(3):
        ledger.log_step(**step(content=number)).wait()
        archive(site, folder, trim=True)
    ledger.log_step(**step()).wait()
    whole, reading = list(site.log.read(partition)), site.log.read(partition)
    first = next(reading)
    ledger.log_step(**step()).wait()
    archive(site, folder, trim=True)
    assert [first, *reading] == whole


def test_without_the_archive_a_reader_fails_and_a_publisher_goes_on(broker, tmp_path, folder):
    folders = {name: tmp_path / name for name in ("keys", "state")}
    with Site(f"kafka://{broker}/limit-{tmp_path.parent.name}-{time.time_ns()}", tmp_path / "site", **folders) as site:
        backend = site.open()._service.backend
        topics.init(backend.log, backend.keys, 1, None, 2**20)
        site.seal_in_threads()
        site.open().log_step(**step()).wait()
        archive(site, folder, trim=True)
        away = folder.rename(tmp_path / "away")

        agent = site.open()
        assert agent.log_step(**step(content="next")).wait() == "sealed"
        with pytest.raises(InvalidInput, match="1,048,576"):
            agent.log_step(**step(content="x" * 2**20))
        for read in (agent.sessions, agent.verify):
            with pytest.raises(ConfigurationError, match=f"not in {folder}; point STEPSEAL_ARCHIVE"):
                read()
        assert contents(site.open(archive=away), "s") == ["text", "next"]


def test_nothing_unsigned_unarchived_or_damaged_is_trimmed(site, ledger, folder):
    ledger.log_step(**step(content="archived")).wait()
    archive(site, folder)
    site.stop_sealing()
    ledger.log_step(**step(content="waiting"))
    ledger.flush()
    before, good = held(site, "entries"), {path: path.read_bytes() for path in folder.glob("bodies/*")}
    for path in good:
        path.write_bytes(b"")
    with pytest.raises(IntegrityError, match="damaged"):
        archive(site, folder, trim=True)
    assert held(site, "entries") == before

    for path, data in good.items():
        path.write_bytes(data)
    assert archive(site, folder, trim=True).trimmed
    assert [b"waiting" in each for each in held(site, "steps")] == [True]
    site.seal_in_threads()
    assert contents(ledger, "s") == ["archived", "waiting"]


def test_an_archive_moves(site, ledger, folder, tmp_path):
    three(ledger)
    archive(site, folder, trim=True)
    archive(site, tmp_path / "second", trim=True, adopt=True)
    with pytest.raises(ConfigurationError, match="add --adopt"):
        archive(site, folder, trim=True)
    shutil.rmtree(folder)
    assert site.open().verify().steps == 3


@pytest.mark.parametrize("lost", [["entries"], ["entries", "steps"]])
def test_the_archive_and_the_keys_bring_a_trimmed_ledger_back(site, ledger, cli, folder, lost, monkeypatch):
    monkeypatch.setattr(copying, "SEGMENT_BYTES", 1)
    ledger.erase([three(ledger)], reason="leak")
    archive(site, folder, trim=True)
    kept, key = ledger.checkpoint(), ledger.key()
    ledger.log_step(**step(content="not archived")).wait()
    site.stop_sealing()
    for topic in lost:
        delete_topic(site.log, f"{site.log.cluster.name}.{topic}")
    shutil.rmtree(site.settings["state"])

    for command in (["restore", folder], ["init", "--resume"], ["rebuild"]):
        assert (result := cli(*command, at=site)).code == 0, result.err
        if command[0] == "init":
            site.seal_in_threads()
    assert "--adopt" in cli("archive", "--once", "--trim", at=site).err
    assert cli("archive", "--once", "--trim", "--adopt", at=site).code == 0 and held(site, "steps") == []
    restored = site.open()
    assert contents(restored, "s") == ["before", "erased", "after", "not archived"][: 5 - len(lost)]
    assert restored.verify(key=key, checkpoint=kept).ok and restored.erasures()[0]["status"] == "done"


def test_fingerprints_of_erased_steps_leave_every_state_file(site, ledger):
    state, partition = site.settings["state"], ledger._service.backend.partition_of("s")
    audit_id = three(ledger)
    (file,) = state.glob(f"*-{partition}-0.db")
    index = ledger.query("select entry_index from steps where step_number = 2")[0]["entry_index"]

    def remembered():
        with closing(sqlite3.connect(file)) as db:
            rows = db.execute("SELECT CAST(ids AS TEXT) FROM cached_journal").fetchall()
        return [each for (ids,) in rows for each in json.loads(ids)[1] if each >> 63 == index]

    (mark,) = until(remembered)
    marks = [str(mark).encode(), (mark % 2**63).to_bytes(8)]

    def files():
        return [path.name for path in state.iterdir() if any(each in path.read_bytes() for each in marks)]

    for suffix in ("", "-wal"):  # As a worker that was killed leaves them.
        shutil.copy(f"{file}{suffix}", f"{file}{suffix}".replace("-0.db", "-1.db"))
    assert len(files()) >= 2
    ledger.erase([audit_id], reason="leak")
    until(lambda: ledger.erasures()[0]["stores"]["worker state"] == "done")
    assert files() == [] and file.exists()


def on_disk(broker, name):
    """The broker's files that hold the secret. Those of the ledger `name` have each batch unpacked."""
    found = []
    for path in [each for each in broker.dir.rglob("*") if each.is_file() and not each.suffix.endswith("index")]:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            continue
        batches = split(data) if ".log" in path.name and path.parent.name.startswith(name) else []
        values = [record.value or b"" for batch in batches for record in batch.records(lambda _: None)]
        if any(SECRET.encode() in each for each in (data, *values)):
            found.append(path.parent.name)
    return found


def test_an_erased_text_leaves_the_topics_the_archive_and_then_the_brokers_files(tmp_path, folder, cli):
    quick = {"log.retention.check.interval.ms": 200, "log.segment.delete.delay.ms": 0, "log.initial.task.delay.ms": 0}
    with (
        LocalBroker(tmp_path / "kafka", properties=quick) as broker,
        Site.on_kafka(broker.address, tmp_path / "site") as site,
    ):
        site.seal_in_threads()
        ledger, cluster = site.open(), site.log.cluster
        ids = [three(ledger, each) for each in everywhere(ledger)]
        kept = ledger.checkpoint()
        archive(site, folder)
        (row,) = ledger.erase(ids, reason="leak")["erasures"]
        assert "archive --trim" in row["pending"]["log"] and len(on_disk(broker, cluster.name)) == 4

        archive(site, folder, trim=True)
        assert (
            ledger.erasures()[0]["status"] == "done" and holding(folder, SECRET) == holding(site.folder, SECRET) == []
        )
        assert not any(SECRET.encode() in each for topic in ("steps", "entries") for each in held(site, topic))
        assert len(on_disk(broker, cluster.name)) == 4  # Each is still being written.
        retry = step(everywhere(ledger)[0], f"password {SECRET}", idempotency_key="k")
        assert ledger.log_step(**retry).wait() == "duplicate"

        for topic in (cluster.steps_topic, cluster.entries_topic):
            assert site.log.topic_settings(topic)["segment.ms"] == "3600000"
            configure(site.log, topic, "segment.ms", "2000")
        time.sleep(2.5)  # The hour passes.
        assert archive(site, folder, trim=True).trimmed == 2 and archive(site, folder, trim=True) == (0, 0)
        until(lambda: not on_disk(broker, cluster.name), "the broker to delete its files", 60)
        assert on_disk(broker, cluster.name) == [] and ledger.verify(checkpoint=kept).ok
        assert len(ledger.sessions()) == 2
        with Ledger.open(folder) as alone:
            assert alone.verify(checkpoint=kept).ok
