"""Arguments and results that are not plain data: tables, cycles and hidden fields."""

import dataclasses
import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from polars.testing import assert_frame_equal
from starlette.requests import Request

from stepseal import Divergence, Ledger, RecordingTransport, recorded


@recorded
def take(value):
    return "taken"


@recorded
def serve(request, value):
    return "served"


@dataclasses.dataclass
class Database:
    host: str
    password: str = dataclasses.field(repr=False)


@pydantic.dataclasses.dataclass
class Cache:
    pin: int = pydantic.Field(exclude=True)


class Account(pydantic.BaseModel):
    name: str
    token: str = pydantic.Field(repr=False)
    note: str = pydantic.Field("none", exclude=True)
    key: pydantic.SecretStr
    stores: dict[str, list[Database | Cache]]


TABLES = {
    "pandas": lambda numbers: pd.DataFrame({"n": numbers}),
    "pandas series": pd.Series,
    "polars": lambda numbers: pl.DataFrame({"n": numbers}),
    "polars series": pl.Series,
    "arrow": lambda numbers: pa.table({"n": numbers}),
    "numpy": np.array,
    "masked": lambda numbers: np.ma.masked_less(numbers, 1),
    "nested": lambda numbers: {"tables": [pd.DataFrame({"n": numbers})]},
}


@pytest.mark.parametrize("rows", [2000, 300_000], ids=["values", "hash"])
def test_a_changed_row_in_the_middle_of_a_table_diverges(embedded, rows):
    numbers = np.arange(rows)
    changed = np.where(numbers == rows // 2, 7, numbers)
    with embedded.session("s", "a"):
        for make in TABLES.values():
            take(make(numbers))
    with embedded.rerun("s"):
        assert {take(make(numbers)) for make in TABLES.values()} == {"taken"}
    for make in TABLES.values() if rows < 10_000 else [TABLES["numpy"], TABLES["nested"], TABLES["polars"]]:
        with pytest.raises(Divergence, match="the arguments differ"), embedded.rerun("s"):
            take(make(changed))


def test_a_table_is_stored_by_its_values(embedded):
    with embedded.session("s", "a"):
        take(pd.DataFrame({"a": [1.5, None], "b": pd.to_datetime(["2026-01-02", None])}, index=["x", "y"]))
        take(pl.DataFrame({"a": [1, None]}))
    assert [step.input["value"] for step in embedded.replay_session("s").steps[::2]] == [
        {"columns": ["a", "b"], "index": ["x", "y"], "data": [[1.5, "2026-01-02T00:00:00"], [None, None]]},
        {"columns": ["a"], "data": [[1], [None]]},
    ]


COLUMNS = {
    "int": [2**60, 2],
    "float": [float("inf"), None],
    "text": ["NaN", None],
    "flag": [True, False],
    "time": [datetime(2026, 1, 2, 3, tzinfo=UTC), None],
    "day": [date(2026, 1, 2), None],
    "span": [timedelta(seconds=1.5), None],
    "money": [Decimal("1.10"), None],
    "list": [[1], []],
}
FRAME = pd.DataFrame(COLUMNS).assign(
    kind=pd.Categorical(["b", None], ["b", "a"], ordered=True), count=pd.array([1, None], "Int32")
)
RESULTS = [
    (FRAME, pd.testing.assert_frame_equal),
    (FRAME.iloc[:0], pd.testing.assert_frame_equal),
    (FRAME.groupby(["flag", "int"]).agg({"float": ["min", "max"]}), pd.testing.assert_frame_equal),
    (pd.Series([1, 2], pd.date_range("2026-03-28", periods=2, tz="Europe/Oslo")), pd.testing.assert_series_equal),
    (pl.DataFrame(COLUMNS).with_columns(pl.col("text").cast(pl.Categorical)), assert_frame_equal),
    (pl.Series("n", [1.5, float("nan")], pl.Float32), pl.testing.assert_series_equal),
    (pa.table(COLUMNS), lambda a, b: a.equals(b) or pytest.fail("the tables differ")),
    *(
        (each, lambda a, b: np.testing.assert_array_equal(a, b, strict=True))
        for each in (np.float32([[0.1, np.nan]]), np.zeros((0, 3)), np.array(["2026-01-02"], "M8[D]"), np.int8(3))
    ),
]


def test_a_table_that_is_a_result_comes_back_as_it_was(embedded):
    @recorded
    def load(number):
        return RESULTS[number][0]

    with embedded.session("s", "a"):
        for number in range(len(RESULTS)):
            load(number)
    with embedded.rerun("s"):
        for number, (expected, check) in enumerate(RESULTS):
            found = load(number)
            assert found is not expected and type(found) is type(expected)
            check(found, expected)


def test_a_cyclic_deep_huge_or_unreadable_argument_does_not_stop_the_call(embedded):
    class Broken(dict):
        def items(self):
            raise RuntimeError

    def values(name):
        nodes = [{"name": f"{name}{number}"} for number in range(30)]
        for node in nodes:
            node["peers"] = nodes
        deep = []
        for _ in range(98):
            deep = [deep]
        return [nodes, name * 2**24, deep, Broken()]

    with embedded.session("s", "a"):
        assert set(map(take, values("a"))) == {"taken"}
    nodes, huge, deep, broken = (step.input["value"] for step in embedded.replay_session("s").steps[::2])
    assert (nodes[29], list(huge)) == ({"name": "a29", "peers": {"same_as": 0}}, ["sha256"])
    assert "levels deep" in deep["unrecorded"] and "RuntimeError" in broken["unrecorded"]
    with embedded.rerun("s"):
        assert set(map(take, values("a"))) == {"taken"}
    for changed in values("b")[:2]:
        with pytest.raises(Divergence), embedded.rerun("s"):
            take(changed)


def test_what_a_class_hides_is_left_out_and_a_rerun_gets_blanks(embedded):
    @recorded
    def log_in(account: Account, address) -> Account:
        return account

    stores = {"main": [Database("db", "hunter22"), Cache(pin=987654321987)]}
    account = Account(name="ann", token="hunter22", note="hunter22", key="hunter22", stores=stores)
    address = pydantic.PostgresDsn("postgres://ann:hunter22@db/x?sslpassword=hunter22")
    with embedded.session("s", "a") as session:
        assert log_in(account, address) is account
        session.log_step("observation", account)
    steps = embedded.replay_session("s").steps
    assert steps[0].input["account"]["stores"] == steps[1].content["stores"] == {"main": [{"host": "db"}, {}]}
    assert not any(secret in step.body for step in steps for secret in (b"hunter22", b"987654321987"))
    with embedded.rerun("s"):
        again = log_in(account, address)
    assert (again.name, again.token, again.stores["main"][0]) == ("ann", "[hidden]", Database("db", "[hidden]"))


def ask_with_urls():
    url = "https://ann:hunter22@tools.invalid/mcp?api_key=hunter22&author=ann"
    tools = [{"type": "mcp", "server_url": url}]
    model = httpx.MockTransport(
        lambda _: httpx.Response(200, json={"object": "response", "output": [], "tools": tools})
    )
    with httpx.Client(transport=RecordingTransport(model)) as http:
        return http.post("http://model.invalid/v1/responses", params={"next": url}, json={"tools": tools}).status_code


def test_keys_in_nested_urls_are_left_out(embedded):
    with embedded.session("s", "a"):
        ask_with_urls()
    call, result = embedded.replay_session("s").steps
    assert call.input["body"]["tools"][0]["server_url"] == "https://tools.invalid/mcp?api_key=[redacted]&author=ann"
    assert b"hunter22" not in call.body + result.body
    with embedded.rerun("s"):
        assert ask_with_urls() == 200


def earlier_agent(client="first", host="db"):
    """Version 0.1.0 recorded this, in recorded-0.1.0.json."""
    request, numbers = Request({"type": "http", "client": client}), list(range(2000))
    values = [pd.DataFrame({"n": numbers}), pl.DataFrame({"n": numbers}), Database(host, "made-up")]
    return [*map(take, values), take(httpx.URL("https://a.invalid/?key=1")), serve(request, 1), ask_with_urls()]


def test_what_version_0_1_0_stored_in_another_form_still_reruns(tmp_path):
    with Ledger.open(tmp_path) as ledger:
        ledger.log_steps(json.loads(Path(__file__).with_name("recorded-0.1.0.json").read_text("utf-8")))
        with ledger.rerun("s") as run:
            assert earlier_agent(client="second") == ["taken"] * 4 + ["served", 200]
        assert run.unused == []
        with pytest.raises(Divergence), ledger.rerun("s"):
            earlier_agent(host="other")
