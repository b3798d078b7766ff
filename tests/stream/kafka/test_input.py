"""Input that is far larger than it was on the wire, on each path that reads it."""

import json
import os
import resource
import struct
import subprocess
import sys
import tracemalloc
from hashlib import sha256
from pathlib import Path

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c
from confluent_kafka import Producer

from stepseal import LogUnavailable
from stepseal.stream.kafka.batches import split
from stepseal.stream.kafka.transport import KafkaTransport
from tests.brokers import delete_topic
from tests.sites import Site, step
from tests.waiting import until

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


def producer(site, **settings):
    return Producer(site.log.cluster.config({}, {"message.max.bytes": 10**9, "linger.ms": 100} | settings))


def built(codec, records):
    """By aiokafka, which frames Snappy as Java does."""
    builder = DefaultRecordBatchBuilder(2, CODECS.index(codec), False, -1, -1, -1, 2**30)
    for offset, (key, value) in enumerate(records):
        builder.append(offset, 1000 + offset, key, value, [("header", b"h" * 70_000)])
    return bytes(builder.build())


def unpack(data):
    return [record for batch in split(data) for record in batch.records(lambda _: None)]


def peak_mib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_gives_what_was_put_in_it_and_holds_no_oversize_value(codec):
    huge = b"a" * 2**25
    data = built(codec, [(b"k", b"v" * 300), (None, None), (b"", b""), (b"k" * 2**20, huge), (b"last", b"x")])
    batches = split(data + data[:-1])  # An answer can end in part of a batch.

    tracemalloc.start()
    *small, oversize, last = (record for batch in batches for record in batch.records(lambda _: None))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert [(each.key, each.value) for each in small] == [(b"k", b"v" * 300), (None, None), (b"", b"")]
    assert (oversize.value.size, oversize.value.digest) == (len(huge), sha256(huge).hexdigest())
    assert (last.offset, last.timestamp, last.key, last.value) == (4, 1004, b"last", b"x")
    assert peak_bytes < len(data) + 2**23


@pytest.mark.parametrize("codec", CODECS)
def test_a_record_reads_the_same_in_a_small_batch_and_a_large_one(codec):
    records = [(b"k", b"v" * 300), (None, None), (b"", b"")]
    small, large = (unpack(built(codec, records + more))[:3] for more in ([], [(b"k", bytes(2**20))]))
    assert type(small[0]) is not type(large[0])
    assert (
        len({tuple((each.offset, each.timestamp, each.key, each.value) for each in it) for it in (small, large)}) == 1
    )


@pytest.mark.parametrize("codec", CODECS[1:])
def test_damage_on_the_way_is_read_again_and_a_batch_that_cannot_be_unpacked_becomes_junk(codec):
    data = bytearray(built(codec, [(b"k", b"v" * 100)] * 3))
    data[61:] = b"\xff" * (len(data) - 61)
    with pytest.raises(LogUnavailable, match="damaged"):
        unpack(bytes(data))
    struct.pack_into(">I", data, 17, calc_crc32c(bytes(data[21:])))
    assert [(each.offset, each.key) for each in unpack(bytes(data))] == [(0, None), (1, None), (2, None)]


@pytest.mark.kafka
def test_we_read_what_librdkafka_writes_in_every_codec(broker, tmp_path):
    with Site.on_kafka(broker, tmp_path, 1) as site:
        sent = []
        for codec in CODECS:
            client = producer(site, **{"compression.type": codec})
            for key, value in [(b"k", codec.encode() * 50_000), (None, None), (b"", b"")]:
                report = lambda _, m: sent.append((m.offset(), m.timestamp()[1], m.key(), m.value()))  # noqa: E731
                client.produce(site.log.cluster.steps_topic, value, key, headers={"h": b"\xff"}, on_delivery=report)
            assert client.flush(60) == 0
        read = KafkaTransport(site.log, 0).read_input(1, 14)
        assert [(each.offset, each.timestamp, each.key or None, each.value or None) for each in read] == [
            (offset, at, key or None, value or None) for offset, at, key, value in sent[1:14]
        ]


@pytest.mark.kafka
@pytest.mark.parametrize("path", ["faust", "direct"])
def test_a_huge_record_after_a_transaction_marker_is_rejected_and_blocks_nothing(broker, tmp_path, path):
    huge = b"a" * 120_000_000
    with Site.on_kafka(broker, tmp_path, 1) as site:
        topic, first = site.log.cluster.steps_topic, producer(site, **{"transactional.id": site.log.cluster.name})
        first.init_transactions(60)
        first.begin_transaction()
        first.produce(topic, json.dumps(step()), "s")
        first.commit_transaction(60)
        until(lambda: site.log.input_ends() == [2])
        second = producer(site, **{"compression.type": "zstd"})
        second.produce(topic, huge, "s")
        assert second.flush(60) == 0
        receipt = site.open().log_step(**step())

        worker = site.start("worker") if path == "faust" else site.seal_in_threads()
        assert receipt.wait(120) == "sealed"
        (rejected,) = site.open().query("SELECT reason FROM rejected")
        assert rejected["reason"] == (
            "120,000,000 bytes is over the limit of 16 MiB; the first 64 KiB are kept, "
            f"and the SHA-256 of the whole is {sha256(huge).hexdigest()}"
        )
        if worker:
            assert "ERROR" not in worker.output.read_text()


@pytest.mark.kafka
def test_faust_brings_the_steps_and_does_not_make_a_deleted_topic_again(kafka_site):
    # With no reader of its own to fall back on.
    program = (
        "from stepseal.cli.main import main; from stepseal.stream.sealer import Sealer;"
        "Sealer.fetch = lambda *_: iter(()); Sealer.check_input = lambda _: 0; main(['worker'])"
    )
    output = kafka_site.folder / "worker.log"
    with output.open("wb") as file:
        worker = subprocess.Popen([sys.executable, "-c", program], env=os.environ | kafka_site.env, stderr=file)
    kafka_site.callback(worker.wait)
    kafka_site.callback(worker.kill)
    for _ in range(2):
        assert kafka_site.open().log_step(**step()).wait(120) == "sealed"
    assert "ERROR" not in output.read_text()

    log = kafka_site.log
    delete_topic(log, log.cluster.steps_topic)
    until(lambda: "not found in cluster metadata" in output.read_text() or worker.poll() is not None, timeout_s=30)
    assert log.cluster.steps_topic not in log.admin.list_topics(timeout=30).topics


@pytest.mark.kafka
def test_a_message_size_meant_for_producers_does_not_break_reads(kafka_site):
    kafka_site.seal_in_threads()
    ledger = kafka_site.open(kafka={"message.max.bytes": 10**9})
    assert ledger.log_step(**step()).wait() == "sealed"
    assert ledger.status()["partitions"]


@pytest.mark.kafka
@pytest.mark.outside
def test_a_backlog_that_compresses_well_takes_bounded_memory_with_or_without_state(broker, tmp_path):
    with Site.on_kafka(broker, tmp_path, 4) as site:
        client = producer(site, **{"compression.type": "zstd", "partitioner": "murmur2_random"})
        for number in range(150):
            session = f"s{number % 16}"
            client.produce(site.log.cluster.steps_topic, json.dumps(step(session, "a" * 8_000_000)), session)
            assert client.flush(60) == 0
        worker = site.start("worker")
        until(lambda: site.log.group_offsets() == site.log.input_ends(), timeout_s=240)
        assert peak_mib(worker) < 600
        worker.terminate()
        assert worker.wait(60) == 0

        worker = site.start("worker", STEPSEAL_STATE=str(tmp_path / "empty"))
        until(lambda: worker.output.read_text().count("sealing from") == 4, timeout_s=240)
        assert peak_mib(worker) < 1100


@pytest.mark.kafka
@pytest.mark.outside
def test_96_partitions_run_within_1024_open_files_and_idle_without_their_writers(broker, tmp_path):
    with Site.on_kafka(broker, tmp_path, 96) as site:
        worker = site.start("worker")
        resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        ledger = site.open(timeout_s=240)
        for _ in range(2):
            assert set(ledger.wait(ledger.log_steps(step(f"s{number}") for number in range(1000)))) == {"sealed"}
            until(lambda: len(list(Path(f"/proc/{worker.pid}/task").iterdir())) < 96 + 50, "the writers to go")
        assert worker.poll() is None

        worker.terminate()
        assert worker.wait(60) == 0
        worker = site.start("worker")
        resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (256, 256))
        assert worker.wait(120) == 2
        assert "raise `ulimit -n`" in worker.output.read_text()
