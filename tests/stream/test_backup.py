"""Backups of an embedded ledger. The file and its checks are the same as on Kafka."""

import shutil

import pytest

from stepseal import Ledger
from tests.sites import Site, step


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ledger.backup"


def test_a_backup_ends_although_a_step_arrives_for_each_that_it_saves(embedded, cli, file, tmp_path):
    for number in range(20):
        embedded.log_step(**step(content=number))
    kept, backend, restored = embedded.checkpoint(), embedded._service.backend, tmp_path / "restored"
    assert backend.upkeep.back_up(file, lambda _: embedded.log_step(**step("later"))) == (21, [])

    assert "Restored 21 entries" in cli("restore", file, at=restored).out
    shutil.copytree(backend.folder / "keys", restored / "keys")
    with Ledger.open(restored) as ledger:
        ledger.log_step(**step(content=20))
        assert [each.content for each in ledger.replay_session("s").steps] == list(range(21))
        assert ledger.verify(key=embedded.key(), checkpoint=kept).ok


def test_a_bad_backup_or_a_folder_in_use_is_refused_and_nothing_is_written(embedded, cli, file, tmp_path):
    embedded.log_step(**step(content="precious"))
    folder, empty = embedded._service.backend.folder, tmp_path / "empty"
    assert "Saved 2 entries" in cli("backup", file, at=folder).out
    embedded.log_step(**step())
    assert "a ledger here already" in cli("restore", file, at=folder).err
    assert len(embedded.replay_session("s").steps) == 2

    good = file.read_bytes()
    for data, why in {good[:-8]: "cut short", good.replace(b"precious", b"worthles"): "was altered"}.items():
        file.write_bytes(data)
        assert why in cli("restore", file, at=empty).err
    assert not empty.exists()


@pytest.mark.kafka
def test_a_ledger_of_one_partition_moves_to_kafka_and_back(embedded, broker, cli, file, tmp_path):
    embedded.log_step(**step(content="a"))
    folder, back = embedded._service.backend.folder, tmp_path / "back"
    cli("backup", file, at=folder)
    folders = {"keys": folder / "keys", "projection": tmp_path / "projection", "state": tmp_path / "state"}
    with Site(f"kafka://{broker}/{embedded.status()['ledger']}", tmp_path / "site", **folders) as site:
        for command in (["restore", file], ["init", "--resume"]):
            assert cli(*command, at=site).code == 0
        site.seal_in_threads()
        assert site.open().log_step(**step(content="b")).wait() == "sealed"
        assert cli("backup", tmp_path / "second", at=site).code == 0

    assert cli("restore", tmp_path / "second", at=back).code == 0
    with Ledger.open(back, keys=folder / "keys") as ledger:
        ledger.log_step(**step(content="c"))
        assert [each.content for each in ledger.replay_session("s").steps] == ["a", "b", "c"]
        assert ledger.verify(key=embedded.key()).ok
