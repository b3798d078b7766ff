"""The setting `redact`, on each route that writes."""

import json
import re

import pytest

from stepseal import ConfigurationError, Ledger
from tests.server.running import running
from tests.sites import step

KEY = "sk-proj-" + "Made0up" * 6


def without_addresses(text):
    return re.sub(r"\w+@\w+\.test", "<address>", text)


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_every_text_is_redacted_and_the_step_says_so(site, capsys):
    ledger = site.open(redact="secrets", echo=True)
    fields = {"input": {KEY: [KEY, 1.5]}, "error": f"bad key {KEY}.", "metadata": {"k": KEY}, "name": KEY}
    ledger.log_steps([step("s", f"use {KEY} now", **fields), step("s", "plain")])
    first, second = ledger.replay_session("s").steps
    assert (first.content, first.input) == ("use [redacted] now", {"[redacted]": ["[redacted]", 1.5]})
    assert (first.metadata, second.metadata) == ({"k": "[redacted]", "redacted": True}, {})
    assert KEY not in first.body.decode() + capsys.readouterr().err


def test_without_the_setting_text_is_kept_exactly(embedded):
    assert embedded.replay(embedded.log_step(**step("s", KEY)).audit_id).content == KEY


def test_a_function_sees_no_ids_and_a_retry_is_still_a_duplicate(tmp_path):
    with Ledger.open(tmp_path, redact=without_addresses) as ledger:
        sent = step("a@b.test", {"a@b.test": 1, "c@d.test": 2}, subject_id="a@b.test", idempotency_key="k")
        assert [ledger.log_step(**sent).wait() for _ in range(2)] == ["sealed", "duplicate"]
        (kept,) = ledger.replay_session("a@b.test").steps
    assert (kept.subject_id, kept.content) == ("a@b.test", {"<address>": 1, "<address>'1": 2})


@pytest.mark.parametrize("redact", [lambda text: 1 / 0, lambda text: None])
def test_a_function_that_fails_stores_nothing(tmp_path, redact):
    with Ledger.open(tmp_path, redact=redact) as ledger, pytest.raises(ConfigurationError, match="`redact` function"):
        ledger.log_step(**step("s", KEY))
    assert KEY.encode() not in stored(tmp_path)


def test_a_misspelt_setting_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSEAL_REDACT", "secret")
    with pytest.raises(ConfigurationError, match="redact: .*'secrets'"):
        Ledger.open(tmp_path)


def test_no_route_leaves_a_secret_in_the_ledgers_folder(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("STEPSEAL_REDACT", "secrets")
    folder, file = tmp_path / "ledger", tmp_path / "steps.jsonl"
    file.write_text(json.dumps(step("imported", KEY)))
    with Ledger.open(folder) as ledger, running(ledger) as server:
        asked = ledger.as_actor("ann").log_step(**step("actor", KEY, step_type="escalation"))
        body = json.dumps(step("http", [KEY, 0])).replace("0]", "1.10, 1e400]")
        assert server.call("writer", "POST", "/v1/steps", content=body).is_success
        assert ledger.import_file(file).sealed == 1
        approver = ledger.authenticate(server.token("approver"))
        assert approver.decide(asked.audit_id, "reject", reason=KEY)["reason"] == "[redacted]"
        assert server.call("writer", "GET", f"/v1/sessions/{KEY}").status_code == 403
        ledger.branches.create("trial")
        with ledger.branches.use("trial"):
            ledger.log_step(**step("branch", KEY))
        with Ledger.open(folder, branch="trial") as branch:
            branch.log_step(**step("branch", KEY))
            assert [each.content for each in branch.replay_session("branch").steps] == ["[redacted]"] * 2

        rows = ledger.query("SELECT attested_by FROM steps WHERE session_id IN ('actor', 'http') AND step_number = 1")
        assert {row["attested_by"] for row in rows} == {"ann", "writer"}
        assert b'["[redacted]",1.10,1e400]' in ledger.replay_session("http").steps[0].body
        assert ledger.verify().ok
    assert KEY.encode() not in stored(folder)
