import json
from collections import Counter, defaultdict
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepseal.producers.otlp.history import History
from stepseal.producers.otlp.mapping import TraceMemory, trace_steps
from stepseal.producers.otlp.spans import read_spans
from stepseal.producers.publishers.outgoing import prepare
from tests.producers.otlp.traces import ASK, CONTENTS, TURN, agent, calls, model, records, returns, says, span, tool


def steps_of(*releases, recall=None):
    memories, histories = defaultdict(TraceMemory), defaultdict(History)
    steps = [
        step
        for spans in releases
        for step in trace_steps(spans, memories[spans[0].trace_id], histories.__getitem__, recall)
    ]
    assert len({prepare(step)[:2] for step in steps}) == len(steps)
    return steps


def contents(steps):
    return [step["content"] for step in steps]


def tokens(steps):
    return sum(step.get("metrics", {}).get("input_tokens", 0) for step in steps)


def test_a_turn_is_recorded_once_in_start_order_in_its_roots_session():
    steps = steps_of([*reversed(TURN), agent()])
    assert contents(steps) == CONTENTS
    assert [step["step_type"] for step in steps[2:]] == ["tool_call", "tool_result", "conclusion"]
    assert {(step["session_id"], step["agent_id"]) for step in steps} == {("chat-1", "helper")}


@pytest.mark.parametrize(
    "spans", [[agent(stepseal__subject_id=7), *TURN], [agent(), TURN[0], tool(3, stepseal__subject_id=7), TURN[2]]]
)
def test_a_subject_named_on_one_span_labels_every_step_of_its_trace(spans):
    assert [step.get("subject_id") for step in steps_of(spans)] == ["7"] * len(CONTENTS)


def test_without_a_conversation_id_the_trace_is_the_session():
    assert {step["session_id"] for step in steps_of(TURN)} == {f"{1:032x}"}


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_late_spans_in_any_order_repeat_no_step_and_no_token(order):
    steps = steps_of([agent()], *([TURN[index]] for index in order))
    said = [step["content"] for step in steps if step["step_type"] != "model_call"]
    assert Counter(said) == Counter(CONTENTS)
    assert tokens(steps) == 20 and {step["session_id"] for step in steps} == {"chat-1"}


def test_the_next_turn_adds_only_what_is_new_even_if_it_repeats_words():
    history = [*ASK, calls(), returns(), says("assistant", "Here."), says("user", "Where?")]
    second = [agent(trace=2), model(2, history, calls(), trace=2), tool(3, trace=2)]
    assert contents(steps_of([agent(), *TURN], second)) == [*CONTENTS, *CONTENTS[1:4]]


def test_a_repeated_message_is_recorded_when_no_history_is_sent():
    turns = [[agent(trace=n), model(2, ASK, says("assistant", "Here."), trace=n)] for n in (1, 2)]
    assert contents(steps_of(*turns)) == ["Be brief.", "Where?", "Here.", "Where?", "Here."]


def test_history_that_only_the_ledger_has_is_not_repeated():
    keys = [step["idempotency_key"] for step in steps_of([agent(), *TURN])]
    history = [*ASK, calls(), returns(), says("assistant", "Here."), says("user", "Thanks")]
    second = [agent(trace=2), model(2, history, trace=2, tokens=None)]
    assert contents(steps_of(second, recall=lambda session: keys)) == ["Thanks"]
    assert contents(steps_of(second)) == [*CONTENTS, "Thanks"]


def test_a_failed_model_call_is_one_error_and_its_retry_repeats_no_prompt():
    spans = [
        agent(error="busy"),
        model(2, ASK, tokens=None, error="busy"),
        model(3, ASK, says("assistant", "Here.")),
    ]
    assert contents(steps_of(spans)) == ["Be brief.", "Where?", "busy", "Here."]


def test_a_failed_tool_is_a_result_with_its_error():
    _, result = steps_of([tool(3, result=None, error="timed out")])
    assert (result["step_type"], result["error"], result["tool_call_id"]) == (
        "tool_result",
        "timed out",
        "c1",
    )


@pytest.mark.parametrize("middle", [[], [tool(3, None, None, None)], [tool(3, result=None)]])
def test_the_next_prompt_supplies_a_result_that_no_tool_span_did(middle):
    assert contents(steps_of([TURN[0], *middle, TURN[2]])) == CONTENTS


def test_arguments_that_changed_before_the_tool_ran_are_both_kept():
    call = steps_of([TURN[0], tool(3, arguments='{"q": 2}')])[2]
    assert (call["input"], call["metadata"]["requested_input"]) == ({"q": 2}, {"q": 1})


@pytest.mark.parametrize("order", [[(0, 1, 2)], [(2,), (1,), (0,)], [(1,), (2,), (0,)], [(0,), (1, 2)]])
def test_layers_round_one_model_call_count_its_tokens_once(order):
    answer = says("assistant", "Here.")
    layers = [
        agent(gen_ai__usage__input_tokens=10),
        model(2, ASK, answer, end=9),
        model(3, ASK, answer, parent=2),
    ]
    steps = steps_of(*([layers[index] for index in release] for release in order))
    assert tokens(steps) == 10 and contents(steps).count("Here.") == 1


def test_a_model_call_inside_a_tool_is_not_a_layer_of_the_call_above():
    assert tokens(steps_of([model(2, end=9), tool(3, parent=2, end=8), model(4, parent=3)])) == 20


def test_openinference_messages_reasoning_and_documents_are_read():
    attributes = {
        "openinference.span.kind": "LLM",
        "session.id": "s",
        "llm.model_name": "m",
        "llm.token_count.prompt": "7",
        "llm.headers": "Bearer secret",
        "llm.output_messages.0.message.contents.0.message_content.type": "reasoning",
        "llm.output_messages.0.message.contents.0.message_content.text": "Hmm.",
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "find",
    } | {f"llm.input_messages.{n}.message.content": str(n) for n in reversed(range(11))}
    found = {
        "openinference.span.kind": "RETRIEVER",
        "input.value": "q",
        "retrieval.documents.0.document.id": "d",
    }
    steps = steps_of([span(1, **found), span(2, **attributes)])
    assert contents(steps) == ["q", *map(str, range(11)), "Hmm.", "find()"]
    assert (steps[0]["output"], steps[0]["session_id"]) == ([{"id": "d"}], "s")
    assert tokens(steps) == 7 and steps[-1]["provenance"] == {"model_id": "m"}
    assert "secret" not in json.dumps(steps)


def test_messages_in_events_are_read():
    call = model(2)
    call.events = [
        ("gen_ai.user.message", {"content": "Hi"}),
        ("gen_ai.choice", {"message": '[{"text": "Yes"}]'}),
    ]
    assert contents(steps_of([call])) == ["Hi", "Yes"]


def test_spans_that_are_each_others_parents_are_still_recorded():
    assert len(steps_of([tool(2, parent=3), tool(3, "c2", parent=2)])) == 4


NAMES = [
    "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions", "gen_ai.conversation.id",
    "gen_ai.tool.name", "gen_ai.tool.call.id", "gen_ai.tool.call.result", "gen_ai.usage.input_tokens",
    "input.value", "llm.input_messages.0.message.role", "llm.input_messages.0.message.role.1.x",
    "gen_ai.completion.0.tool_calls.0", "gen_ai.completion.x.y", "gen_ai.completion.0.0",
    "ai.prompt", "ai.response.toolCalls", "ai.response.text", "ai.toolCall.result", "metadata", "output.value",
    "tag.tags", "llm.function_call",
]  # fmt: skip
WORDS = [
    "role",
    "parts",
    "type",
    "content",
    "tool_call",
    "tool",
    "assistant",
    "id",
    "usage",
    "thinking",
    "name",
    "tool_call_id",
    "goto",
    "update",
    "messages",
]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, 3, 1.5, True, "", "[", "x" * 2000, "\ud800", calls(), returns()]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)
KINDS = st.sampled_from(["chat", "execute_tool", "invoke_agent", "retrieval", "task"])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(KINDS, st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4)), min_size=1, max_size=3))
def test_any_attributes_give_valid_steps_and_a_retry_gives_none(drawn):
    spans = [span(n + 1, n or None, gen_ai__operation__name=kind, **fields) for n, (kind, fields) in enumerate(drawn)]
    assert steps_of(spans, spans) == steps_of(spans)


@pytest.mark.parametrize(("name", "agent_id"), [("invoke_agent", "desk"), ("invoke_agent triage", "triage")])
def test_an_unnamed_agent_is_not_named_after_its_operation(name, agent_id):
    root = agent(gen_ai__agent__name=None)
    root.name, root.resource = name, {"service.name": "desk"}
    child = tool(2)
    child.resource = root.resource
    assert {step["agent_id"] for step in steps_of([root, child])} == {agent_id}


def shapes(steps):
    return [(step["step_type"], step["content"]) for step in steps]


def plain_agent(number, parent=None, asked=None, answered=None, **more):
    return span(number, parent, openinference__span__kind="AGENT", input__value=asked, output__value=answered, **more)


def test_an_agents_own_question_and_answer_stand_beside_its_sub_agents():
    spans = [plain_agent(1, None, "Compare", "The second", end=9), tool(2, end=4), plain_agent(3, 2, None, "95", end=4)]
    assert contents(steps_of(spans)) == ["Compare", CONTENTS[2], "95", "found", "The second"]


@pytest.mark.parametrize(
    ("asked", "answered", "expected"),
    [
        ("Where?", "Here.", ["Be brief.", "Where?", "Here."]),
        ("Where", "Here", ["Be brief.", "Where?", "Here."]),  # As inside a template.
        ("Wo?", "I can't say.", ["Wo?", "Be brief.", "Where?", "Here.", "I can't say."]),
    ],
)
def test_an_agents_words_are_recorded_where_its_model_saw_or_said_others(asked, answered, expected):
    spans = [plain_agent(1, None, asked, answered, end=9), model(2, ASK, says("assistant", "Here."))]
    assert contents(steps_of(spans)) == expected


def test_what_an_sdk_dropped_leaves_a_note_but_not_in_ordinary_traffic():
    fields = {"trace_id": "1" * 32, "span_id": "2" * 16, "name": "llm", "droppedAttributesCount": 37}
    [ordinary], _ = read_spans(fields | {"attributes": {}})
    [call], _ = read_spans(fields | {"attributes": {"gen_ai.request.model": "m"}, "droppedEventsCount": "2"})
    [note] = steps_of([call])
    assert note["step_type"] == "note" and note["content"].startswith("37 attributes and 2 events of the span 'llm'")
    assert steps_of([ordinary]) == []


def test_a_tool_that_the_provider_ran_is_one_call_with_its_result():
    parts = [
        {"type": "server_tool_call", "id": "s1", "name": "search", "server_tool_call": {"type": "search", "q": "x"}},
        {"type": "server_tool_call_response", "id": "s1", "server_tool_call_response": {"type": "search", "hits": 2}},
        {"type": "text", "content": "Two."},
        {"type": "hologram", "data": 1},
    ]
    reply = {"role": "assistant", "parts": parts}
    steps = steps_of([model(2, ASK, reply), model(3, [*ASK, reply, says("user", "More")], tokens=None)])
    call, result, answer, more = steps[2:]
    assert (call["name"], result["name"], result["parent_id"]) == ("search", "search", prepare(call).step_id)
    assert shapes([answer, more]) == [("conclusion", "Two."), ("observation", "More")]
    assert call["metadata"]["unknown_parts"] == ["hologram"] and "hologram" in str(answer["metadata"])


def test_openinferences_decision_is_a_decision_with_its_model_and_tokens():
    attributes = {"decision.model_name": "d", "decision.token_count.input": 9, "output.value": '{"urgent": true}'}
    steps = steps_of([model(1, ASK, parent=None), span(2, 1, openinference__span__kind="DECISION", **attributes)])
    assert shapes(steps)[-1] == ("decision", {"urgent": True})
    assert (steps[-1]["provenance"], steps[-1]["metrics"]["input_tokens"]) == ({"model_id": "d"}, 9)


@pytest.mark.parametrize(
    "attributes",
    [
        {"llm.function_call": '{"name": "find", "arguments": "{\\"q\\": 1}"}'},
        {
            "llm.output_messages.0.message.function_call_name": "find",
            "llm.output_messages.0.message.function_call_arguments_json": '{"q": 1}',
        },
    ],
)
def test_openinferences_legacy_function_call_is_a_call(attributes):
    assert shapes(steps_of([span(1, openinference__span__kind="LLM", **attributes)])) == [("tool_call", CONTENTS[2])]


def test_openllmetrys_session_and_anthropics_cached_tokens_are_read():
    attributes = {
        "llm.request.type": "chat",
        "traceloop.association.properties.session_id": "s",
        "gen_ai.completion.0.content": "Yes",
        "gen_ai.usage.prompt_tokens": 4,
        "gen_ai.usage.cache_read_input_tokens": 100_000,
        "gen_ai.usage.cache_creation_input_tokens": 2000,
    }
    for stated in (4, 102_004):
        [step] = steps_of([span(1, **attributes | {"gen_ai.usage.prompt_tokens": stated})])
        counts = [step["metrics"][f"{name}_tokens"] for name in ("input", "cache_read", "cache_write")]
        assert (step["session_id"], counts) == ("s", [102_004, 100_000, 2000])


def test_a_tools_failure_is_kept_when_a_coarse_clock_puts_the_next_prompt_first():
    steps = steps_of([TURN[0], tool(3, end=4.1, error="slow"), TURN[2]])
    assert contents(steps) == CONTENTS and steps[3]["error"] == "slow"


def test_parallel_tools_without_ids_or_argument_names_find_their_own_calls():
    parts = [{"type": "tool_call", "id": f"c{q}", "name": "find", "arguments": {"q": q}} for q in (1, 2)]
    spans = [model(2, None, {"parts": parts}), tool(3, None, "2", "two"), tool(4, None, "1", "one")]
    said = [(step["tool_call_id"], step.get("input") or step["content"]) for step in steps_of(spans)]
    assert said == [("c1", {"q": 1}), ("c2", {"q": 2}), ("c2", "two"), ("c1", "one")]


PROMPT = records(2, *[("gen_ai.user.message", {"content": word}) for word in ("yes", "no", "yes")])
CHOICE = records(2, ("gen_ai.choice", {"message": {"content": "Here."}}), ("app.started", {"content": "no message"}))
CHOICE[0].start_ns += 100


@pytest.mark.parametrize(
    "releases",
    [
        [[*CHOICE, model(2), *reversed(PROMPT)]],
        [[model(2)], [*PROMPT, *CHOICE]],
        [[model(2), *PROMPT], CHOICE],
        [[*PROMPT, *CHOICE], [model(2)]],
    ],
)
def test_messages_in_log_records_are_recorded_once_whenever_they_come(releases):
    steps = steps_of([agent()], *releases, *releases)
    assert [step["content"] for step in steps if step["step_type"] != "model_call"] == ["yes", "no", "yes", "Here."]
    assert tokens(steps) == 10 and {step["session_id"] for step in steps} == {"chat-1"}


def test_late_log_records_do_not_repeat_the_answer_that_their_span_gave():
    assert contents(steps_of([model(2, None, says("assistant", "Here."))], CHOICE)) == ["Here."]


def test_no_question_is_lost_among_hundreds_of_nested_agents():
    spans = [plain_agent(number, number - 1 or None, f"({number})") for number in range(1, 301)]
    assert contents(steps_of(spans)) == [f"({number})" for number in range(1, 301)]
