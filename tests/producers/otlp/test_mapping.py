import json
from collections import Counter, defaultdict
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepseal.producers.otlp.history import History
from stepseal.producers.otlp.mapping import TraceMemory, trace_steps
from stepseal.producers.publishers.outgoing import prepare
from tests.producers.otlp.traces import ASK, CONTENTS, TURN, agent, calls, model, returns, says, span, tool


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
]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, 3, 1.5, True, "", "[", "x" * 2000, "\ud800", calls(), returns()]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)
KINDS = st.sampled_from(["chat", "execute_tool", "invoke_agent", "retrieval", "task"])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(KINDS, st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4)), min_size=1, max_size=3))
def test_any_attributes_give_valid_steps_and_a_retry_gives_none(shapes):
    spans = [span(n + 1, n or None, gen_ai__operation__name=kind, **fields) for n, (kind, fields) in enumerate(shapes)]
    assert steps_of(spans, spans) == steps_of(spans)


@pytest.mark.parametrize(("name", "agent_id"), [("invoke_agent", "desk"), ("invoke_agent triage", "triage")])
def test_an_unnamed_agent_is_not_named_after_its_operation(name, agent_id):
    root = agent(gen_ai__agent__name=None)
    root.name, root.resource = name, {"service.name": "desk"}
    child = tool(2)
    child.resource = root.resource
    assert {step["agent_id"] for step in steps_of([root, child])} == {agent_id}
