from contextlib import closing
from types import SimpleNamespace

import pytest

from stepseal.core.errors import LogUnavailable
from stepseal.producers.otlp.staging import Staging
from tests.producers.otlp.traces import CONTENTS, TURN, agent, tool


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


def test_a_step_that_is_too_large_is_recorded_as_an_error_beside_the_others(staging):
    staging.add([agent(), tool(2, result="x" * 2**24)])
    call, error = released(staging)
    assert call == 'find({"q": 1})' and "the limit is 16 MiB" in error
