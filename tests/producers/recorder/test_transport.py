import asyncio
import inspect
import json

import anthropic
import httpx
import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepseal import Divergence, Ledger, RecordingTransport, recorded
from stepseal.core.recorded import RecordedStep
from stepseal.producers.dialects.bodies import read_reply
from stepseal.producers.dialects.model import Thinking
from stepseal.producers.recorder.history import History, Sent, with_whole_requests
from tests.producers.models import ANSWER, MODEL, THOUGHT, chat, messages, model_server, responses

KEY = "sk-test-secret-123"
QUESTION = [{"role": "user", "content": "Weather in Oslo?"}]
ran = []


@pytest.fixture
def server():
    ran.clear()
    with model_server() as server:
        yield server


@recorded
def weather(city: str, unit: str = "C"):
    ran.append(city)
    return 21


@recorded
def book_flight(to: str):
    raise AssertionError("the agents here never run it")


def client_of(api, server, is_async=False, library=httpx2, **options):
    http = (library.AsyncClient if is_async else library.Client)(transport=RecordingTransport())
    kinds = (
        (anthropic.Anthropic, anthropic.AsyncAnthropic) if api == "messages" else (openai.OpenAI, openai.AsyncOpenAI)
    )
    return kinds[is_async](api_key=KEY, base_url=server.url, http_client=http, **options)


async def ask(api, client, history, stream):
    """Everything that the client gave, as plain data."""
    if api == "messages":
        reply = client.messages.create(model="m", max_tokens=99, messages=history, stream=stream)
    elif api == "chat":
        reply = client.chat.completions.create(model="m", messages=history, stream=stream)
    else:
        reply = client.responses.create(model="m", input=history, stream=stream)
    reply = await reply if inspect.isawaitable(reply) else reply
    parts = [reply] if not stream else [each async for each in reply] if hasattr(reply, "__aiter__") else list(reply)
    return [part.to_dict(warnings=False) for part in parts]


def told(api, call_id, text):
    if api == "messages":
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}
    if api == "chat":
        return {"role": "tool", "tool_call_id": call_id, "content": text}
    return {"type": "function_call_output", "call_id": call_id, "output": text}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_official_client_is_recorded_and_rerun_without_the_model(embedded, server, api, is_async, stream):
    async def agent():
        client = client_of(api, server, is_async)
        with embedded.session("s", "a") as session:
            first = await ask(api, client, QUESTION, stream)
            results = [told(api, "c1", str(weather("Oslo"))), told(api, "c2", "booked")]
            second = await ask(api, client, QUESTION + results, stream)
            session.log_step("conclusion", ANSWER)
            session.end("done")
        await client.close() if is_async else client.close()
        return first, second

    live = asyncio.run(agent())
    steps = embedded.replay_session("s").steps
    first, second = (step for step in steps if step.step_type == "model_result")
    assert (second.content, second.provenance) == (ANSWER, {"model_id": MODEL})
    assert (first.metrics["input_tokens"], first.metrics["output_tokens"]) == (11, 7)
    assert [step.content for step in steps if step.step_type == "reasoning"] == [THOUGHT]
    if api == "messages":
        signed, redacted = first.metadata["reasoning_blocks"]
        assert (signed["signature"], redacted["data"]) == ("sig", "opaque")
    assert embedded.query("select tool, arguments ->> '$.*' as asked, answered from tool_calls order by tool") == [
        {"tool": "book_flight", "asked": ["Oslo"], "answered": False},
        {"tool": "weather", "asked": ["Oslo"], "answered": True},
    ]
    assert not any(b"sk-test" in step.body for step in steps)

    with embedded.rerun("s") as run:
        assert asyncio.run(agent()) == live
    assert (server.requests, ran, run.unused, len(run.steps)) == (2, ["Oslo"], [], len(steps))


def test_a_sound_run_trips_no_flag_and_an_undecorated_tool_is_answered_as_reported(embedded, server, monkeypatch):
    monkeypatch.setattr("stepseal.producers.recorder.exchange.recorded_names", {"weather"})
    client = client_of("chat", server, library=httpx)
    with embedded.session("s", "a") as session:
        client.chat.completions.create(model="m", messages=QUESTION)
        history = [*QUESTION, told("chat", "c1", str(weather("Oslo"))), told("chat", "c2", "booked")]
        for _ in range(4):
            client.chat.completions.create(model="m", messages=history)
        session.log_step("conclusion", ANSWER)
        session.end("done")
    assert embedded.query("select result from tool_calls order by step_number") == [
        {"result": "21"},
        {"result": "booked"},
    ]
    assert embedded.flags() == []


def test_chunks_arrive_while_the_model_is_still_writing(embedded, server):
    server.may_go_on.clear()
    with embedded.session("s", "a"):
        client = client_of("messages", server, timeout=10)
        with client.messages.stream(model="m", max_tokens=9, messages=QUESTION * 2) as stream:
            assert next(iter(stream)).type == "message_start"
            assert embedded.replay_session("s").steps[-1].step_type == "model_call"
            server.may_go_on.set()
            assert stream.get_final_text() == ANSWER
    assert embedded.replay_session("s").steps[-1].content == ANSWER


def test_retries_and_refusals_happen_again_and_no_credential_is_stored(embedded, server):
    client = client_of("chat", server, default_query={"api-key": "sk-test-in-query"})
    tool = {"type": "mcp", "headers": {"Authorization": "sk-test-for-tool"}}

    def agent():
        with pytest.raises(openai.AuthenticationError):
            client.chat.completions.create(model="m", messages=QUESTION * 2, tools=[tool])

    server.refusals = [429, 401]
    with embedded.session("s", "a"):
        agent()
    with embedded.rerun("s"):
        agent()
    steps = embedded.replay_session("s").steps
    assert (server.requests, steps[-1].error) == (2, "HTTP 401: Refused Bearer [redacted]")
    assert not any(b"sk-test" in step.body for step in steps)


def test_a_stream_that_broke_breaks_again_after_the_same_chunks(embedded, server):
    def agent():
        seen = []
        with pytest.raises(openai.APIConnectionError):
            stream = client_of("chat", server).chat.completions.create(model="m", messages=QUESTION * 2, stream=True)
            seen.extend(chunk.choices[0].delta.content for chunk in stream)
        return "".join(seen)

    server.cut = 5
    with embedded.session("s", "a"):
        assert agent() == ANSWER[:5]
    with embedded.rerun("s"):
        assert (agent(), server.requests) == (ANSWER[:5], 1)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_changed_prompt_is_a_divergence_whatever_the_client_wraps_it_in(embedded, server, api):
    client = client_of(api, server, max_retries=0)
    with embedded.session("s", "a"):
        asyncio.run(ask(api, client, QUESTION, False))
    with pytest.raises(Divergence, match=r"step 2 .*\n.*messages\[0\].content.*Oslo.*Rome"), embedded.rerun("s"):
        asyncio.run(ask(api, client, [{"role": "user", "content": "Weather in Rome?"}], False))
    assert server.requests == 1


def test_a_fork_can_replace_a_reply_and_outside_a_session_nothing_is_recorded(embedded, server):
    def answer():
        return (
            client_of("chat", server).chat.completions.create(model="m", messages=QUESTION).choices[0].message.content
        )

    assert answer() is None and embedded.query("from steps") == []
    with embedded.session("s", "a"):
        answer()
    with embedded.fork("s", replace={2: chat(first=False)[0]}):
        assert (answer(), server.requests) == (ANSWER, 2)


def test_real_anthropic_replies_keep_their_reasoning_and_tokens(data):
    def replies(value):
        if isinstance(value, dict) and value.get("type") == "message" and "usage" in value:
            yield value
        elif isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from replies(inner)

    bodies = [body for file in data.glob("anthropic/*.json") for body in replies(json.loads(file.read_text()))]
    assert bodies
    for body in bodies:
        reply = read_reply(body).message
        blocks = [part.block for part in reply.parts if isinstance(part, Thinking)]
        assert blocks == [block for block in body["content"] if "thinking" in block["type"]]
        assert (reply.model, reply.usage.output_tokens) == (body["model"], body["usage"]["output_tokens"])


def mocked(answer, api="chat", **options):
    http = httpx2.Client(transport=RecordingTransport(httpx2.MockTransport(answer)))
    kind = anthropic.Anthropic if api == "messages" else openai.OpenAI
    return kind(api_key=KEY, base_url="http://model.invalid", http_client=http, **options)


def said(ledger):
    return [step.content for step in ledger.replay_session("s").steps if step.step_type == "observation"]


def chat_for(turns, window=None, changed=None):
    """The user says the same short thing again and again, and a long one each time."""
    client, history = mocked(lambda _: httpx2.Response(200, json=chat(first=False)[0])), []
    tools = [{"type": "function", "function": {"name": "f", "description": "d" * 3000}}]
    for turn in range(turns):
        history += [{"role": "user", "content": "yes"}, {"role": "user", "content": f"{turn}" * 1000}]
        sent = [{"role": "system", "content": "Be kind"}, *history[-window if window else 0 :]]
        if turn == changed:
            sent[2] = {"role": "user", "content": "something else"}
        client.chat.completions.create(model="m", messages=sent, tools=tools)
        history.append({"role": "assistant", "content": ANSWER})


@pytest.mark.parametrize("window", [None, 11])
def test_a_conversation_is_stored_once_and_a_change_deep_in_its_history_still_diverges(embedded, window):
    with embedded.session("s", "a"):
        chat_for(10, window)
    assert said(embedded) == ["Be kind", *(text for turn in range(10) for text in ("yes", f"{turn}" * 1000))]
    sizes = [len(step.body) for step in embedded.replay_session("s").steps if step.step_type == "model_call"]
    assert max(sizes[1:]) < 1900 < sizes[0]
    with embedded.rerun("s") as run:
        chat_for(10, window)
    assert run.unused == []
    with pytest.raises(Divergence, match=r"messages\[2\].content.*something else"), embedded.rerun("s"):
        chat_for(10, window, changed=8)
    with embedded.fork("s", at=12, into="fork"):
        chat_for(10, window)
    with embedded.rerun("fork") as run:
        chat_for(10, window)
    assert run.unused == []


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=8), max_size=6))
def test_any_requests_are_made_whole_again(conversations):
    history, steps = History(), []
    bodies = [{"messages": messages, "system": messages[:1] * 99} for messages in conversations]
    for number, body in enumerate(bodies):
        sent = Sent.of(body)
        short, follows = sent.shorten(body, history.of("s"))
        sent.step_id, metadata = str(number), {"recorder": "http", "follows": follows}
        history.add("s", sent)
        steps.append(RecordedStep.model_construct(step_id=sent.step_id, input=short, metadata=metadata))
    assert [step.input for step in with_whole_requests(steps)] == [{"body": body} for body in bodies]


@pytest.mark.parametrize("turns", [[{"conversation": "c"}] * 2, [{}, {"previous_response_id": "r"}]])
def test_words_sent_to_a_conversation_that_the_provider_holds_are_new_each_time(embedded, turns):
    client = mocked(lambda _: httpx2.Response(200, json=responses(first=False)[0]))
    with embedded.session("s", "a"):
        for held in turns:
            client.responses.create(model="m", instructions="Be kind", input="yes", **held)
    assert said(embedded) == ["Be kind", "yes", "yes"]


@pytest.mark.parametrize(
    ("api", "last"), [("messages", {"role": "assistant", "content": "{"}), ("responses", told("responses", "c", "21"))]
)
def test_the_users_words_count_before_a_prefilled_answer_or_a_tools_output(embedded, server, api, last):
    with embedded.session("s", "a"):
        asyncio.run(ask(api, client_of(api, server), [*QUESTION, last], stream=False))
    assert said(embedded) == ["Weather in Oslo?"]


def test_a_stream_cut_inside_a_character_is_redacted_and_reruns_with_the_same_end(tmp_path):
    secret = "ghp_" + "Made0up" * 6
    stream = f"data: {secret} é".encode()[:-1]
    model = httpx.MockTransport(lambda _: httpx.Response(200, content=stream))
    with Ledger.open(tmp_path, redact="secrets") as ledger, httpx.Client(transport=RecordingTransport(model)) as http:
        with ledger.session("s", "a"):
            assert http.post("http://model.invalid/v1/messages").content == stream
        with ledger.rerun("s"):
            assert http.post("http://model.invalid/v1/messages").content == b"data: [redacted] \xc3"


def test_a_refused_request_keeps_its_prompt_once(embedded, server):
    server.refusals = [500, 400]
    with embedded.session("s", "a"), pytest.raises(openai.BadRequestError):
        client_of("chat", server).chat.completions.create(model="m", messages=QUESTION)
    assert (said(embedded), server.requests) == (["Weather in Oslo?"], 2)


@pytest.mark.parametrize("tries_again", [False, True])
def test_a_client_that_would_not_wait_for_a_rate_limit_gives_up_again(embedded, tries_again):
    replies = [
        httpx2.Response(429, headers={"retry-after": "3600"}, json={}),
        httpx2.Response(200, json=chat(False)[0]),
    ]
    client = mocked(lambda _: replies.pop(0))

    def agent():
        with pytest.raises(openai.RateLimitError) as refusal:
            client.chat.completions.create(model="m", messages=QUESTION)
        assert refusal.value.response.headers["retry-after"] == "3600"
        if tries_again:
            assert client.chat.completions.create(model="m", messages=QUESTION).choices[0].message.content == ANSWER

    with embedded.session("s", "a"):
        agent()
    with embedded.rerun("s") as run:
        agent()
    assert run.unused == []


@pytest.mark.parametrize(
    ("api", "cue"),
    [
        ("responses", "response.completed"),
        ("responses", "response.output_item.done"),
        ("messages", "content_block_stop"),
    ],
)
def test_a_tool_that_runs_while_its_reply_streams_is_one_call(embedded, api, cue):
    body, events = {"responses": responses, "messages": messages}[api](first=True)
    if api == "responses":
        events[1:1] = [{"type": "response.output_item.done", "item": item} for item in body["output"]]
    chunks = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]
    client = mocked(
        lambda _: httpx2.Response(200, content=iter(chunks), headers={"content-type": "text/event-stream"}), api
    )

    def agent():
        if api == "messages":
            stream = client.messages.create(model="m", max_tokens=9, messages=QUESTION, stream=True)
        else:
            stream = client.responses.create(model="m", input=QUESTION, stream=True)
        for event in stream:
            is_weather = getattr(event, "index", None) == 2 or getattr(getattr(event, "item", 0), "call_id", 0) == "c1"
            if event.type == cue and (is_weather or cue == "response.completed"):
                weather("Oslo")

    with embedded.session("s", "a"):
        agent()
    assert embedded.query("select tool, tool_call_id, answered from tool_calls order by step_number") == [
        {"tool": "weather", "tool_call_id": "c1", "answered": True},
        {"tool": "book_flight", "tool_call_id": "c2", "answered": False},
    ]
    with embedded.rerun("s") as run:
        agent()
    assert run.unused == []
