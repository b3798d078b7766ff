import json
import typing

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from stepseal.producers.dialects.bodies import read_reply, read_request
from stepseal.producers.dialects.messages import read_message
from stepseal.producers.dialects.steps import pair_results, steps_of
from stepseal.producers.dialects.usage import read_usage
from tests.producers.dialects import shapes


def told(*messages):
    steps = [step for message in messages for step in steps_of(read_message(message))]
    pair_results(steps)
    return [
        (step["step_type"], step.get("name"), step.get("input", step["content"]), step.get("error")) for step in steps
    ]


def kinds_of(union):
    members = typing.get_args(typing.get_args(union)[0])
    return [typing.get_args(member.model_fields["type"].annotation)[0] for member in members]


def test_the_samples_are_what_the_sdks_call_valid():
    for item, *_ in shapes.RESPONSES_ITEMS:
        assert TypeAdapter(ResponseOutputItem).validate_python(item).type == item["type"]
    assert len(anthropic.types.Message.model_validate(shapes.ANTHROPIC).content) == 3


@pytest.mark.parametrize("kind", kinds_of(ResponseOutputItem) + kinds_of(anthropic.types.beta.BetaContentBlock))
def test_every_kind_that_an_sdk_has_is_known_and_each_call_is_a_call(kind):
    message = read_message({"role": "assistant", "content": [{"type": kind, "id": "1", "text": "x"}]})
    assert message.unknown_kinds == (["message"] if kind == "message" else [])  # A message is no part.
    types = [step["step_type"] for step in steps_of(message)]
    assert ("tool_call" in types) == (kind.endswith(("_call", "tool_use")) or kind == "program")
    assert ("tool_result" in types) == kind.endswith(("_output", "tool_result"))


@pytest.mark.parametrize(
    ("output", "content", "error"),
    [
        ({"type": "custom_tool_call_output", "call_id": "c", "output": "3 rows"}, "3 rows", None),
        ({"type": "local_shell_call_output", "id": "c", "output": "a b"}, "a b", None),
        ({"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": "no"}, "no", "no"),
        (
            {"type": "shell_call_output", "call_id": "c", "output": (o := [{"outcome": {"type": "timeout"}}])},
            o,
            "timeout",
        ),
        ({"role": "user", "parts": [{"functionResponse": {"id": "c", "response": (r := {"error": "no"})}}]}, r, "no"),
        ({"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"json": [1]}]}}]}, [1], None),
        ({"type": "tool", "data": {"tool_call_id": "c", "content": "no", "status": "error"}}, "no", "no"),
        (
            {
                "role": "tool",
                "content": [
                    {"type": "tool-result", "toolCallId": "c", "output": {"type": "error-text", "value": "no"}}
                ],
            },
            "no",
            "no",
        ),
    ],
)
def test_a_result_answers_its_call_and_shows_its_failure(output, content, error):
    call = {"type": "function_call", "call_id": "c", "name": "work", "arguments": "{}"}
    assert told(call, output)[1:] == [("tool_result", "work", content, error)]


def test_code_that_gemini_ran_is_a_call_with_its_result():
    code = {"language": "PYTHON", "code": "1/0"}
    parts = [{"executableCode": code}, {"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "Zero"}}]
    assert told({"role": "model", "parts": parts}) == [
        ("tool_call", "code_execution", code, None),
        ("tool_result", "code_execution", "Zero", "Zero"),
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fields: {"type": "ai", **fields},
        lambda fields: {"type": "AIMessageChunk", **fields},
        lambda fields: {"type": "ai", "data": {"type": "ai", **fields}},
        lambda fields: {"lc": 1, "type": "constructor", "id": ["langchain", "AIMessage"], "kwargs": fields},
    ],
)
def test_langchain_lists_a_call_twice_and_a_broken_one_apart(wrap):
    fields = {
        "content": [
            {"type": "reasoning", "reasoning": "Hm."},
            {"type": "tool_use", "id": "c", "name": "a", "input": {}},
        ],
        "tool_calls": [{"type": "tool_call", "id": "c", "name": "a", "args": {"n": 1}}],
        "invalid_tool_calls": [{"type": "invalid_tool_call", "id": "d", "name": "b", "args": "{oops"}],
        "usage_metadata": {"input_tokens": 50, "output_tokens": 2, "input_token_details": {"cache_read": 40}},
        "response_metadata": {"model_name": "m"},
    }
    assert told(wrap(fields)) == [
        ("reasoning", None, "Hm.", None),
        ("tool_call", "a", {"n": 1}, None),
        ("tool_call", "b", "{oops", None),
    ]
    message = read_message(wrap(fields))
    assert (message.model, message.usage.input_tokens, message.usage.cache_read_tokens) == ("m", 50, 40)


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        (shapes.ANTHROPIC["usage"], (102_004, 9, 100_000, 2000, None)),
        ({"inputTokens": "20", "cacheReadInputTokens": 80.0}, (100, None, 80, None, None)),
        (shapes.BEDROCK_USAGE, (100, 9, 80, None, None)),
        (shapes.GEMINI_USAGE, (100, 9, 80, None, 5)),
        ({"prompt_tokens": 100, "completion_tokens": 9, "cache_read_input_tokens": 80}, (100, 9, 80, None, None)),
        ({"input_tokens": 20, "input_tokens_cache_read": 80, "reasoning_tokens": 5}, (100, None, 80, None, 5)),
        ({"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 5}}, (None, 9, None, None, 5)),
    ],
)
def test_the_input_is_the_whole_prompt_however_often_it_is_read(usage, counts):
    for _ in range(2):
        read = read_usage(usage)
        assert (read.input_tokens, read.output_tokens) == counts[:2]
        assert (read.cache_read_tokens, read.cache_write_tokens, read.reasoning_tokens) == counts[2:]
        usage = read.metrics if "prompt_tokens" not in usage else usage


def test_a_part_that_no_dialect_knows_is_kept_and_named():
    parts = [{"type": "text", "text": "Go."}, {"type": "launch", "at": "noon"}, {"teleport": {}}, {"type": "image"}]
    message = read_message({"role": "assistant", "content": parts})
    assert message.unknown_kinds == ["launch", "teleport"]
    assert steps_of(message)[0]["metadata"]["parts"] == parts[1:]


WORDS = [
    "type",
    "role",
    "content",
    "parts",
    "text",
    "data",
    "kwargs",
    "lc",
    "id",
    "name",
    "tool_calls",
    "function",
    "custom",
    "usage",
    "output",
    "input",
    "response",
    "error",
    "toolUse",
    "toolResult",
    "functionCall",
    "reasoningContent",
    "citationsContent",
    "choices",
    "message",
    "candidates",
    "messages",
    "system",
    "assistant",
    "tool",
    "ai",
    "constructor",
    "tool_use",
    "tool-result",
    "tool-x",
    "toolCallId",
    "state",
    "mcp_call",
    "shell_call_output",
    "reasoning",
    "value",
]
JSON = st.recursive(
    st.sampled_from([*WORDS, None, 0, 7, True, "", "{"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=5),
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(JSON)
def test_any_json_is_read_and_left_as_it_was(value):
    before = json.dumps(value)
    for message in (
        read_message(value),
        read_message({"role": "assistant", "content": [value]}),
        read_reply(value).message,
        *read_request(value),
    ):
        assert all("content" in step for step in steps_of(message))
    assert json.dumps(value) == before
