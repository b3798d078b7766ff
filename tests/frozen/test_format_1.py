"""What format 1 stored must open in every later version. Never make these files again: add others beside them.

The archives hold their own private keys and a token, which protect nothing.
"""

import json
import tarfile
import uuid
from pathlib import Path

import pytest

from stepseal import ConsentRequired, Ledger, verify_evidence
from stepseal.core.ids import audit_id, keyed_step_id, positional_step_id
from stepseal.stream.sequencer import partition_of
from tests.sites import Site, step

HERE = Path(__file__).parent


def unpacked(name, folder):
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def check_opens_whole_and_grows(ledger, expected):
    trust = {"key": expected["key"], "checkpoint": expected["checkpoint"]}
    checked = ledger.verify(**trust)
    assert checked.ok and checked.complete_up_to
    trace = ledger.replay_session("loan-1")
    assert trace.chain_valid
    for found, stored in zip(trace.steps, expected["steps"], strict=True):
        assert found.to_dict().items() >= stored.items()
    assert sorted(row["kind"] for row in ledger.query("select kind from rejected")) == ["conflict", "rejected"]
    assert ledger.query("select floor from policy") == [{"floor": 660}]
    assert [row["step_number"] for row in ledger.search("floor")] == [4]
    assert ledger.decision(expected["escalation"])["approver"] == "approver-1"
    assert ledger.authenticate(expected["token"]).approvals() == []
    assert ledger.as_actor("underwriter", purpose="lending").replay_session("subject").steps[0].facts == {"score": 640}
    with pytest.raises(ConsentRequired):
        ledger.as_actor("other", purpose="lending").replay_session("subject")

    first = step("loan-1", "Application for $18,000", metadata={"score": 640}, idempotency_key="first")
    repeat = ledger.log_step(**first, created_at="2026-01-02T03:04:05+00:00")
    assert (repeat.wait(), repeat.audit_id) == ("duplicate", trace.steps[0].audit_id)
    assert ledger.replay(ledger.log_step(**step("loan-1")).audit_id).prev_hash == trace.steps[-1].hash
    assert ledger.verify(**trust).ok


@pytest.mark.parametrize("rebuilt", [False, True])
def test_an_embedded_ledger_opens(tmp_path, rebuilt):
    expected = unpacked("embedded", tmp_path)
    with Ledger.open(tmp_path / "ledger", create=False) as ledger:
        if rebuilt:
            ledger.rebuild()
        check_opens_whole_and_grows(ledger, expected)
        assert ledger.branches.query("lower", "select floor from policy") == [{"floor": 600}]


@pytest.mark.kafka
def test_a_kafka_backup_restores_and_a_spool_is_delivered(broker, tmp_path, cli):
    expected = unpacked("kafka", tmp_path)
    name = f"t{uuid.uuid4().hex[:12]}"
    (tmp_path / "spool").rename(tmp_path / f"{name}.steps")  # A spool has a folder for each topic.
    folders = {each: tmp_path / each for each in ("keys", "projection", "state")}
    with Site(f"kafka://{broker}/{name}", tmp_path, spool=tmp_path, **folders) as site:
        for command in (["restore", tmp_path / "ledger.backup"], ["init", "--resume"]):
            result = cli(*command, at=site)
            assert result.code == 0, result.err
        site.seal_in_threads()
        ledger = site.open()
        check_opens_whole_and_grows(ledger, expected)
        assert ledger.replay_session("spooled").steps[0].content == "Kept through an outage"


def test_an_evidence_file_verifies():
    check = verify_evidence((HERE / "evidence.json").read_bytes(), (HERE / "key.txt").read_text().strip())
    assert (check.ok, check.complete, check.withheld) == (True, True, [2])
    assert [decision["attributed"] for decision in check.decisions] == [True]


def test_ids_are_derived_as_the_format_says():
    """The archives have only plain session ids and steps with ids of their own. These values follow docs/format.md."""
    session = "prêt-審査?>"
    assert keyed_step_id(session, "first") == "28e2fb2f310792d80d9d2e82ba228bac"
    assert audit_id(session, "step") == "step.cHLDqnQt5a-p5p-7Pz4"
    ledger = "e36e28a606c7ffddbb490b567a6656ec"
    assert positional_step_id(ledger, 2, 7, 1767323045000) == "43a8ca733fed4ee97ed05c3861ca8593"
    assert [partition_of(session, count) for count in (4, 7, 4096)] == [2, 0, 642]
