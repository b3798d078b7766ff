"""Holds and retention."""

import os
import time
from datetime import timedelta

import pytest

from stepseal import InvalidInput, NotFound
from stepseal.backend import controls
from stepseal.core.errors import Held
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.retention import orders
from tests.retention.test_erasure import contents
from tests.sites import step


@pytest.mark.parametrize("named", [{"subject_id": "ann"}, {"session_id": "s"}, {"agent_id": "agent"}])
def test_a_hold_keeps_later_steps_too_until_it_is_released(embedded, named):
    hold = embedded.hold(**named, reason="a lawsuit")
    _, unlabelled = embedded.log_steps([step(subject_id="ann"), step()])
    embedded.log_step(**step("free", agent_id="other"))
    for what in ({"subject_id": "ann"}, {"session_id": "s"}, {"audit_ids": [unlabelled.audit_id]}):
        with pytest.raises(Held, match=hold["hold_id"]):
            embedded.erase(**what, reason="asked")
    embedded.set_retention(timedelta(microseconds=1))
    result = embedded.apply_retention()
    assert (result["sessions"], result["held"], contents(embedded, "s")) == (["free"], 2, ["text", "text"])

    assert embedded.release_hold(hold["hold_id"])["status"] == embedded.holds()[0]["status"] == "released"
    assert embedded.apply_retention()["steps"] == 2 and embedded.verify().ok


@pytest.mark.parametrize("by_retention", [False, True])
def test_a_hold_that_takes_the_number_first_wins_the_race(site, ledger, monkeypatch, by_retention):
    ledger.wait(ledger.log_steps([step("s"), step("free")]))
    ledger.set_retention("0.001s")
    seal = controls._seal

    def overtaken(*arguments):
        monkeypatch.setattr(controls, "_seal", seal)
        site.open().hold(session_id="s", reason="just in time")
        return seal(*arguments)

    monkeypatch.setattr(controls, "_seal", overtaken)
    if by_retention:
        assert ledger.apply_retention()["sessions"] == ["free"]
    else:
        with pytest.raises(Held):
            ledger.erase(session_id="s", reason="asked")
    assert contents(ledger, "s") == ["text"] and ledger.verify().ok


def test_retention_goes_by_the_logs_time_and_an_agents_own_period_comes_first(ledger):
    ledger.wait(ledger.log_steps([step("old"), step("kept", agent_id="archivist"), step("brief", agent_id="chat")]))
    time.sleep(0.01)
    assert ledger.apply_retention()["steps"] == 0
    ledger.set_retention("0.001s", agent_id="chat")
    ledger.log_step(**step("backdated", created_at="2001-01-01T00:00:00Z"))
    ledger.set_retention("395d")
    assert ledger.apply_retention(dry_run=True)["sessions"] == ["brief"] and contents(ledger, "brief") == ["text"]
    ledger.set_retention("395d", agent_id="archivist")
    ledger.set_retention(None, agent_id="chat")
    assert ledger.set_retention("0.001s")[1:] == [{"agent_id": "archivist", "keep_days": 395}]
    assert ledger.apply_retention()["sessions"] == ["backdated", "brief", "old"]
    assert ledger.erasures()[0]["retention"] and contents(ledger, "kept") == ["text"] and ledger.verify().ok


def test_retention_frees_the_disk(embedded):
    def size():
        return sum(each.stat().st_size for each in embedded._service.backend.folder.rglob("*") if each.is_file())

    embedded.log_steps(step(f"s{n}", os.urandom(2000).hex()) for n in range(2000))
    embedded.search("anything")
    before = size()
    embedded.set_retention("0.001s")
    embedded.apply_retention()
    assert size() < before / 5


def test_bad_input_is_refused(embedded):
    for period in ("395", "0d", "soon", "999999999w", timedelta(days=-1), 395):
        with pytest.raises(InvalidInput, match="395d"):
            embedded.set_retention(period)
    with pytest.raises(InvalidInput, match="say what to hold"):
        embedded.hold(reason="why")
    with pytest.raises(NotFound):
        embedded.release_hold("hold-1")


def reject(ledger, body):
    (receipt,) = ledger._service.backend.publisher.publish([Outgoing("lone", "x", body)])
    assert receipt.wait() == "rejected"


@pytest.mark.parametrize(("written", "subject"), [(b'"ann"', "ann"), (b"42", "42"), (rb'"jos\u00e9"', "josé")])
def test_a_rejected_record_is_held_and_erased_by_the_ids_in_its_body(embedded, written, subject):
    reject(embedded, b'{"session_id": "lone", "agent_id": "bot", "subject_id": %s}' % written)
    embedded.set_retention(timedelta(microseconds=1))
    for named in ({"subject_id": subject}, {"agent_id": "bot"}):
        hold = embedded.hold(**named, reason="a lawsuit")
        assert embedded.apply_retention()["held"] == 1
        with pytest.raises(Held):
            embedded.erase(subject_id=subject, reason="asked")
        embedded.release_hold(hold["hold_id"])
    assert embedded.erase(subject_id=subject[:-1], reason="asked")["rejected"] == 0
    assert embedded.erase(subject_id=subject, reason="asked")["rejected"] == 1


def test_a_hold_on_a_subject_keeps_the_record_of_who_read_its_data(embedded):
    for name in ("ann", "bob"):
        embedded.log_step(**step(name, subject_id=name))
        embedded.grant(subject_id=name, grantee="reader", operations=["replay"], purpose="review")
        embedded.as_actor("reader", purpose="review").replay_session(name)
    embedded.hold(subject_id="ann", reason="a lawsuit")
    embedded.set_retention(timedelta(microseconds=1))
    assert embedded.apply_retention()["access_records"] == 1
    assert [each["actor"] for each in embedded.access_log(subject_id="ann")] == ["reader"]


def test_a_hold_that_stops_an_erasure_halfway_says_so(embedded, monkeypatch):
    embedded.log_steps([step("s"), step("other"), step("s")])
    monkeypatch.setattr(orders, "_PIECE_BYTES", embedded._service.backend.log.keyring().max_step_bytes)
    seal = orders.seal

    def then_hold(*arguments):
        number = seal(*arguments)
        embedded.hold(session_id="s", reason="late")
        return number

    monkeypatch.setattr(orders, "seal", then_hold)
    with pytest.raises(Held, match="only a part was erased"):
        embedded.erase(session_id="s", reason="asked")
    assert contents(embedded, "s") == ["erased", "text"]


def test_retention_that_takes_several_records_runs_to_its_end_beside_a_hold(embedded, monkeypatch):
    embedded.log_steps([step("s"), step("kept"), step("s"), step("kept"), step("s")])
    monkeypatch.setattr(orders, "_PIECE_BYTES", embedded._service.backend.log.keyring().max_step_bytes)
    embedded.hold(session_id="kept", reason="a lawsuit")
    embedded.set_retention(timedelta(microseconds=1))
    assert [each["status"] for each in embedded.apply_retention()["erasures"]] == ["done"] * 3
    assert contents(embedded, "s") + contents(embedded, "kept") == ["erased"] * 3 + ["text"] * 2
