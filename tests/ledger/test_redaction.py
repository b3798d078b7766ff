"""The setting `redact`, on each route that writes."""

import json
import re
from contextlib import nullcontext
from hashlib import sha256

import httpx
import pytest

from stepseal import ConfigurationError, Divergence, Ledger, RecordingTransport, recorded
from tests.server.running import running
from tests.server.test_mcp_tools import client_of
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
        assert "audit_id" in client_of(ledger)("log_reasoning_step", session_id="mcp", content=KEY)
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


@recorded
def look_up(token):
    return {"token": token}


def talk(ledger, secret):
    """The model spells the secret back, three characters at a time."""
    events = [{"choices": [{"index": 0, "delta": {"content": secret[at : at + 3]}}]} for at in range(0, len(secret), 3)]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    model = httpx.MockTransport(
        lambda _: httpx.Response(200, text=stream, headers={"content-type": "text/event-stream"})
    )
    with ledger.session("s", "a"), httpx.Client(transport=RecordingTransport(model)) as http:
        said = [{"role": "user", "content": look_up(look_up(secret)["token"])["token"]}]
        for more in ([], [{"role": "user", "content": secret}]):
            reply = http.post("http://model.invalid/v1/chat/completions", json={"messages": said + more}).text
    return "".join(re.findall(r'"content": ?"(.*?)"', reply))


@pytest.mark.parametrize(("redact", "secret"), [("secrets", KEY), (without_addresses, "ann@bank.test")])
def test_a_redacted_session_reruns_and_its_streams_hold_no_pieces(tmp_path, redact, secret):
    with Ledger.open(tmp_path, redact=redact) as ledger:
        assert talk(ledger, secret) == secret
        with ledger.rerun("s") as run:
            assert talk(ledger, secret) in ("[redacted]", "<address>")
        assert run.unused == []
        with pytest.raises(Divergence), ledger.rerun("s"):
            talk(ledger, f"other {secret}")
    assert secret.encode() not in stored(tmp_path)
    with Ledger.open(tmp_path) as ledger:
        hint = pytest.raises(Divergence, match="the same `redact`") if callable(redact) else nullcontext()
        with hint, ledger.rerun("s"):
            talk(ledger, secret)


def test_a_summary_that_is_cut_short_keeps_no_half_of_a_secret(tmp_path):
    with Ledger.open(tmp_path, redact="secrets") as ledger, running(ledger) as server:
        with server.open("writer") as remote, remote.session("s", "a"):
            look_up("word " * 195 + "ghp_" + "Made0up" * 6)
        assert not any(b"Made0" in each.body for each in ledger.replay_session("s").steps)


def test_an_uploads_hash_does_not_confirm_a_secret(tmp_path):
    http = httpx.Client(transport=RecordingTransport(httpx.MockTransport(lambda _: httpx.Response(200))))
    with Ledger.open(tmp_path, redact="secrets") as ledger, http, ledger.session("s", "a"):
        http.post("http://model.invalid/v1/files", content=b"\xff " + KEY.encode())
        assert ledger.replay_session("s").steps[0].input["body"]["sha256"] == sha256(b"\xff [redacted]").hexdigest()


@pytest.mark.parametrize(
    ("event", "as_array"),
    [
        (lambda piece: {"choices": [{"delta": {"refusal": piece}}]}, False),
        (lambda piece: {"choices": [{"delta": {"tool_calls": [{"index": 0, "custom": {"input": piece}}]}}]}, False),
        (lambda piece: {"candidates": [{"content": {"parts": [{"text": piece}]}}]}, True),
    ],
)
def test_no_kind_of_streamed_text_keeps_a_secret_in_pieces(tmp_path, event, as_array):
    events = [event("ghp_Made0up"), *[event("Made0up")] * 5]
    text = json.dumps(events) if as_array else "".join(f"data: {json.dumps(each)}\n\n" for each in events)
    model = httpx.MockTransport(lambda _: httpx.Response(200, text=text))
    with Ledger.open(tmp_path, redact="secrets") as ledger, httpx.Client(transport=RecordingTransport(model)) as http:
        with ledger.session("s", "a"):
            http.post("http://model.invalid/v1/chat/completions")
        assert ledger.replay_session("s").steps[1].metadata["redacted"]
    assert b"Made0up" not in stored(tmp_path)
