"""Copies that an erasure could overlook, and steps that it leaves."""

import pytest

from stepseal import Ledger
from stepseal.backend.resent import has_erased
from stepseal.cli.main import main
from stepseal.projections.store import erasing
from tests.retention.contents import holding
from tests.retention.test_erasure import SECRET, contents, three
from tests.sites import step


def test_the_usual_projection_is_cleaned_while_a_setting_names_another(tmp_path):
    with Ledger.open(tmp_path / "ledger") as ledger:
        audit_id = three(ledger)
        assert ledger.search(SECRET)
    with Ledger.open(tmp_path / "ledger", projection=tmp_path / "new") as ledger:
        assert ledger.erase([audit_id], reason="a leak")["erasures"][0]["status"] == "done"
    assert holding(tmp_path, SECRET) == []


def test_what_a_reader_of_the_archive_cached_goes_too(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("STEPSEAL_ARCHIVE", str(tmp_path / "archive"))
    with Ledger.open(tmp_path / "ledger") as ledger:
        audit_id = three(ledger)
        with pytest.raises(SystemExit, match="0"):
            main(["archive", "--once", "--ledger", str(tmp_path / "ledger")])
        with Ledger.open(tmp_path / "archive") as reader:
            assert reader.search(SECRET) and holding(tmp_path / "cache", SECRET)
        assert ledger.erase([audit_id], reason="a leak")["erasures"][0]["status"] == "done"
        assert holding(tmp_path, SECRET) == []
        with Ledger.open(tmp_path / "archive") as reader:
            assert contents(reader, "s") == ["before", "erased", "after"]
            assert ledger.erasures()[0]["status"] == reader.erasures()[0]["status"] == "done"


def test_unlabelled_steps_that_stay_in_a_shared_session_are_counted(embedded):
    embedded.log_steps([step("both", subject_id="ann"), step("both", subject_id="bob"), step("both"), step("free")])
    embedded.log_steps([step("own", subject_id="ann"), step("own")])
    result = embedded.erase(subject_id="ann", reason="asked", dry_run=True)
    assert (result["steps"], result["unlabelled"]) == (3, 1)


def test_an_address_in_metadata_is_traced_to_other_steps(embedded):
    model = {"model": "model-2024-08"}
    embedded.log_step(**step("own", subject_id="ann", metadata=model | {"email": "ann@example.org"}))
    embedded.log_steps([step("quoting", "wrote to ann@example.org"), step("free", metadata=model)])
    repeats = embedded.erase(subject_id="ann", reason="asked", dry_run=True)["repeats"]
    assert [each["session_id"] for each in repeats] == ["quoting"]


def test_a_conversation_that_speaks_during_its_erasure_is_protected_afterwards(embedded, monkeypatch):
    audit_id, backend, rewrite = three(embedded), embedded._service.backend, erasing.with_erasures

    def asked_meanwhile(*arguments):
        unpublished = rewrite(*arguments)
        has_erased(backend, "s")
        return unpublished

    monkeypatch.setattr(erasing, "with_erasures", asked_meanwhile)
    embedded.erase([audit_id], reason="a leak")
    embedded.log_step(**step("s", SECRET, metadata={"resent": True}))
    assert embedded.search(SECRET) == []
