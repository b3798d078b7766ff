import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import BaseModel

from stepseal import InvalidInput, recorded


@recorded
def transfer(account: str, amount: float = 10, due: date | None = None):
    if amount < 0:
        raise ValueError("negative")
    return {"sent": amount}


def steps(ledger):
    return ledger.replay_session("s").steps


def test_a_call_is_logged_with_arguments_value_and_duration(ledger):
    with ledger.session("s", "a"):
        assert transfer("x") == {"sent": 10}
    call, result = steps(ledger)
    assert (call.step_type, call.name, call.metadata["tool"]) == ("tool_call", "transfer", "transfer")
    assert call.input == {"account": "x", "amount": 10, "due": None}
    assert call.metadata["asked"] == {"account": "x"}
    assert (result.content, result.tool_call_id) == ({"sent": 10}, call.tool_call_id)
    assert result.metrics["latency_ms"] >= 0


def test_the_call_is_in_the_ledger_before_the_function_runs(embedded):
    @recorded
    async def look():
        return [step.name for step in steps(embedded)]

    with embedded.session("s", "a"):
        assert asyncio.run(look()) == ["look"]


def test_an_exception_is_the_result_and_is_raised(embedded):
    with embedded.session("s", "a"):
        with pytest.raises(ValueError, match="negative"):
            transfer("x", -1)
        with pytest.raises(TypeError):
            transfer(acount="x")
    first, second = embedded.query("select arguments, error from tool_calls order by step_number")
    assert first["error"] == "ValueError: negative"
    assert second["arguments"] == '{"acount":"x"}' and second["error"].startswith("TypeError")


def test_outside_a_session_the_function_just_runs(embedded):
    assert transfer("x") == {"sent": 10}
    assert embedded.query("from steps") == []


@pytest.mark.parametrize(
    ("asked", "given", "changed"),
    [
        ({"account": "x"}, {"account": "x"}, None),
        ({"account": "x", "amount": "5"}, {"account": "x", "amount": 5.0}, None),
        ({"account": "x", "due": "2026-01-02"}, {"account": "x", "due": date(2026, 1, 2)}, None),
        ({"account": "x", "amount": 5}, {"account": "x", "amount": 500}, ["amount"]),
        ({"account": "x", "amuont": 5}, {"account": "x"}, ["amuont"]),
        ({"account": "x"}, {"account": "x", "amount": 500}, ["amount"]),
    ],
)
def test_a_requested_call_is_answered_once_and_changes_are_named(embedded, asked, given, changed):
    with embedded.session("s", "a") as session:
        session.log_step("tool_call", "asked", name="transfer", tool_call_id="c1", input=asked)
    with embedded.session("s", "a"):
        transfer(**given)
    start = steps(embedded)[1]
    assert (start.step_type, start.metadata["asked"]) == ("tool_start", asked)
    assert start.metadata.get("arguments_changed") == changed
    assert embedded.query("select tool_call_id, answered from tool_calls") == [{"tool_call_id": "c1", "answered": True}]
    assert ("ARGUMENTS_CHANGED" in {each["flag"] for each in embedded.flags()}) == bool(changed)


def test_a_models_fields_given_as_the_parameters_are_no_change(embedded):
    class Order(BaseModel):
        sku: str
        count: int = 1

    @recorded
    def place(order: Order):
        return order.sku

    with embedded.session("s", "a") as session:
        session.log_step("tool_call", "asked", name="place", input={"sku": "k"})
        place(Order(sku="k"))
    assert "arguments_changed" not in steps(embedded)[1].metadata


def test_self_and_ignored_parameters_are_not_stored(embedded):
    class Bank:
        @recorded(name="log_in", ignore=["password"])
        def enter(self, user, password, **options):
            return True

    with embedded.session("s", "a"):
        Bank().enter("ann", "hunter22", remember=True)
    assert (steps(embedded)[0].name, steps(embedded)[0].input) == ("log_in", {"user": "ann", "remember": True})
    assert all(b"hunter22" not in step.body for step in steps(embedded))


def test_a_result_that_cannot_be_stored_still_reaches_the_caller(embedded):
    cycle = []
    cycle.append(cycle)
    with embedded.session("s", "a"):
        assert recorded(lambda: cycle)() is cycle
        assert len(recorded(lambda: "x" * 2**24)()) == 2**24
    assert "contains itself" in steps(embedded)[1].metadata["unrecorded"]
    assert "16 MiB" in steps(embedded)[3].metadata["unrecorded"]


def test_a_thread_is_recorded_if_carried_and_warned_of_if_not(embedded, caplog):
    @recorded
    def pooled(number):
        return number

    with embedded.session("s", "a") as session, ThreadPoolExecutor(2) as pool, caplog.at_level(logging.WARNING):
        list(pool.map(session.carry(pooled), range(3)))
        pool.submit(pooled, 9).result()
    assert len(steps(embedded)) == 6
    assert "session.carry" in caplog.text


def test_what_cannot_be_recorded_is_refused_when_decorated():
    with pytest.raises(InvalidInput, match="no parameter 'pasword'"):
        recorded(ignore=["pasword"])(lambda password: None)
