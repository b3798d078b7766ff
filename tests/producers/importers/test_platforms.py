"""Langfuse's traces and Inspect's logs."""

import re

import pytest

CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "track", "arguments": '{"n": 17}'}}]}
ASKED = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Where?"}]
HISTORY = [*ASKED, CALL, {"role": "tool", "tool_call_id": "c", "content": "In the van"}]
ANSWER = {"role": "assistant", "content": "Today."}


def observation(second, kind, trace="t", **fields):
    start = f"2026-03-01T10:00:{second:02}Z"
    return {"id": f"o{second}", "traceId": trace, "type": kind, "startTime": start, "sessionId": "s", **fields}


USAGE = {"input": 20, "input_cache_read": 80, "output": 4, "output_reasoning": 5, "total": 109}
OBSERVATIONS = [
    observation(3, "GENERATION", input={"messages": HISTORY}, output=ANSWER, usageDetails={"input": 7}),
    observation(2, "TOOL", name="track", input={"n": 17}, output="In the van"),
    observation(1, "GENERATION", input=ASKED, output=CALL, usageDetails=USAGE, model="m"),
]
STORY = [
    ("observation", "Be kind"),
    ("observation", "Where?"),
    ("tool_call", 'track({"n": 17})'),
    ("tool_result", "In the van"),
    ("conclusion", "Today."),
]


def story(found):
    return [(step["step_type"], step["content"]) for step in found.steps if "bookkeeping" not in step["metadata"]]


def snake(fields):
    return {re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name): value for name, value in fields.items()}


TRACE = {"id": "t", "timestamp": "2026-03-01T10:00:00Z", "name": "shop"}


@pytest.mark.parametrize(
    "records",
    [
        [{"trace": TRACE, "observations": OBSERVATIONS}],
        [TRACE | {"observations": OBSERVATIONS}],
        [{"data": OBSERVATIONS, "meta": {"page": 1}}],
        list(map(snake, OBSERVATIONS)),
        [OBSERVATIONS[0], OBSERVATIONS[2]],
    ],
    ids=["download", "trace", "page", "export", "no tool observation"],
)
def test_a_langfuse_trace_tells_each_thing_once(read, records):
    found = read(records)
    assert (story(found), found.problems, {step["session_id"] for step in found.steps}) == (STORY, [], {"s"})
    assert [step["metrics"] for step in found.steps if "metrics" in step] == [
        {"input_tokens": 100, "output_tokens": 9, "cache_read_tokens": 80, "reasoning_tokens": 5},
        {"input_tokens": 7},
    ]


def test_a_later_trace_of_a_session_adds_its_own_turn_and_keeps_a_refused_prompt(read):
    given = [*HISTORY, ANSWER, {"role": "user", "content": "Sure?"}]
    later = observation(9, "GENERATION", "t2", input=given, level="ERROR", statusMessage="429")
    found = read([later, *OBSERVATIONS])
    assert story(found) == [*STORY, ("observation", "Be kind"), ("observation", "Sure?"), ("error", "429")]
    assert found.ids[-3:] == read([later]).ids


def test_a_trace_without_observations_and_an_event_are_kept(read):
    found = read([TRACE | {"htmlPath": "/t", "input": "Where?", "output": "Today."}, observation(1, "EVENT", name="x")])
    assert story(found) == [("observation", "Where?"), ("conclusion", "Today.")]
    assert [step["metadata"].get("bookkeeping") for step in found.steps] == ["trace", None, "event", None]


def test_an_inspect_sample_has_its_tokens_score_attachments_and_a_sub_agents_calls(read):
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": "track", "arguments": {"n": 17}}]}
    failed = {"event": "tool", "id": "x", "function": "rm", "arguments": {}, "result": "", "error": {"message": "No"}}
    sample = {
        "id": 1,
        "messages": [*ASKED, call, HISTORY[3] | {"content": "attachment://a"}, ANSWER],
        "attachments": {"a": "In the van"},
        "events": [{"event": "model"}, {"event": "tool", "id": "c"}, failed],
        "model_usage": {"m": {"input_tokens": 20, "input_tokens_cache_read": 80}},
        "scores": {"match": {"value": "C"}},
    }
    log = {"version": 2, "status": "success", "eval": {"task": "shop", "model": "m"}}
    found = read([log | {"samples": [sample | {"epoch": 1}, sample | {"epoch": 2}]}])
    ending = [("model_call", "m"), ("evaluation", "C"), ("session_end", "success")]
    assert story(found) == [*STORY[:4], ("tool_call", "rm()"), ("tool_result", ""), STORY[4], *ending] * 2
    assert len({step["session_id"] for step in found.steps}) == 2
    assert [step["metrics"]["input_tokens"] for step in found.steps if "metrics" in step] == [100, 100]
    assert found.findings.left_out == {"model event": 2, "tool event": 2}
    bomb = {"attachments": {"a": "x" * 10_000}, "messages": ["attachment://a"] * 1000}
    assert "repeated more than" in read([log | {"samples": [bomb]}]).problems[0].reason
    assert "no samples" in read([log]).problems[0].reason
