import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from stepseal.producers.importers.formats import Options
from stepseal.producers.importers.load import import_file

CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"q": "é"}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": "u"}],
    },
    {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Error: no index"},
    {"role": "assistant", "content": "I can't tell."},
]
TYPES = ["observation", "observation", "reasoning", "tool_call", "tool_result", "conclusion"]


def test_a_transcript_becomes_one_session_with_its_calls_results_and_outcome(read):
    result = read([{"messages": CHAT, "reward": 1.0, "model": "m", "trial": 2}])
    _, asked, _, call, answer, _, end = result.steps
    assert result.types == [*TYPES, "session_end"]
    assert asked["metadata"] == {"role": "user", "parts": [{"type": "image_url", "image_url": "u"}]}
    assert (call["content"], call["input"], call["provenance"]) == (
        'find({"q": "é"})',
        {"q": "é"},
        {"model_id": "m"},
    )
    assert (answer["name"], answer["tool_call_id"], answer["error"]) == ("find", "c1", "Error: no index")
    assert end["metadata"] == {"outcome": "success", "reward": 1.0, "model": "m", "trial": 2}


def test_a_list_a_wrapper_and_a_message_a_line_are_the_same_session(read):
    assert read(json.dumps(CHAT)).ids == read(CHAT).ids == read([{"messages": CHAT}]).ids == read([CHAT, []]).ids


def test_runs_that_share_an_id_or_all_their_content_are_separate_sessions(read):
    runs = [{"id": 1, "messages": CHAT}, {"id": 1, "messages": CHAT}, {"id": 1, "messages": CHAT[:2]}]
    assert len({session for session, _ in read(runs).ids}) == 3


def test_a_named_conversation_that_grew_keeps_the_ids_of_its_start(read):
    short, long = (read([{"session_id": "s", "messages": each}]) for each in (CHAT[:4], CHAT))
    assert long.ids[:-1] == short.ids and long.ids[0][0] == "s"


def test_a_transcript_of_lines_with_a_bad_one_waits_until_it_is_mended(read):
    result = read("\n".join([json.dumps(CHAT[0]), "{oops", json.dumps(CHAT[1])]))
    assert result.steps == [] and [problem.line for problem in result.problems] == [2, None]


def test_anthropic_bodies_keep_thinking_tokens_and_failed_results(read):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "sig"}
    use = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    failed = {
        "type": "tool_result",
        "tool_use_id": "t",
        "is_error": True,
        "content": [{"type": "text", "text": "no"}],
    }
    request = {
        "system": "Be brief.",
        "messages": [{"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [failed]}],
    }
    blocks = [{"type": "redacted_thinking", "data": "xyz"}, {"type": "text", "text": "Sorry."}]
    response = {
        "role": "assistant",
        "content": blocks,
        "model": "m",
        "usage": {"input_tokens": 9, "output_tokens": 2},
    }
    result = read([{"request": request, "response": response}])
    assert result.types == ["observation", "reasoning", "tool_call", "tool_result", "reasoning", "conclusion"]
    assert (result.steps[1]["content"], result.steps[1]["metadata"]["signature"]) == ("Hmm.", "sig")
    assert (result.steps[3]["name"], result.steps[3]["error"]) == ("find", "no")
    assert result.steps[4]["metadata"]["data"] == "xyz"
    assert result.steps[4]["metrics"] == {"input_tokens": 9, "output_tokens": 2}


def test_responses_api_items_are_calls_and_results(read):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go"}]},
        {"type": "function_call", "id": "fc", "call_id": "c", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "found"},
    ]
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done"}]}]
    steps = read([{"request": {"input": items}, "response": {"output": output}}]).steps
    assert [(step["content"], step.get("tool_call_id")) for step in steps] == [
        ("Go", None),
        ("find()", "c"),
        ("found", "c"),
        ("Done", None),
    ]


def test_atif_steps_keep_their_reasoning_times_and_results(read):
    step = {
        "step_id": 1,
        "source": "agent",
        "timestamp": "2026-03-02T09:00:00Z",
        "message": "On it.",
        "reasoning_content": "Search first.",
        "tool_calls": [{"tool_call_id": "c", "function_name": "find", "arguments": {"q": 1}}],
        "observation": {"results": [{"content": "found"}]},
        "metrics": {"prompt_tokens": 5},
    }
    run = {"schema_version": "ATIF-v1.6", "session_id": "x", "agent": {"name": "bot"}, "steps": [step]}
    steps = read([run]).steps
    assert [each["content"] for each in steps] == ["Search first.", "On it.", 'find({"q": 1})', "found"]
    assert (steps[3]["tool_call_id"], steps[3]["agent_id"], steps[3]["created_at"].hour) == ("c", "bot", 9)
    assert steps[0]["metrics"] == {"input_tokens": 5}
    assert "only ATIF 1.x" in read([run | {"schema_version": "ATIF-v2.0"}]).problems[0].reason


WORDS = [
    "role", "content", "type", "messages", "tool_calls", "function", "name", "id", "text", "tool", "user",
    "assistant", "tool_result", "usage", "request", "response", "choices", "message", "output", "steps",
    "schema_version", "observation", "results", "session_id", "event", "step_type", "tool_call", "metadata",
    "timestamp", "reasoning", "thinking", "reward", "parts", "resourceSpans", "attributes", "span_id",
]  # fmt: skip
JSON = st.recursive(
    st.sampled_from([*WORDS, None, True, 0, 1.5, "", "\ud800", "f({})"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=12,
)
SHAPES = [
    {},
    {"role": "assistant"},
    {"role": "tool"},
    {"messages": CHAT},
    {"session_id": "s", "event": "tool_call", "detail": "f()"},
    {"session_id": "s", "role": "user"},
    {"schema_version": "ATIF-v1.0", "steps": [{"source": "agent"}]},
    dict.fromkeys(["session_id", "step_id", "audit_id", "step_number", "hash"], "s"),
]


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(SHAPES), st.dictionaries(st.sampled_from(WORDS), JSON, max_size=4))
def test_any_record_gives_steps_or_a_problem_and_its_neighbour_is_read(tmp_path, shape, fields):
    good = {"session_id": "s", "step_type": "note", "content": 1}
    (tmp_path / "input").write_text(f"{json.dumps(shape | fields)}\n{json.dumps(good)}\n")
    report = import_file(None, str(tmp_path / "input"), Options())
    assert report.steps >= 1 and all(problem.line != 2 for problem in report.problems)


@pytest.mark.parametrize(
    "saved",
    [
        "Role,Message\nUser,hi\nAssistant,hello\n",
        [{"messages": [{"role": "user", "text": "hi"}, {"role": "assistant", "text": "hello"}]}],
    ],
)
def test_a_transcripts_text_is_found_under_its_other_names(read, saved):
    steps = read(saved).steps
    assert [(step["step_type"], step["content"]) for step in steps] == [("observation", "hi"), ("conclusion", "hello")]


@pytest.mark.parametrize("wrap", [lambda message: {"messages": [message]}, dict])
def test_an_ambiguous_date_in_a_transcript_is_reported_and_not_replaced(read, wrap):
    saved = [wrap({"role": "user", "content": "hi", "timestamp": "01/02/2026 10:00"})]
    assert read(saved).steps == [] and "--date-order" in read(saved).problems[0].reason
    assert read(saved, date_order="dmy").steps[0]["created_at"].month == 2


def test_an_atif_step_that_acts_is_no_conclusion(read):
    acts = {"source": "agent", "message": "ls", "observation": {"results": [{"content": "a.txt"}]}}
    assert read([{"schema_version": "ATIF-v1.4", "steps": [acts]}]).types == ["reasoning", "tool_result"]


def test_a_runs_subject_is_on_every_step_so_that_consent_applies(read):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    steps = read([{"customer": 7, "purpose": "care", "messages": messages}], sources={"subject_id": "customer"}).steps
    assert [(step["subject_id"], step["purpose"]) for step in steps] == [("7", "care")] * 2


def test_an_array_of_langchains_own_dumps_is_one_run(read):
    said = [("system", {}), ("human", {}), ("ai", {"tool_calls": [{"name": "t"}]}), ("tool", {}), ("ai", {})]
    found = read(json.dumps([{"type": kind, "content": kind, "additional_kwargs": {}, **more} for kind, more in said]))
    assert found.types == ["observation", "observation", "reasoning", "tool_call", "tool_result", "conclusion"]


@pytest.mark.parametrize(
    "body",
    [
        {"model": "m", "input": [{"role": "user", "content": "Go"}]},
        {"request": {"input": "Go"}, "response": {"object": "response", "output": []}},
        {"contents": [{"parts": [{"text": "Go"}]}]},
    ],
)
def test_a_request_body_is_a_run(read, body):
    assert [(step["content"], step["metadata"]["role"]) for step in read([body]).steps] == [("Go", "user")]


def test_a_log_or_an_embedding_request_with_an_input_is_no_run(read):
    line = {"session_id": "s", "event": "llm", "model": "m", "input": [{"role": "user", "content": "Go"}]}
    assert read([line]).findings.formats == ["event log"]
    assert read([{"model": "m", "input": "Go"}]).steps == []


def test_a_failed_span_from_the_console_exporter_is_a_span_and_no_list_of_events(read):
    tracer = TracerProvider().get_tracer("test")
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}
    with pytest.raises(ValueError, match="No"), tracer.start_as_current_span("refund", attributes=attributes) as span:
        raise ValueError("No")
    found = read(span.to_json())
    assert (found.types, found.problems) == (["tool_call", "tool_result"], [])
