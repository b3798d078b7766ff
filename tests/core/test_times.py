import pytest

from stepseal.core.errors import InvalidInput
from stepseal.core.times import parse_zone, read_time


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-14 14:05:10",
        "2026/03/14 14:05:10",
        "14/03/2026 14:05:10",
        "3/14/26 2:05:10 PM",
        "14.03.2026 14:05:10",
        "14 Mar 2026 14:05:10",
        "March 14, 2026 14:05:10",
    ],
)
def test_a_time_without_a_zone_stays_without_one(text):
    assert read_time(text).isoformat() == "2026-03-14T14:05:10"


@pytest.mark.parametrize(
    "value",
    [
        1773497110,
        "1773497110000",
        1773497110_000_000_000,
        "2026-03-14T15:05:10+01:00",
        "2026-03-14 14:05:10 UTC",
        "Sat, 14 Mar 2026 09:05:10 -0500",
    ],
)
def test_a_time_with_a_zone_or_since_1970_is_utc(value):
    assert read_time(value).isoformat() == "2026-03-14T14:05:10+00:00"


def test_a_date_that_reads_both_ways_needs_the_order():
    with pytest.raises(InvalidInput, match="--date-order"):
        read_time("02/03/2026")
    assert [read_time("02/03/2026", order).month for order in ("dmy", "mdy")] == [3, 2]


@pytest.mark.parametrize("value", ["yesterday", "2026-02-30", True, [], float("nan"), 10**400, "46083.5"])
def test_what_is_not_a_time_is_refused(value):
    with pytest.raises(InvalidInput, match="not a time|serial"):
        read_time(value)


@pytest.mark.parametrize("name", ["Mars/Olympus", "../x", "", "+99"])
def test_an_unknown_zone_is_refused(name):
    with pytest.raises(InvalidInput, match="not a time zone"):
        parse_zone(name)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("20260302140510", "2026-03-02T14:05:10"),
        (202603021405, "2026-03-02T14:05:00"),
        ("20260302140510250", "2026-03-02T14:05:10.250000"),
        ("14/03/99", "1999-03-14T00:00:00"),
    ],
)
def test_compact_times_and_short_years_land_in_their_own_century(value, expected):
    assert read_time(value).isoformat() == expected


def test_a_date_that_could_be_year_first_is_refused():
    with pytest.raises(InvalidInput, match="year first"):
        read_time("26-03-02 10:00")


def test_a_zone_that_is_nested_without_end_is_refused():
    with pytest.raises(InvalidInput, match="not a time zone"):
        parse_zone("a/" * 300 + "b")
