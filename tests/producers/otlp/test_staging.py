import re
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from stepseal.core.errors import InvalidInput, LogUnavailable
from stepseal.producers.otlp.backlog import Backlog, backlog, earlier_files, staging_file
from stepseal.producers.otlp.staging import Staging
from stepseal.settings import Settings
from tests.producers.otlp.traces import CONTENTS, TURN, agent, calls, model, records, says, tool


@pytest.fixture
def clock():
    return SimpleNamespace(now=1000.0)


@pytest.fixture
def staging(tmp_path, clock):
    with closing(Staging(tmp_path / "otlp.sqlite", timeout_s=10, clock=lambda: clock.now)) as staging:
        yield staging


def released(staging, field="content"):
    steps = []
    staging.release(lambda writer, batch: steps.extend(batch))
    return [step[field] for step in steps]


def test_spans_wait_for_their_root_across_a_restart(staging, tmp_path, clock):
    staging.add(TURN)
    assert released(staging) == []
    with closing(Staging(tmp_path / "otlp.sqlite", clock=lambda: clock.now)) as restarted:
        restarted.add([agent()])
        assert released(restarted, "session_id") == ["chat-1"] * 5


def test_a_trace_without_a_root_is_released_once_it_has_been_quiet(staging, clock):
    for each in TURN:
        staging.add([each])
        clock.now += 9
        assert released(staging) == []
    clock.now += 1
    assert released(staging) == CONTENTS


def test_a_trace_that_is_never_quiet_is_released_in_the_end(staging, clock):
    for number in range(2, 14):
        assert released(staging) == []
        staging.add([tool(number, f"c{number}")])
        clock.now += 9
    assert len(released(staging)) == 24


def test_a_late_span_is_appended_at_once_and_a_retried_export_adds_nothing(staging):
    staging.add([agent(), *TURN, *TURN])
    assert released(staging) == CONTENTS
    staging.add([agent(), *TURN])
    assert released(staging) == []
    staging.add([tool(9, "c9")])
    assert released(staging, "session_id") == ["chat-1"] * 2


def test_a_failed_write_gets_the_same_steps_again_and_holds_up_no_other_writer(staging):
    offered = {}

    def write(writer, steps):
        offered[writer] = steps
        if writer == "a":
            raise LogUnavailable("down")

    for writer in "ab":
        staging.add([agent(), *TURN], writer)
    with pytest.raises(LogUnavailable, match="down"):
        staging.release(write)
    assert [step["content"] for step in offered["b"]] == CONTENTS
    again = []
    assert staging.release(lambda *handed: again.append(handed)) == 5
    assert again == [("a", offered["a"])]


def test_another_writers_root_neither_releases_nor_names_a_trace(staging):
    staging.add(TURN, "a")
    staging.add([agent(session="theirs")], "b")
    assert released(staging) == []


def test_a_full_staging_refuses_spans_until_a_release_has_emptied_it(tmp_path):
    with closing(Staging(tmp_path / "otlp.sqlite", max_bytes=100)) as staging:
        staging.add(TURN)
        with pytest.raises(LogUnavailable, match="try again"):
            staging.add([agent()])
        assert released(staging) == CONTENTS
        staging.add([agent()])


def test_a_step_that_the_ledger_refuses_is_recorded_as_an_error_in_its_place(staging):
    written = []

    def write(writer, steps):
        if any(step["content"] == "poison" for step in steps):
            raise InvalidInput("too large")
        written.extend(step["content"] for step in steps)

    staging.add([agent(), tool(2, result="poison"), tool(3, "c2")])
    staging.release(write)
    assert written == [CONTENTS[2], "a tool_result step could not be recorded: too large", *CONTENTS[2:4]]


def test_a_trace_that_cannot_be_read_is_kept_as_errors_and_blocks_nothing(staging, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stepseal.producers.otlp.transcript.tool_call", lambda span: 1 / 0)
        staging.add([agent(stepseal__subject_id="ann"), tool(2, api_key="secret")])
        kept = released(staging, "input")
    assert kept[1]["attributes"]["gen_ai.tool.call.result"] == "found" and "secret" not in str(kept)
    staging.add([agent(trace=2), tool(2, trace=2)])
    assert released(staging) == CONTENTS[2:4]


def test_the_backlog_shows_what_waits_and_why_until_it_is_written(staging, tmp_path, clock):
    def down(writer, steps):
        raise LogUnavailable("the broker is down")

    clock.now = time.time() - 90
    staging.add([agent(), *TURN, tool(2, trace=2)])
    with pytest.raises(LogUnavailable):
        staging.release(down)
    stuck = backlog(tmp_path / "otlp.sqlite")
    assert (stuck.spans, stuck.reason, stuck.stuck_s >= 90, stuck.bytes > 0) == (1, "the broker is down", True, True)
    clock.now += 10
    released(staging)
    assert backlog(tmp_path / "otlp.sqlite") == Backlog()
    assert backlog(tmp_path / "absent.sqlite") is None
    assert not any(b"Be brief." in path.read_bytes() for path in tmp_path.iterdir())


def test_a_writer_that_sends_log_records_has_its_whole_traces_wait_for_them(staging, clock):
    staging.add(records(9, ("gen_ai.user.message", {"content": "Earlier"}), trace=2))
    staging.add([agent(), model(2)])
    assert released(staging) == []
    clock.now += 5
    staging.add(records(2, ("gen_ai.choice", {"message": {"content": "Here."}})))
    clock.now += 5
    assert sorted(released(staging)) == ["Earlier", "Here."]


def test_spans_are_staged_outside_the_folders_that_may_be_deleted(tmp_path, monkeypatch):
    for kind in ("cache", "data"):
        monkeypatch.setattr(f"stepseal.producers.otlp.backlog.user_{kind}_path", lambda _, kind=kind: tmp_path / kind)
    settings = Settings(state=tmp_path / "state")
    earlier = {tmp_path / folder / "otlp-ab.sqlite" for folder in ("state", "cache/ab/state")}
    for path in earlier:
        path.parent.mkdir(parents=True)
        path.touch()
    assert staging_file(settings, None, "ab").parent == tmp_path / "data/ab/spans"
    assert set(earlier_files(settings, None, "ab")) == earlier


def test_spans_are_redacted_before_they_are_on_disk_or_in_a_key(tmp_path):
    def steps(secret):
        asked = [says("user", f"Hi,\n{secret}")]
        call = model(2, asked, calls(), error=f"bad {secret}", note=[secret])
        call.events = [("exception", {"exception.message": secret})]
        spans = [agent(session="ann-1", stepseal__subject_id="ann-1"), call, tool(3, result=secret), tool(4, "c2")]
        with closing(Staging(tmp_path / secret, redact=lambda text: re.sub(r"\bann-\d", '"x"', text))) as staging:
            staging.add(spans)
            assert not any(secret.encode() in path.read_bytes() for path in tmp_path.iterdir())
            return list(staging.drain())

    first = steps("ann-7")
    assert first == steps("ann-8")
    assert (first[0]["content"], first[0]["session_id"], first[0]["subject_id"]) == ('Hi,\n"x"', "ann-1", "ann-1")
    assert [step["metadata"].get("redacted") for step in first] == [True] * 4 + [None] * 2
