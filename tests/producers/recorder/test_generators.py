import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice

import pytest

from stepseal import Divergence, recorded

ran = []


@dataclass
class Page:
    numbers: list[int]


@recorded
def fetch(number):
    return [number]


@recorded
def pages(fails=False) -> Iterator[Page]:
    for number in count():
        ran.append(number)
        if fails and number == 2:
            raise KeyError("no page")
        yield Page(fetch(number))


@recorded
async def apages(fails=False) -> AsyncIterator[Page]:
    for number in range(2):
        ran.append(number)
        ran.append((yield Page([number])))
    if fails:
        raise KeyError("no page")


@recorded
def total():
    ran.append("total")
    first = yield "first?"
    try:
        yield "second?"
    except ValueError:
        yield "again?"
    return (first, "done")


def twice(ledger, run):
    with ledger.session("s", "a"):
        first = run()
    ran.clear()
    with ledger.rerun("s") as rerun:
        assert run() == first
    assert (ran, rerun.unused) == ([], [])
    return first


def test_items_come_lazily_are_stored_as_yielded_and_rerun_as_far_as_they_were_read(embedded):
    def run():
        return [page.numbers.pop() for page in islice(pages(), 2)]

    assert twice(embedded, run) == [0, 1]
    call, inner, *_, result = embedded.replay_session("s").steps
    assert (result.content, result.error) == ([{"numbers": [0]}, {"numbers": [1]}], None)
    assert inner.metadata["within"] == call.step_id
    with pytest.raises(Divergence, match="stopped reading it after item 2"), embedded.rerun("s"):
        list(pages())
    with embedded.fork("s", replace={1: [{"numbers": [7]}]}):
        assert list(pages()) == [Page([7])]


def test_an_exception_comes_after_the_items_before_it(embedded):
    async def read(seen):
        async for page in apages(fails=True):
            seen.append(page)

    def run():
        seen = []
        with pytest.raises(KeyError, match="no page"):
            seen.extend(pages(fails=True))
        with pytest.raises(KeyError, match="no page"):
            asyncio.run(read(seen))
        return seen

    assert twice(embedded, run) == [Page([0]), Page([1])] * 2


def test_send_throw_and_return_pass_through_and_are_compared(embedded):
    def run(sent=1):
        source = total()
        said = [next(source), source.send(sent), source.throw(ValueError())]
        with pytest.raises(StopIteration) as end:
            next(source)
        return said, end.value.value

    assert twice(embedded, run) == run() == (["first?", "second?", "again?"], (1, "done"))
    with pytest.raises(Divergence, match="sent something else after item 1"), embedded.rerun("s"):
        run(2)


def test_an_async_generator_takes_what_is_sent_and_can_be_closed_early(embedded):
    async def run():
        source = apages()
        seen = [await anext(source), await source.asend("more")]
        await source.aclose()
        return seen, [page async for page in apages()]

    assert asyncio.run(run()) == ([Page([0]), Page([1])],) * 2 and "more" in ran
    twice(embedded, lambda: asyncio.run(run()))


def test_it_can_be_a_context_manager(embedded):
    @contextmanager
    @recorded
    def opened():
        ran.append("opened")
        yield "handle"

    def run():
        with pytest.raises(KeyError), opened() as handle:
            raise KeyError("inside")
        return handle

    assert twice(embedded, run) == "handle"


def test_its_calls_stay_in_the_session_that_it_began_in(embedded):
    with embedded.session("s", "a"):
        next(source := pages())
    with embedded.session("other", "a"):
        next(source)
        source.close()
    assert embedded.query("SELECT DISTINCT session_id FROM steps") == [{"session_id": "s"}]


def test_items_past_the_limit_still_reach_the_consumer(embedded):
    with embedded.session("s", "a"):
        assert sum(map(len, recorded(lambda: (yield from ["x" * 2**23] * 3))())) == 3 * 2**23
    assert "16 MiB" in embedded.replay_session("s").steps[1].metadata["unrecorded"]
