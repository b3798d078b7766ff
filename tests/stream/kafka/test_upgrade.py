"""Upgrading a ledger on Kafka, against the real version 0.1 from the repository's history."""

import json
import os
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest
from confluent_kafka import Producer

from stepseal.core.control import Control
from stepseal.core.ids import CONTROL_SESSION
from stepseal.core.step import MAX_STEP_BYTES
from tests.sites import Site, step
from tests.waiting import until

pytestmark = [pytest.mark.outside, pytest.mark.kafka]

RELEASE = "7941397"
SEAL_WITHOUT_SIGNING = """
import os, pathlib, stepseal
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.transport import KafkaTransport
from stepseal.stream.keys import KeyFolder
from stepseal.stream.sealer import Sealer

assert pathlib.Path(stepseal.__file__).is_relative_to(os.getcwd())
log, keys = KafkaLog(Cluster.parse(os.environ["STEPSEAL_LEDGER"], {}, 60)), pathlib.Path(os.environ["STEPSEAL_KEYS"])
sealer = Sealer(0, log.keyring(), KafkaTransport(log, 0), KeyFolder(keys), keys / "state.db")
sealer.recover()
list(sealer.fetch(sealer.check_input()))
os._exit(0)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", "--output", folder / "tree.tar", RELEASE]
    if subprocess.run(command, cwd=Path(__file__).parents[3]).returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    with tarfile.open(folder / "tree.tar") as tree:
        tree.extractall(folder, filter="data")
    return folder


@pytest.fixture
def site(broker, release, tmp_path):
    """A ledger that version 0.1 made. `old` starts that version's Python."""
    folders = {name: tmp_path / name for name in ("keys", "projection", "state")}
    with Site(f"kafka://{broker}/t{uuid.uuid4().hex[:12]}", tmp_path, **folders) as site:

        def old(*arguments):
            own = {f"STEPSEAL_{name.upper()}": str(tmp_path / f"old-{name}") for name in ("projection", "state")}
            env, output = os.environ | site.env | own | {"PYTHONPATH": str(release)}, tmp_path / uuid.uuid4().hex
            with output.open("wb") as file:
                process = subprocess.Popen([sys.executable, *arguments], cwd=release, env=env, stdout=file, stderr=file)
            process.output = output
            site.callback(process.wait)
            site.callback(process.kill)
            return process

        assert old("-m", "stepseal", "init", "--partitions", "1").wait(120) == 0
        site.old, site.log = old, site.open()._service.backend.log
        yield site


def test_an_upgrade_waits_for_the_old_worker_to_go_and_that_worker_halts_afterwards(site, cli, tmp_path, monkeypatch):
    old, ledger = site.old("-m", "stepseal", "worker"), site.open(timeout_s=120)
    assert ledger.log_step(**step(content="old")).wait() == "sealed"
    new = site.start("worker")
    until(lambda: "assigned partitions" in new.output.read_text(), "the new worker to join")
    refused = cli("upgrade", at=site)
    assert (refused.code, "a worker of version 0.1 is running, on " in refused.err) == (2, True)
    monkeypatch.setenv("STEPSEAL_ARCHIVE", str(tmp_path / "archive"))
    assert "run `stepseal upgrade`" in cli("archive", "--once", "--trim", at=site).err
    assert cli("archive", "--once", at=site).code == 0 and ledger.query("from rejected") == []

    old.terminate()
    old.wait(60)
    until(lambda: cli("upgrade", at=site).code == 0, "the old worker's session to end")
    new.terminate()
    new.wait(60)
    ledger.log_step(**step(content="waiting"))
    ledger.flush()
    entries = [entry for run in site.log.read(0) for entry in run.entries]
    for command in ("worker", "verify"):
        process = site.old("-m", "stepseal", command)
        assert process.wait(120) == 1 and "not signed by the admin key" in process.output.read_text()
    assert [entry for run in site.log.read(0) for entry in run.entries] == entries

    site.seal_in_threads()
    assert cli("archive", "--once", "--trim", at=site).code == 0
    assert site.open(projection=tmp_path / "fresh").verify().steps == 2


def test_a_tail_that_the_old_version_left_unsigned_derives_to_the_same_bytes(site):
    keys, genesis = site.open()._service.backend.keys, site.log.keyring()
    keyed = [json.dumps(step(content=each, idempotency_key="k")).encode() for each in ("a", "a", "b")]
    records = [("s", each) for each in (*keyed, b"{", b'{"a": 1, "a": 2}', None, json.dumps(step()).encode())]
    records += [(None, keyed[0]), (CONTROL_SESSION, b"{}")]
    for number, kind in enumerate(("upgrade", "archive", "erasure", "erasure_copy", "key"), 1):
        signed = Control(kind, number, {}).sign(keys.require(genesis.key("checkpoint")), genesis.ledger)
        records.append((CONTROL_SESSION, signed))
    records.append(("s", b"x" * (MAX_STEP_BYTES + 1)))
    producer = Producer(site.log.cluster.config({}, {"message.max.bytes": 2**25, "enable.idempotence": True}))
    for key, value in records:
        producer.produce(site.log.cluster.steps_topic, value, key)
    assert producer.flush(60) == 0
    process = site.old("-c", SEAL_WITHOUT_SIGNING)
    assert process.wait(120) == 0, process.output.read_text()
    tail = until(lambda: [run.entries for run in site.log.read(0) if run.note is None])[0]
    assert len(tail) == len(records) - 1

    site.seal_in_threads()
    until(lambda: site.worker_errors or site.log.sealed_offset(0) == len(records))
    assert site.worker_errors == [] and site.open().verify().ok
    assert [entry for run in site.log.read(0) if run.note for entry in run.entries][1:] == tail
