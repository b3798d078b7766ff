import io
import json
from datetime import UTC, datetime, timedelta

import pytest

from stepseal import InvalidInput
from stepseal.projections.sql.filters import Filters
from tests.sites import step

NOW = datetime.now(UTC)


@pytest.fixture
def three(embedded):
    old, recent = datetime(2024, 3, 2, 12, tzinfo=UTC), NOW - timedelta(hours=30)
    embedded.log_steps(
        [
            step("old", "word", "reasoning", "ann", created_at=old, stage="Intake"),
            step("old", "Denied", "session_end", "ann", created_at=old + timedelta(seconds=90)),
            *[
                step("recent", "word", kind, "bob", created_at=recent)
                for kind in ("reasoning", "tool_call", "tool_result")
            ],
            step("new", "word", "conclusion", "bob"),
        ]
    )
    return embedded


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"agent": "bob"}, {"recent", "new"}),
        ({"session": ["old", "new"]}, {"old", "new"}),
        ({"step_type": "REASONING", "agent": "bob"}, {"recent"}),
        ({"stage": "intake"}, {"old"}),
        ({"outcome": "denied"}, {"old"}),
        ({"since": "7d", "until": "24h"}, {"recent"}),
        ({"since": "2024-03-01", "until": "2024-03-02"}, {"old"}),
        ({"agent": "' OR true --"}, set()),
    ],
)
def test_every_listing_reads_a_filter_alike(three, filters, expected):
    file = io.BytesIO()
    three.export(file, **filters)
    listings = [
        three.sessions(**filters),
        three.search("word", **filters),
        three.flags(verify=False, **filters),
        [json.loads(line) for line in file.getvalue().splitlines()],
    ]
    assert [{row["session_id"] for row in rows} for rows in listings] == [expected] * 4
    assert three.analyze(**filters)["sessions"] == len(expected)


@pytest.mark.parametrize("text", ["2024/3/2", "20240302", "2024-3-2", "2 March 2024", "mar 2, 2024", " 2024.03.02 "])
def test_a_date_is_the_same_however_it_is_spelt(text):
    assert Filters.read({"since": text, "until": text}) == Filters.read({"since": "2024-03-02", "until": "2024-03-02"})


@pytest.mark.parametrize("text", ["2D", "48 hours", "2 days ago", "2880min"])
def test_an_age_is_the_same_however_it_is_spelt(text):
    assert round((datetime.now(UTC) - Filters.read({"since": text}).since) / timedelta(hours=1)) == 48


def test_sessions_sort_and_page_and_count_whole_sessions(three):
    def order(**options):
        return [row["session_id"] for row in three.sessions(**options)]

    assert order() == ["new", "recent", "old"]
    assert order(sort="steps") == ["recent", "old", "new"]
    assert order(sort="duration", limit=1) == ["old"]
    assert order(limit=1, offset=1) == ["recent"]
    (row,) = three.sessions(step_type="tool_call")
    assert (row["step_count"], row["tool_call_count"], row["reasoning_count"]) == (3, 1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"since": "01/02/2024"}, "its day or its month first"),
        ({"since": "soon"}, "write it like 7d"),
        ({"since": "999999999w"}, "not a time"),
        ({"since": "1h", "until": "2h"}, "later than until"),
        ({"agnet": "x"}, "not a filter"),
        ({"agent": 3}, "must be text"),
        ({"limit": -1}, "whole number"),
        ({"sort": "size"}, "sorted by"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(embedded, options, message):
    with pytest.raises(InvalidInput, match=message):
        embedded.sessions(**options)


def test_an_empty_ledger_gives_empty_results(embedded):
    assert embedded.sessions() == embedded.flags() == embedded.search("x") == []
    assert embedded.analyze(terms=["x"])["terms"] == [{"term": "x", "sessions": 0, "share": 0}]
    assert embedded.export(io.BytesIO(), "parquet") == 0
