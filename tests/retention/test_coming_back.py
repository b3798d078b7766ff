"""Erased text does not come back by an import, a retried export, or the history of a conversation that goes on."""

import json
import sqlite3
from contextlib import closing

import httpx
import openai
import pytest

from stepseal import Ledger, RecordingTransport
from stepseal.producers.otlp.history import mark
from stepseal.producers.otlp.staging import Staging
from stepseal.server.intake import Intake
from tests.producers.importers.test_earlier import CASES
from tests.producers.models import ANSWER, model_server
from tests.producers.otlp.test_exporter import ask
from tests.producers.otlp.traces import agent, model, says
from tests.retention.contents import holding
from tests.server.running import running
from tests.sites import step

SECRET = "hunter2-qzx91"
WITH_SECRET = f"SELECT audit_id FROM steps WHERE concat(content, input, output, metadata) LIKE '%{SECRET}%'"


def erase_secret(ledger):
    assert ledger.erase([row["audit_id"] for row in ledger.query(WITH_SECRET)], reason="leak")["steps"]


def said(ledger, kind="observation"):
    rows = ledger.query("SELECT content FROM steps WHERE step_type = ? ORDER BY entry_index", [kind])
    return [row["content"] for row in rows]


@pytest.fixture
def load(embedded, tmp_path):
    def load(*records):
        (path := tmp_path / "input.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        report = embedded.import_file(path)
        assert report.problems == []
        return report

    return load


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def claude_code(*texts):
    return [
        {"type": each["role"], "uuid": f"u{at}", "parentUuid": None, "sessionId": "s", "message": each}
        for at, each in enumerate(chat(*texts))
    ]


def spans(*texts):
    messages = [says(each["role"], each["content"]) for each in chat(*texts)]

    def turn(at):
        attributes = {"gen_ai.operation.name": "chat", "session.id": "s"}
        attributes |= {"gen_ai.input.messages": json.dumps(messages[:at])}
        attributes |= {"gen_ai.output.messages": json.dumps(messages[at : at + 1])}
        times = {"start_time": at * 10**9, "end_time": at * 10**9 + 1}
        return {"trace_id": f"{at:032x}", "span_id": f"{at:016x}", "name": "chat", "attributes": attributes, **times}

    return [turn(at) for at in range(1, len(messages), 2)]


FILES = {
    "a run with an id": lambda *texts: [{"session_id": "s", "messages": chat(*texts)}],
    "a run whose fields change": lambda *texts: [{"session_id": "s", "turns": len(texts), "messages": chat(*texts)}],
    "a run with no id": lambda *texts: [{"messages": chat(*texts)}],
    "bare messages": chat,
    "events": lambda *texts: [step(content=text) for text in texts],
    "events with ids": lambda *texts: [step(content=text, step_id=f"n{at}") for at, text in enumerate(texts)],
    "Claude Code": claude_code,
    "OTLP": spans,
}


@pytest.mark.parametrize("form", FILES)
def test_a_file_that_is_imported_again_or_has_grown_adds_only_its_new_end(embedded, load, tmp_path, form):
    start = (f"I use {SECRET}", f"Never share {SECRET}")
    load(*FILES[form](*start))
    erase_secret(embedded)
    assert load(*FILES[form](*start)).sealed == 0
    load(*FILES[form](*start, "Why not?", "It is secret."))
    assert "Why not?" in said(embedded) and holding(tmp_path / "ledger", SECRET) == []


def test_a_file_with_only_a_later_trace_brings_no_history_back(embedded, load, tmp_path):
    first, second = spans(SECRET, "No.", "Why not?", "It is secret.")
    load(first)
    erase_secret(embedded)
    load(second)
    assert said(embedded) == ["Why not?"] and holding(tmp_path / "ledger", SECRET) == []


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_export_from_before_or_after_the_erasure_adds_nothing(embedded, tmp_path, suffix):
    embedded.log_steps([step(content=SECRET), step(content=SECRET, idempotency_key="k"), step()])
    embedded.export(before := tmp_path / f"before.{suffix}")
    erase_secret(embedded)
    embedded.export(after := tmp_path / f"after.{suffix}")
    assert [embedded.import_file(path).duplicate for path in (before, after)] == [3, 3]
    embedded.import_file(before, wait=False)
    assert holding(tmp_path / "ledger", SECRET) == []


@pytest.mark.parametrize("reread", [False, True])
def test_a_run_that_0_1_0_misread_does_not_come_back_in_the_new_reading(embedded, load, reread):
    case = CASES["Bedrock call"]
    embedded.log_steps(case["steps"])
    if reread:
        assert load(*case["records"]).moved_sessions
    for row in embedded.sessions():
        embedded.erase(session_id=row["session_id"], reason="asked")
    report = load(*case["records"])
    assert bool(report.left_out) != reread and embedded.query("FROM steps WHERE NOT erased") == []


def turn(trace, *texts):
    messages = [says(each["role"], each["content"]) for each in chat(*texts)]
    return [agent(trace=trace), model(2, [says("system", f"Key {SECRET}"), *messages[:-1]], messages[-1], trace=trace)]


@pytest.mark.parametrize("staging", ["kept", "lost"])
def test_a_server_takes_no_erased_text_from_a_retry_or_a_later_trace(ledger, site, staging):
    folder = site.folder / "spans"

    def export(*traces):
        service = site.open(staging=folder)._service
        with closing(Intake(service, 120)) as intake:
            for trace in traces:
                intake.add(service.as_actor("fleet", None), trace)

    first = turn(1, SECRET, f"Not {SECRET}")
    export(first)
    assert holding(folder, digest := mark("user", SECRET))
    erase_secret(site.open(staging=folder))
    assert holding(folder, SECRET, digest) == []
    if staging == "lost":
        for path in folder.iterdir():
            path.unlink()
    export(first, turn(2, SECRET, f"Not {SECRET}", "Why not?", "It is secret."))
    assert (said(ledger), said(ledger, "conclusion"), len(said(ledger, "note"))) == (["Why not?"], ["It is secret."], 1)
    assert ledger.query("FROM rejected") == [] and holding(folder, SECRET, digest) == []


def test_staging_gives_up_what_was_written_and_is_pending_while_older_spans_wait(embedded, tmp_path):
    def written_then_killed(_, steps):
        embedded.log_steps(steps)
        raise OSError

    folder, name = tmp_path / "ledger", embedded._service.backend.log.keyring().ledger[:8]
    for each in ("spans", "state"):
        (folder / each).mkdir()
    earlier = folder / "state" / f"otlp-{name}.sqlite"
    with closing(Staging(earlier)) as staging, pytest.raises(OSError):
        staging.add(turn(1, SECRET, "No."))
        staging.release(written_then_killed)
    with closing(sqlite3.connect(earlier)) as db:  # As 0.1.0 left deleted rows.
        db.executescript(f"PRAGMA secure_delete = OFF; CREATE TABLE t AS SELECT '{SECRET}'; DROP TABLE t")
    with closing(Staging(folder / "spans" / f"staged-{name}.sqlite")) as staging:
        staging.add(turn(2, SECRET, "No.", "Why?", "So.")[1:])
        embedded.erase(session_id="chat-1", reason="asked")
        assert holding(folder / "state", SECRET) == []
        assert "staged-" in embedded.erasures()[0]["pending"]["staging"]
        staging.add([agent(trace=2)])
        staging.release(lambda _, steps: embedded.log_steps(steps))
        assert embedded.erasures()[0]["status"] == "done" and holding(folder, SECRET) == []


def test_a_span_exporter_whose_key_may_only_write_brings_no_history_back(embedded, tmp_path):
    with running(embedded) as server, server.open("writer") as remote:
        history = ask(remote, f"Weather for {SECRET}?")
        erase_secret(embedded)
        ask(remote, "Sure?", history)
    assert said(embedded) == ["Sure?"] and holding(tmp_path / "ledger", SECRET) == []


@pytest.mark.parametrize("process", ["the same", "a new one", "a new one, through a server"])
def test_the_transport_stores_no_history_of_a_session_with_an_erased_step(embedded, tmp_path, process):
    def send(ledger, *texts):
        with ledger.session("s", "agent"):
            messages = [{"role": "system", "content": f"Key {SECRET}"}, *chat(*texts)]
            return client.chat.completions.create(model="m", messages=messages).choices[0].message.content

    with model_server() as provider, running(embedded) as server, Ledger.open(tmp_path / "ledger") as new:
        http = httpx.Client(transport=RecordingTransport())
        client = openai.OpenAI(api_key="sk-test-123", base_url=provider.url, http_client=http)
        send(embedded, SECRET)
        embedded.erase(session_id="s", reason="asked")
        with server.open("writer") as remote:
            later = {"the same": embedded, "a new one": new}.get(process, remote)
            assert send(later, SECRET, f"A reply with {SECRET}", "Why not?") == ANSWER
    (call,) = [each for each in embedded.replay_session("s").steps if each.step_type == "model_call"]
    assert "erased step" in call.metadata["left_out"] and said(embedded) == ["Why not?"]
    assert holding(tmp_path / "ledger", SECRET) == []
