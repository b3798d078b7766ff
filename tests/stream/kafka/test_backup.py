"""The procedures in docs/operations.md."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from confluent_kafka import Producer

from stepseal import Ledger
from tests.brokers import delete_topic
from tests.sites import step
from tests.stream.kafka.test_topics import contents, seal_and_stop
from tests.waiting import until


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ledger.backup"


@pytest.mark.kafka
def test_after_losing_both_topics_a_backup_and_the_keys_bring_the_ledger_back(kafka_site, cli, file):
    log = kafka_site.log
    seal_and_stop(kafka_site, "a", "b")
    kept, key = kafka_site.open().checkpoint(), kafka_site.open().key()
    assert "Saved 4 entries" in cli("backup", file, at=kafka_site).out
    for topic in (log.cluster.steps_topic, log.cluster.entries_topic):
        delete_topic(log, topic)

    for command in (["restore", file], ["init", "--resume"], ["rebuild"]):
        result = cli(*command, at=kafka_site)
        assert result.code == 0, result.err
    assert seal_and_stop(kafka_site, "c") == ["sealed"]
    assert contents(kafka_site) == ["a", "b", "c"]
    assert kafka_site.open().verify(key=key, checkpoint=kept).ok


@pytest.mark.kafka
@pytest.mark.parametrize("while_sealing", [False, True])
def test_after_someone_else_wrote_to_the_ledger_topic_a_restore_loses_nothing(kafka_site, cli, file, while_sealing):
    log, ledger = kafka_site.log, kafka_site.open()
    kafka_site.seal_in_threads()
    ledger.log_step(**step(content="a")).wait()
    kept = ledger.checkpoint()
    if not while_sealing:
        kafka_site.stop_sealing()
    intruder, partition = Producer(log.cluster.config({}, {})), ledger._service.backend.partition_of("s")
    intruder.produce(log.cluster.entries_topic, b"not an entry", partition=partition)
    assert intruder.flush(60) == 0
    ledger.log_step(**step(content="b"))
    ledger.flush()
    if while_sealing:
        until(lambda: log.sealed_offset(partition) == 2)
    else:
        kafka_site.seal_in_threads()
        assert "someone else wrote" in str(until(lambda: kafka_site.worker_errors)[0])
    kafka_site.stop_sealing()

    assert cli("backup", file, at=kafka_site).code == while_sealing
    delete_topic(log, log.cluster.entries_topic)
    assert cli("restore", file, at=kafka_site).code == 0
    shutil.rmtree(kafka_site.settings["state"])
    assert "Nothing was lost" in cli("init", "--resume", at=kafka_site).out
    kafka_site.seal_in_threads()
    assert cli("rebuild", at=kafka_site).code == 0
    assert [each.content for each in kafka_site.open().replay_session("s").steps] == ["a", "b"]
    assert kafka_site.open().verify(checkpoint=kept).ok


@pytest.mark.kafka
def test_a_bad_backup_or_a_topic_in_use_is_refused_and_nothing_is_written(kafka_site, cli, file):
    seal_and_stop(kafka_site, "precious")
    cli("backup", file, at=kafka_site)
    good, ends = file.read_bytes(), kafka_site.log.ends()
    assert "exists" in cli("backup", file, at=kafka_site).err

    for data, why in {
        good: "is not empty",
        good[:-8]: "cut short",
        good[:-50]: "cut short",
        good.replace(b"precious", b"worthles"): "was altered",
        b"{}": "not written by `stepseal backup`",
    }.items():
        file.write_bytes(data)
        result = cli("restore", file, at=kafka_site)
        assert result.code
        assert why in result.err
    assert kafka_site.log.ends() == ends


def test_an_embedded_ledger_is_restored_from_sqlites_backup_and_its_keys(embedded, tmp_path):
    embedded.log_step(**step(content="a"))
    kept, folder, restored = embedded.checkpoint(), embedded._service.backend.folder, tmp_path / "restored"
    shutil.copytree(folder / "keys", restored / "keys")
    with closing(sqlite3.connect(folder / "ledger.db")) as db, closing(sqlite3.connect(restored / "ledger.db")) as copy:
        db.backup(copy)  # What `.backup` calls.

    with Ledger.open(restored) as ledger:
        ledger.log_step(**step(content="b"))
        assert [each.content for each in ledger.replay_session("s").steps] == ["a", "b"]
        assert ledger.verify(key=embedded.key(), checkpoint=kept).ok
