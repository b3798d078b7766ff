import asyncio
import itertools
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepseal import Divergence, IntegrityError, InvalidInput, Ledger, NotFound, recorded
from tests.sites import step

ran = []
tickets = itertools.count()


@pytest.fixture(autouse=True)
def _nothing_ran():
    ran.clear()


@dataclass
class Report:
    score: int


@recorded
def ticket(desk="a"):
    ran.append("ticket")
    return next(tickets)


@recorded
def report(name) -> Report:
    ran.append("report")
    if name == "nobody":
        raise KeyError(name)
    return Report(700)


@recorded
def notify(outcome):
    ran.append("notify")
    return "sent"


@recorded
def both(name):
    ran.append("both")
    return report(name).score + 1


@recorded
async def slow(key, seconds):
    ran.append("slow")
    await asyncio.sleep(seconds)
    return [key, next(tickets)]


def agent(ledger, name="ann"):
    """Steps: 1 observation, 2-3 report, 4-5 notify, 6 end."""
    with ledger.session("s", "a") as session:
        ledger.log_step(**step("s", "asked", idempotency_key="first")).wait()
        outcome = "approved" if report(name).score > 650 else "declined"
        notify(outcome)
        session.end(outcome)
        return outcome


def record(ledger, run):
    with ledger.session("s", "a"):
        result = run()
    ran.clear()
    return result


def test_a_rerun_gives_the_same_result_and_calls_and_writes_nothing(site):
    ledger = site.open()
    record(ledger, lambda: agent(ledger))
    before = ledger.checkpoint()
    with ledger.rerun("s") as run:
        assert agent(site.open()) == "approved"
    assert (ran, run.unused, run.outcome, len(run.steps)) == ([], [], "approved", 6)
    assert ledger.checkpoint() == before


def test_identical_calls_get_their_own_answers_in_order(embedded):
    first = record(embedded, lambda: [ticket() for _ in range(3)])
    with embedded.rerun("s"):
        assert [ticket(), ticket("a"), ticket(desk="a")] == first


def test_concurrent_tasks_get_their_own_answers(embedded):
    async def chain(key, seconds):
        return await slow((await slow(key, seconds))[1], 0)

    async def run():
        return await asyncio.gather(chain("x", 0.03), chain("y", 0), slow("z", 0.02), slow("z", 0.02))

    first = record(embedded, lambda: asyncio.run(run()))

    async def again():
        async with embedded.rerun("s"):
            return await run()

    assert (asyncio.run(again()), ran) == (first, [])


def test_pool_threads_are_answered_if_carried_and_refused_if_not(embedded):
    with embedded.session("s", "a") as session, ThreadPoolExecutor(4) as pool:
        first = list(pool.map(session.carry(ticket), "abcdef"))
    ran.clear()
    with embedded.rerun("s") as run, embedded.session("s", "a") as session, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(session.carry(ticket), "fedcba")) == first[::-1]
        pool.submit(session.log_step, "observation", "from a thread").result()
        with pytest.raises(InvalidInput, match="session.carry"):
            pool.submit(ticket).result()
    assert (ran, run.steps[-1].content, len(embedded.replay_session("s").steps)) == ([], "from a thread", 12)


def test_another_threads_session_stays_live_during_a_rerun(embedded):
    record(embedded, ticket)

    def other():
        with embedded.session("other", "a"):
            notify("x")

    with embedded.rerun("s"):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        ticket()
    assert ran == ["notify"] and len(embedded.replay_session("other").steps) == 2


def test_a_recorded_exception_and_a_timeout_happen_again(embedded):
    def run():
        with pytest.raises(KeyError, match="nobody"):
            report("nobody")
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(slow("k", 60), 0.2))

    record(embedded, run)
    with embedded.rerun("s") as again:
        run()
    assert (ran, again.unused) == ([], [])


def test_other_arguments_name_the_step_and_show_the_difference(embedded):
    record(embedded, lambda: agent(embedded))
    with pytest.raises(Divergence) as caught, embedded.rerun("s"):
        agent(embedded, "bob")
    assert "step 2 (report)" in str(caught.value) and 'name: recorded "ann", now "bob"' in str(caught.value)
    assert (caught.value.step_number, ran) == (2, [])


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: notify("x"), r"step 1 \(ticket\): in its place came notify"),
        (lambda: (ticket(), report("ann"), ticket()), "no further call"),
        (lambda: (report("ann"), ticket()), "recorded before step 3"),
    ],
)
def test_a_divergence_is_raised_even_if_the_agent_swallows_it(embedded, run, message):
    record(embedded, lambda: (ticket(), report("ann")))
    with pytest.raises(Divergence, match=message), embedded.rerun("s"), suppress(Exception):
        run()
    assert ran == []


def test_unused_calls_are_reported_but_not_those_inside_an_answered_one(embedded, caplog):
    record(embedded, lambda: (both("ann"), ticket()))
    with embedded.rerun("s") as run:
        assert both("ann") == 701
    assert [each.step_number for each in run.unused] == [5]
    assert "step 5 (ticket)" in caplog.text


def test_calls_logged_by_hand_are_answered_with_their_annotated_type(embedded):
    call = step("s", "report(ann)", "tool_call", name="report", input={"name": "ann"})
    embedded.log_steps([call, step("s", {"score": 5}, "tool_result", name="report")])
    with embedded.rerun("s"):
        assert report("ann") == Report(5)


def test_an_altered_or_missing_session_is_not_rerun(embedded, tmp_path):
    record(embedded, ticket)
    with pytest.raises(NotFound):
        embedded.rerun("t")
    for file in (tmp_path / "ledger").glob("projection/p0/*.parquet"):
        rows = pq.read_table(file)
        bodies = pa.array([body.replace(b"ticket", b"tacket") for body in rows["body"].to_pylist()])
        pq.write_table(rows.set_column(rows.schema.get_field_index("body"), "body", bodies), file)
    with Ledger.open(tmp_path / "ledger") as reopened, pytest.raises(IntegrityError):
        reopened.rerun("s")


def test_a_fork_replays_up_to_its_step_and_then_goes_live_in_a_new_session(ledger):
    record(ledger, lambda: agent(ledger))
    with ledger.fork("s", at=3) as fork:
        agent(ledger)
    parent, child = ledger.replay_session("s"), ledger.replay_session(fork.session_id)
    assert (ran, len(parent.steps), child.outcome) == (["notify"], 6, "approved")
    origin = child.steps[0].metadata
    assert (origin["parent_session_id"], origin["parent_hash"]) == ("s", parent.steps[2].hash)
    assert child.steps[3].metadata["replayed"] == parent.steps[2].audit_id
    assert ledger.diff("s", fork.session_id)["same"]


@pytest.mark.parametrize(("number", "value"), [(2, Report(500)), (3, {"score": 500})])
def test_a_replaced_result_changes_the_run_and_the_fork_can_be_rerun(embedded, cli, tmp_path, number, value):
    record(embedded, lambda: agent(embedded))
    with embedded.fork("s", replace={number: value}, into="low"):
        assert agent(embedded) == "declined"
    with embedded.rerun("low"):
        assert agent(embedded) == "declined"
    assert ran == ["notify"]
    shown = cli("diff", "s", "low", at=tmp_path / "ledger").out
    assert "A  step 3" in shown and "B  step 4" in shown and "content.score: A 700, B 500" in shown
    assert cli("diff", "s", "low", "--json", at=tmp_path / "ledger").json()["common_steps"] == 2


def test_replacing_an_inner_result_runs_the_outer_call_and_an_exception_is_raised(embedded):
    record(embedded, lambda: both("ann"))
    with embedded.fork("s", at=4, replace={3: Report(1)}):
        assert both("ann") == 2
    with embedded.fork("s", replace={1: TimeoutError("down")}), pytest.raises(TimeoutError):
        both("ann")
    assert ran == ["both"]


@pytest.mark.parametrize("run", [lambda: report("bob"), lambda: notify("approved")])
def test_a_fork_that_diverges_before_its_step_runs_nothing_live(embedded, run):
    record(embedded, lambda: agent(embedded))
    with pytest.raises(Divergence, match="step 2"), embedded.fork("s", at=3):
        run()
    assert ran == []


@pytest.mark.parametrize("where", [{}, {"at": 7}, {"at": -1}, {"replace": {1: 0}}, {"at": 1, "into": "s"}])
def test_a_fork_at_no_such_place_is_refused(embedded, where):
    record(embedded, lambda: agent(embedded))
    with pytest.raises(InvalidInput):
        embedded.fork("s", **where)
    assert len(embedded.query("from sessions")) == 1


def test_a_fork_keeps_the_subject_whose_data_it_holds(embedded):
    with embedded.session("s", "a", subject_id="ann"):
        report("ann")
    with embedded.fork("s", at=2, into="f"):
        report("ann")
    assert [each.subject_id for each in embedded.replay_session("f").steps] == ["ann"] * 3


def test_diff_says_when_one_session_only_ends_sooner(embedded):
    embedded.log_steps([step("a"), step("b"), step("b", "more")])
    parting = embedded.diff("a", "b")["parting"]
    assert (parting["a"], parting["b"]["content"]) == (None, "more")


def test_an_iterator_reaches_the_caller_unread_and_is_not_rerun(embedded):
    @recorded
    def pages() -> dict[str, Iterable[int]]:
        return {"rows": (number for number in range(3))}

    assert list(record(embedded, pages)["rows"]) == [0, 1, 2]
    with pytest.raises(Divergence, match="return a list"), embedded.rerun("s"):
        pages()


def test_a_plain_function_that_returns_a_coroutine_is_recorded_once_awaited(embedded):
    async def fetch(name):
        return report.__wrapped__(name).score

    async def run():
        with pytest.raises(KeyError):
            await wrapped("nobody")
        return await wrapped("ann")

    wrapped = recorded(lambda name: fetch(name))
    assert record(embedded, lambda: asyncio.run(run())) == 700
    with embedded.fork("s", at=4, into="f"):
        asyncio.run(run())
    with embedded.rerun("f"):
        assert (asyncio.run(run()), ran) == (700, [])
