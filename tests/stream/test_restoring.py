"""What was erased is in no later backup, and does not come back from an earlier one."""

import json
import shutil

import pytest

from stepseal import ConsentRequired, Ledger
from stepseal.stream.backup import back_up
from tests.brokers import delete_topic
from tests.frozen.test_format_1 import unpacked
from tests.retention.contents import holding
from tests.retention.test_erasure import SECRET, contents, everywhere, three
from tests.sites import Site, step
from tests.stream.archive.test_archive import archive


@pytest.fixture
def file(tmp_path):
    return tmp_path / "ledger.backup"


def restored(site, cli, *arguments, lost=("steps", "entries")):
    """Lose the ledger, and restore it. Returns what that printed, and the new site."""
    if site.is_kafka:
        site.stop_sealing()
        for topic in lost:
            delete_topic(site.log, f"{site.log.cluster.name}.{topic}")
        shutil.rmtree(site.settings["state"])
        shutil.rmtree(site.projection)
    else:
        folder = site.folder.with_name(f"{site.folder.name}-restored")
        site = site.enter_context(Site(folder, folder, keys=site.keys))
    result = cli("restore", *arguments, at=site)
    assert result.code == 0, result.err
    if site.is_kafka:
        assert cli("init", "--resume", at=site).code == 0
        site.seal_in_threads()
    return result, site


def save_erasures(cli, site, path):
    path.write_text(cli("erasures", "--json", at=site).out, "utf-8-sig")
    return path


def logged(site):
    log = site.open()._service.backend.log
    return b"".join(e.body for at in range(log.keyring().partitions) for run in log.read(at) for e in run.entries)


def test_a_backup_leaves_out_what_is_erased_even_while_it_runs(site, ledger, cli, file, tmp_path):
    ids = [three(ledger, each) for each in everywhere(ledger)]
    ledger.erase([three(ledger, "earlier")], reason="leak")
    kept = ledger.checkpoint()

    def erase_once(_):
        if ids:
            ledger.erase([ids.pop() for _ in list(ids)], reason="meanwhile")

    assert back_up(ledger._service.backend.log, file, erase_once)[1] == []
    if not site.is_kafka:  # Its one partition had been read to the end of that moment.
        file.unlink()
        cli("backup", file, at=site)
    assert SECRET.encode() not in file.read_bytes()
    result, new = restored(site, cli, file, "--erasures", save_erasures(cli, site, tmp_path / "erasures.json"))
    assert "again" not in result.out and len(new.open().erasures()) == 2
    assert contents(new.open(), "earlier") == ["before", "erased", "after"] and new.open().verify(checkpoint=kept).ok


@pytest.mark.parametrize("source", ["file", "archive", None])
def test_an_earlier_backup_is_restored_without_what_was_erased_since(site, ledger, cli, file, tmp_path, source):
    sessions = everywhere(ledger)
    ledger.grant(subject_id="ann", grantee="nurse", operations="query,replay", purpose="care")
    for session in sessions:
        ledger.wait(
            ledger.log_steps([step(session, SECRET, subject_id="ann"), step(session, "bob's", subject_id="bob")])
        )
    ledger.log_step(**step("hers", SECRET, subject_id="ann")).wait()
    if source == "archive":
        archive(site, tmp_path / "archive")
    kept = ledger.checkpoint()
    cli("backup", file, at=site)
    ledger.grant(subject_id="ann", grantee="doctor", operations="query,replay", purpose="care")
    ledger.log_step(**step(sessions[0], SECRET, subject_id="ann")).wait()
    ledger.rotate_key("admin")
    ledger.erase(subject_id="ann", reason="she asked")
    options = ["--erasures", save_erasures(cli, site, tmp_path / "erasures.json")] if source == "file" else []

    result, new = restored(site, cli, file, *options)
    if source is None:
        assert "Warning: whatever was erased after this backup is back" in result.err and SECRET.encode() in logged(new)
        return
    assert f"erased {len(sessions) + 1} of them again" in result.out and not result.err
    ledger = new.open()
    assert SECRET.encode() not in logged(new) and ledger.verify(checkpoint=kept).ok
    assert [contents(ledger, each) for each in sessions] == [["erased", "bob's"]] * len(sessions)
    assert [row["reason"] for row in ledger.erasures()] == ["she asked"] and holding(new.folder, SECRET) == []
    # This grant takes the place of the one that the backup lacks, and must not inherit its reach.
    ledger.grant(subject_id="bob", grantee="stranger", operations="query,replay", purpose="care")
    assert json.loads(ledger.erasures()[0]["record"])["note"].count('"grants":[0]') == 1
    assert contents(ledger.as_actor("nurse", purpose="care"), "hers") == ["erased"]
    with pytest.raises(ConsentRequired):
        ledger.as_actor("stranger", purpose="care").replay_session("hers")


@pytest.mark.kafka
def test_a_steps_topic_that_survives_brings_the_same_erasures_back(kafka_site, cli, file, tmp_path):
    kafka_site.seal_in_threads()
    ledger = kafka_site.open()
    ids = [three(ledger)]
    cli("backup", file, at=kafka_site)
    ledger.erase([*ids, three(ledger, "later")], reason="leak")
    kept, saved = ledger.checkpoint(), save_erasures(cli, kafka_site, tmp_path / "erasures.json")
    ledger = restored(kafka_site, cli, file, "--erasures", saved, lost=["entries"])[1].open()
    assert contents(ledger, "s") == contents(ledger, "later") == ["before", "erased", "after"]
    assert ledger.verify(checkpoint=kept).complete_up_to


def test_an_entry_that_came_after_the_erasure_is_another_entry_and_stays(cli, file, tmp_path):
    with Site.embedded(tmp_path / "site") as site:
        ledger = site.open()
        cli("backup", file, at=site)
        ledger.erase([ledger.log_step(**step(content=SECRET)).audit_id], reason="leak")
        saved = save_erasures(cli, site, tmp_path / "erasures.json")
        _, second = restored(site, cli, file)
        second.open().log_step(**step(content="in the same place"))
        cli("backup", tmp_path / "second", at=second)
        _, third = restored(second, cli, tmp_path / "second", "--erasures", saved)
        assert contents(third.open(), "s") == ["in the same place"]


def test_saved_erasures_that_are_altered_foreign_or_lack_their_keys_restore_nothing(embedded, cli, file, tmp_path):
    audit_id, at, new = three(embedded), embedded._service.backend.folder, tmp_path / "new"
    cli("backup", file, at=at)
    embedded.erase([audit_id], reason="leak")
    with Ledger.open(tmp_path / "other") as other:
        other.erase([three(other)], reason="leak")
    good, saved = cli("erasures", "--json", at=at).out, tmp_path / "erasures.json"
    for text, why in {
        good: "admin-",
        good.replace("[2,3]", "[1,3]"): "not signed by a known admin key",
        cli("erasures", "--json", at=tmp_path / "other").out: "not this ledger's",
        cli("erasures", at=at).out: "not as `stepseal erasures --json` prints",
    }.items():
        saved.write_text(text, "utf-8")
        assert why in cli("restore", file, "--erasures", saved, at=new).err and not new.exists()


def test_a_backup_stops_before_a_body_that_no_erasure_covers(embedded, cli, file):
    for content in ("kept", "blanked", "later"):
        embedded.log_step(**step(content=content))
    with embedded._service.backend.log.connection() as db:
        db.executescript("DROP TRIGGER entries_refuse_update; UPDATE entries SET body = x'' WHERE entry_index = 2")
    result = cli("backup", file, at=embedded._service.backend.folder)
    assert (result.code, "Saved 2 entries" in result.out, "no erasure covers it" in result.err) == (1, True, True)
    assert "Restored 2 entries" in cli("restore", file, at=file.with_name("new")).out


def test_a_backup_from_before_the_upgrade_is_upgraded_to_be_erased_again(cli, file, tmp_path):
    expected = unpacked("embedded", tmp_path / "old")
    with Site(tmp_path / "old/ledger", tmp_path / "old/ledger") as site:
        ledger = site.open(create=False)
        cli("backup", file, at=site)
        assert ledger.upgrade()
        ledger.erase(session_id="subject", reason="she asked")
        _, new = restored(site, cli, file, "--erasures", save_erasures(cli, site, tmp_path / "erasures.json"))
        assert set(contents(new.open(), "subject")) == {"erased"} and not new.open().upgrade()
        assert new.open().verify(key=expected["key"], checkpoint=expected["checkpoint"]).ok
