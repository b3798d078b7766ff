"""The recorder must not hurt the program that it is in."""

import asyncio
import contextlib
import inspect
import sqlite3
import threading

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from stepseal import ConsentRequired, Ledger, LogUnavailable, RecordingTransport, recorded
from tests.server.running import running


@recorded
def note(text):
    return text


@recorded
async def anote(text):
    return text


def noted(ledger):
    rows = ledger.query(
        "SELECT session_id, list(content ORDER BY step_number) AS texts FROM steps "
        "WHERE step_type = 'tool_result' GROUP BY ALL"
    )
    return {row["session_id"]: row["texts"] for row in rows}


@contextlib.contextmanager
def writing_lock(folder):
    """A connection with which another writer can hold the embedded log."""
    (path,) = folder.glob("*.db")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        yield other


@pytest.mark.parametrize("ending", ["flush", "close"])
@pytest.mark.parametrize("is_async", [False, True])
def test_if_the_ledger_fails_after_a_tool_ran_the_caller_gets_the_result(tmp_path, ending, is_async):
    def charge():
        other.execute("BEGIN IMMEDIATE")
        return "charged"

    async def acharge():
        return charge()

    with Ledger.open(tmp_path, timeout_s=0.1) as ledger, writing_lock(tmp_path) as other:
        with ledger.session("s", "a"):
            assert (asyncio.run(recorded(acharge)()) if is_async else recorded(charge)()) == "charged"
            with pytest.raises(LogUnavailable):  # A call that can't be logged does not run.
                recorded(lambda: pytest.fail("ran"))()
        other.rollback()
        with pytest.raises(LogUnavailable, match="a tool_result step of a?charge in session 's' was not recorded"):
            getattr(ledger, ending)()


def test_the_same_for_a_tools_exception_and_a_models_reply_when_a_server_goes(embedded):
    def model(request):
        stack.close()
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        return httpx.Response(200, json={"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]})

    @recorded
    def ask():
        with httpx.Client(transport=RecordingTransport(httpx.MockTransport(model))) as http:
            raise KeyError(http.post("http://model.invalid/v1/chat/completions", json={}).status_code)

    with contextlib.ExitStack() as stack:
        ledger = stack.enter_context(running(embedded)).open("writer", timeout_s=0.1)
        with ledger.session("s", "a"), pytest.raises(KeyError, match="200"):
            ask()
    with pytest.raises(LogUnavailable, match="model_result step .* nor were 2 later steps"):
        ledger.close()


def test_an_actors_lost_result_shows_at_its_ledgers_flush(embedded):
    grant = embedded.grant(subject_id="ann", grantee="bot", operations="ingest", purpose="care")
    with embedded.as_actor("bot", purpose="care").session("s", "a", subject_id="ann"):
        assert recorded(lambda: embedded.revoke_grant(grant["grant_id"]) and "done")() == "done"
    with pytest.raises(ConsentRequired, match="was not recorded"):
        embedded.flush()


@pytest.mark.parametrize("forked", [False, True])
def test_async_calls_write_off_the_loop_and_in_the_order_made(embedded, monkeypatch, forked):
    @recorded
    async def fails():
        raise KeyError

    @recorded
    async def counts():
        yield 1

    async def run():
        model = httpx.MockTransport(lambda _: httpx.Response(200, json={}))
        async with httpx.AsyncClient(transport=RecordingTransport(model)) as http:
            await http.post("http://model.invalid/v1/messages", json={})
        await asyncio.gather(fails(), *map(anote, range(20)), return_exceptions=True)
        return [each async for each in counts()]

    if forked:
        with embedded.session("first", "a"):
            asyncio.run(run())
    threads, log_step = [], embedded.log_step
    monkeypatch.setattr(embedded, "log_step", lambda **step: threads.append(threading.get_ident()) or log_step(**step))
    with embedded.fork("first", at=2, into="s") if forked else embedded.session("s", "a"):
        threads.clear()
        assert asyncio.run(run()) == [1]
    assert len(threads) == 46 and threading.get_ident() not in threads
    calls = [step.input["text"] for step in embedded.replay_session("s").steps if step.name == "anote" and step.input]
    assert calls == list(range(20))


def test_the_loop_runs_while_the_log_is_busy_and_a_call_cancelled_there_is_closed(tmp_path):
    async def run():
        task = asyncio.create_task(anote("never"))
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        other.rollback()

    with Ledger.open(tmp_path) as ledger, writing_lock(tmp_path) as other:
        other.execute("BEGIN IMMEDIATE")
        with ledger.session("s", "a"):
            asyncio.run(run())
        ledger.flush()
        assert [step.error for step in ledger.replay_session("s").steps] == [None, "CancelledError"]


def test_interleaved_generators_keep_their_own_sessions(embedded, caplog):
    def agent(name):
        with embedded.session(name, "a"):
            yield note(f"{name}1")
            with embedded.session(f"{name}-sub", "a"):
                yield note(f"{name}2")
            yield note(f"{name}3")

    stray = recorded(lambda: "stray", name="stray")
    a, b = agent("a"), agent("b")
    next(a), next(b), stray()
    with embedded.session("own", "a"):
        for _ in zip(a, b, strict=False):
            note("mine")
        b.close()
        note("last")
    note("outside")
    assert noted(embedded) == {
        **{name: [f"{name}1", f"{name}3"] for name in "ab"},
        **{f"{name}-sub": [f"{name}2"] for name in "ab"},
        "own": ["mine", "mine", "last"],
    }
    assert "stray was called outside any session" in caplog.text


def test_async_generators_do_too_and_a_task_that_could_be_eithers_goes_to_none(embedded, caplog):
    @recorded
    async def unsure():
        return "unsure"

    async def agent(name, tool):
        async with embedded.session(name, "a"):
            yield await anote(f"{name}1")
            yield await asyncio.create_task(tool())
            yield await anote(f"{name}3")

    async def run():
        async with embedded.session("own", "a"):
            async for _ in agent("alone", lambda: anote("in a task")):
                await anote("mine")
                await asyncio.create_task(unsure())
        a, b = agent("a", unsure), agent("b", unsure)
        for _ in range(4):
            await anext(a, None), await anext(b, None)

    asyncio.run(run())
    expected = {"alone": ["alone1", "in a task", "alone3"], "own": ["mine"] * 3, "a": ["a1", "a3"], "b": ["b1", "b3"]}
    assert noted(embedded) == expected
    assert "unsure was called outside any session" in caplog.text


@pytest.fixture
def in_session(embedded):
    with embedded.session("fixture", "a"):
        yield


def test_a_context_manager_or_a_fixture_lends_its_session(embedded, in_session):
    @contextlib.contextmanager
    def traced(name):
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(embedded.session(name, "a"))

    def agent():
        with traced("generator"):
            yield note("g")

    with traced("lent"):
        note("l")
    for _ in agent():
        note("f")
    assert noted(embedded) == {"lent": ["l"], "generator": ["g"], "fixture": ["f"]}


def test_a_sync_generator_under_starlette_keeps_its_calls(embedded):
    @recorded
    def greet(request, name):
        return name

    def endpoint(request):
        def body(name):
            with embedded.session(name, "a"):
                yield greet(request, name)
                yield from (note(f"{name}{number}") for number in range(3))

        return StreamingResponse(body(request.path_params["name"]))

    async def run():
        transport = httpx.ASGITransport(Starlette(routes=[Route("/{name}", endpoint)]))
        async with httpx.AsyncClient(transport=transport, base_url="http://app.invalid") as http:
            await asyncio.gather(*(http.get(name) for name in "abc"))

    asyncio.run(run())
    assert noted(embedded) == {name: [name, f"{name}0", f"{name}1", f"{name}2"] for name in "abc"}
    assert embedded.replay_session("a").steps[0].input == {"name": "a"}


def test_it_goes_above_staticmethod_and_classmethod_and_keeps_a_functions_kind(embedded):
    class Tools:
        @recorded
        @staticmethod
        async def double(number):
            return 2 * number

        @recorded(name="made")
        @classmethod
        def make(cls, number):
            yield number

    with embedded.session("s", "a"):
        assert (asyncio.run(Tools().double(2)), list(Tools.make(3))) == (4, [3])
    calls = [(step.name, step.input) for step in embedded.replay_session("s").steps[::2]]
    assert calls == [("double", {"number": 2}), ("made", {"number": 3})]
    assert inspect.iscoroutinefunction(Tools.double) and inspect.isgeneratorfunction(Tools.make)
