from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from stepseal.core.erasure import Erasures
from stepseal.core.ranges import Ranges

pairs = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6)).map(lambda each: (each[0], sum(each))), max_size=6)


def as_set(ranges):
    return {index for start, end in ranges for index in range(start, end)}


@given(pairs, pairs)
def test_ranges_behave_as_sets(a, b):
    ranges = Ranges(a)
    assert {index for index in range(40) if index in ranges} == as_set(a) and len(ranges) == len(as_set(a))
    assert as_set(ranges.without(Ranges(b))) == as_set(a) - as_set(b)
    assert as_set(ranges.within(7, 19)) == as_set(a) & set(range(7, 19))


@given(st.lists(pairs, max_size=5))
def test_the_oldest_erasure_of_an_entry_is_the_one_that_counts(records):
    erasures = Erasures(SimpleNamespace(ranges=Ranges(each)) for each in records)
    for index in range(40):
        oldest = next((each for each in erasures.records if index in each.ranges), None)
        assert erasures.covering(SimpleNamespace(kind="step", index=index)) is oldest
        assert erasures.covering(SimpleNamespace(kind="control", index=index)) is None
