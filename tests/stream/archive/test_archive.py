"""The archive of either back end, in a folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepseal import ConfigurationError, IntegrityError, Ledger
from stepseal.retention.archiving import Archiver
from stepseal.stream.archive import copying
from stepseal.stream.archive.layout import pack
from stepseal.stream.archive.log import Archive
from stepseal.stream.archive.objects import Folder
from tests.retention.contents import holding
from tests.retention.test_erasure import SECRET, contents, everywhere, three
from tests.sites import step


def archive(site, folder, trim=False, adopt=False):
    return Archiver(site.open(archive=folder)._service.backend, trim, adopt).round(lambda _: None)


def archive_embedded(at, folder):
    with Ledger.open(at, archive=folder) as ledger:
        Archiver(ledger._service.backend, False, False).round(lambda _: None)


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob("*/*")}


def test_an_archive_grows_by_what_is_new_and_verifies_with_no_ledger(site, ledger, cli, folder, monkeypatch):
    monkeypatch.setattr(copying, "SEGMENT_BYTES", 50_000)
    for session in everywhere(ledger) * 3:
        ledger.wait(ledger.log_steps(step(session, "very " * 1000) for _ in range(10)))
    assert "set STEPSEAL_ARCHIVE" in cli("archive", "--once", at=site).err
    assert archive(site, folder).archived == sum(each.entries for each in ledger.verify().partitions)
    before = files(folder)
    assert len(before) > 4 and sum(map(len, before.values())) < 30 * 5000 / 4

    assert cli("archive", "--once", "--json", at=site).json() == {"archive": str(folder), "archived": 0, "trimmed": 0}
    ledger.log_step(**step("later")).wait()
    assert "Archived 1 entries" in cli("archive", "--once", at=site).out
    assert before.items() < files(folder).items() and len(files(folder)) == len(before) + 2

    copy = shutil.copytree(folder, folder.with_name("the auditor's"))
    with Ledger.open(copy) as alone:
        checked = alone.verify(key=ledger.key(), checkpoint=ledger.checkpoint())
        assert checked.ok and checked.complete_up_to and checked.steps == ledger.verify().steps
        assert contents(alone, "later") == ["text"] and alone.erasures() == [] and not alone.status()["problems"]
        with pytest.raises(ConfigurationError, match="can only be read"):
            alone.log_step(**step())


def test_an_erasure_rewrites_only_the_bodies_that_it_names(site, ledger, folder):
    ids = [three(ledger, each) for each in everywhere(ledger)]
    archive(site, folder)
    before, kept = files(folder), ledger.checkpoint()
    assert len(holding(folder, SECRET)) == len(ids)
    ids.append(three(ledger, "not archived yet"))

    (row,) = ledger.erase(ids, reason="leak")["erasures"]
    assert row["stores"]["archive"] == row["stores"]["worker state"] == "done" and holding(folder, SECRET) == []
    gone = before.keys() - files(folder).keys()
    assert len(gone) == len(ids) - 1 and all(name.startswith("bodies/") for name in gone)
    with Ledger.open(folder) as alone:
        checked = alone.verify(key=ledger.key(), checkpoint=kept)
        assert checked.ok and checked.erased == len(ids) and alone.replay(ids[0]).erased


def test_an_erasure_is_pending_while_the_archive_is_out_of_reach(embedded, folder, cli):
    audit_id, at = three(embedded), embedded._service.backend.folder
    archive_embedded(at, folder)
    away = folder.rename(folder.with_name("away"))
    (row,) = embedded.erase([audit_id], reason="leak")["erasures"]
    assert row["status"] == "pending" and str(folder) in row["pending"]["archive"]
    with Ledger.open(at, archive=away) as other:
        assert other.erasures()[0]["status"] == "done" and holding(away, SECRET) == []


def test_a_copy_that_began_before_an_erasure_does_not_publish_after_it(site, ledger, folder, monkeypatch):
    archive(site, folder)
    audit_id, swap, published = three(ledger), Folder.swap, []

    def overtaken(self, *arguments):
        monkeypatch.setattr(Folder, "swap", swap)
        assert holding(folder, SECRET)
        assert ledger.erase([audit_id], reason="leak")["erasures"][0]["stores"]["archive"] == "done"
        assert holding(folder, SECRET) == []
        index = self.get("index.zst")
        swap(self, *arguments)
        published.append(self.get("index.zst") != index)

    monkeypatch.setattr(Folder, "swap", overtaken)
    archive(site, folder)
    assert published == [False] and holding(folder, SECRET) == []
    with Ledger.open(folder) as alone:
        assert alone.verify().ok and alone.replay(audit_id).erased


@pytest.mark.parametrize("method", ["put", "swap", "delete"])
def test_a_kill_before_any_write_leaves_an_archive_that_verifies_and_a_job_that_finishes(
    embedded, folder, monkeypatch, method
):
    audit_id = three(embedded)
    archive_embedded(embedded._service.backend.folder, folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, method, lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        embedded.erase([audit_id], reason="leak")
    with Ledger.open(folder) as alone:
        assert holding(folder, SECRET) and alone.verify().ok
    assert embedded.erasures()[0]["status"] == "done" and holding(folder, SECRET) == []


def test_a_rewrite_that_does_not_read_back_leaves_the_old_object(embedded, folder, monkeypatch):
    audit_id, put = three(embedded), Folder.put
    archive_embedded(embedded._service.backend.folder, folder)
    before = files(folder)
    monkeypatch.setattr(
        Folder, "put", lambda self, name, data: put(self, name, pack([]) if "bodies/0-000000000000" in name else data)
    )
    (row,) = embedded.erase([audit_id], reason="leak")["erasures"]
    assert "did not read back" in row["pending"]["archive"] and before.items() <= files(folder).items()


def test_archivers_that_run_at_once_under_load_make_one_archive(site, ledger, folder, monkeypatch):
    monkeypatch.setattr(copying, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(copying, "_SEGMENTS_A_COMMIT", 2)
    for number in range(10):
        ledger.log_step(**step(content=number)).wait()

    def rounds(_):
        archiver = Archiver(site.open(archive=folder)._service.backend, site.is_kafka, False)
        for _ in range(4):
            archiver.round(lambda _: None)
            ledger.log_step(**step("meanwhile")).wait()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rounds, range(3)))
    archive(site, folder)
    index = Archive(str(folder), 1).index()
    assert len(files(folder)) == 2 * sum(len(part.segments) for part in index.partitions)
    with Ledger.open(folder) as alone:
        assert alone.verify(checkpoint=ledger.checkpoint()).complete_up_to and alone.verify().steps == 22


def test_damage_to_an_archive_is_found(embedded, folder, cli):
    three(embedded)
    archive_embedded(embedded._service.backend.folder, folder)
    stored = Archive(str(folder), 1)
    first = stored.index().partitions[0].segments[0]
    path, bodies = folder / first.bodies, stored.load(first.bodies, list[bytes])
    for data, why in {
        path.read_bytes()[:-5]: "is damaged",
        pack([each.replace(b"before", b"forged") for each in bodies]): "was altered",
        pack([b"" if b"before" in each else each for each in bodies]): "no erasure covers it",
        pack(bodies[:-1]): "does not go with its headers",
        None: "is missing",
    }.items():
        path.write_bytes(data) if data else path.unlink()
        checked, restored = cli("verify", at=folder), cli("restore", folder, at=folder.with_name("new"))
        assert (checked.code, restored.code) == (1, 1) and why in checked.out and why in restored.err


def test_a_wrong_place_or_ledger_is_refused(embedded, folder, cli, tmp_path, monkeypatch):
    at = embedded._service.backend.folder
    for place, why in {"gs://bucket": "a folder or s3://", "s3://key:secret@bucket": "AWS_", at: "of its own"}.items():
        monkeypatch.setenv("STEPSEAL_ARCHIVE", str(place))
        assert why in cli("archive", "--once", at=at).err
    monkeypatch.setenv("STEPSEAL_ARCHIVE", str(folder))
    assert "is for kafka://" in cli("archive", "--once", "--trim", at=at).err
    assert cli("archive", "--once", at=at).code == 0
    Ledger.open(tmp_path / "other").close()
    assert "another ledger" in cli("archive", "--once", at=tmp_path / "other").err
    monkeypatch.setenv("STEPSEAL_ARCHIVE", str(tmp_path / "second"))
    assert "add --adopt" in cli("archive", "--once", at=at).err and not (tmp_path / "second").exists()


def test_the_archive_and_the_keys_restore_a_ledger_and_a_trial_restore_leaves_the_archive_alone(embedded, folder, cli):
    audit_id, at, new = three(embedded), embedded._service.backend.folder, folder.with_name("new")
    archive_embedded(at, folder)
    restored = cli("restore", folder, at=new)
    assert (restored.code, restored.err) == (0, "")
    shutil.copytree(at / "keys", new / "keys")
    before = files(folder)
    with Ledger.open(new) as trial:
        assert trial.verify(key=embedded.key(), checkpoint=embedded.checkpoint()).ok
        (row,) = trial.erase([audit_id], reason="a drill")["erasures"]
        assert "--adopt" in row["pending"]["archive"] and "--adopt" in cli("archive", "--once", at=new).err
        assert files(folder) == before

        assert cli("archive", "--once", "--adopt", at=new).code == 0
        assert trial.erasures()[0]["status"] == "done" and holding(folder, SECRET) == []
    before = files(folder)
    assert "holds checkpoints that this log lacks" in cli("archive", "--once", "--adopt", at=at).err
    assert before.items() <= files(folder).items()


def test_a_log_that_was_cut_is_not_archived_over(embedded, folder, tmp_path):
    at = embedded._service.backend.folder
    embedded.close()
    old = (at / "ledger.db").read_bytes()
    archive_embedded(at, folder)
    (at / "ledger.db").write_bytes(old)
    with pytest.raises(IntegrityError, match="cut or rewritten"):
        archive_embedded(at, folder)
