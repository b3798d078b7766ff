import json
from datetime import date
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepseal import InvalidInput, NotFound
from tests.sites import step

ROWS = [{"product": "car", "limit": 0.5, "on": True}, {"product": "home", "limit": None, "on": False}]


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_each_format_loads_to_the_same_rows(cli, tmp_path, form):
    file, at = tmp_path / f"policy.{form}", tmp_path / "ledger"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), file)
    else:
        file.write_text(json.dumps(ROWS) if form == "json" else "product;limit;on\ncar;0,5;TRUE\n\nhome;;FALSE\n")
    assert cli("tables", "load", "Policy", file, at=at).code == 0
    assert cli("tables", "show", "policy", "--json", at=at).json() == ROWS
    (listed,) = cli("tables", "list", "--json", at=at).json()
    assert listed["columns"] == {"product": "VARCHAR", "limit": "DOUBLE", "on": "BOOLEAN"}


def test_decimals_dates_nesting_and_odd_names_survive(embedded, tmp_path):
    row = {'a "b"; --': Decimal("0.10"), "from": date(2026, 1, 2), "rules": {"max": 1}, "zip": "01234"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "t.parquet")
    embedded.tables.load("odd", tmp_path / "t.parquet")
    assert embedded.query("from odd") == [row | {"rules": '{"max":1}'}]


def test_a_table_survives_rebuild_and_is_read_as_of_a_decision(ledger):
    ledger.tables.load("policy", [{"floor": 400}])
    early = ledger.log_step(**step("early", step_type="decision"))
    ledger.tables.load("policy", [{"floor": 390.5, "note": "sale"}])
    ledger.log_step(**step("late", step_type="decision"))
    ledger.rebuild()
    assert ledger.tables.read("policy") == [{"floor": 390.5, "note": "sale"}]
    assert ledger.tables.read("policy", as_of=early.audit_id) == [{"floor": 400}]
    joined = ledger.query(
        "select session_id, floor from steps "
        "join policy_history on received_at >= _valid_from and received_at < _valid_to order by 1"
    )
    assert joined == [{"session_id": "early", "floor": 400}, {"session_id": "late", "floor": 390.5}]
    with pytest.raises(NotFound, match="first loaded"):
        ledger.tables.read("policy", as_of="2001-01-01T00:00Z")


def test_a_stock_duckdb_client_reads_every_version(embedded, tmp_path):
    embedded.tables.load("policy", [{"floor": 400}])
    embedded.tables.load("policy", [{"floor": 390}])
    with duckdb.connect(tmp_path / "ledger/projection/catalog.duckdb", read_only=True) as db:
        rows = db.execute("select version, data.floor::int, valid_to is null from reference_rows order by 1").fetchall()
    assert rows == [(1, 400, False), (2, 390, True)]


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("steps", ROWS, "own views"),
        ("flags", ROWS, "own views"),
        ("select", ROWS, "word of SQL"),
        ("a-b", ROWS, "can't name"),
        ("t_history", ROWS, "can't name"),
        ("t", [], "at least one row"),
        ("t", [1], "mapping"),
        ("t", [{"a": 1, "A": 2}], "repeated"),
        ("t", [{"a": "x" * 2**24}], "16 MiB"),
        ("t", "no-such-file.csv", "can't be read"),
    ],
)
def test_a_bad_table_is_refused_and_nothing_is_recorded(embedded, name, rows, message):
    with pytest.raises(InvalidInput, match=message):
        embedded.tables.load(name, rows)
    assert embedded.tables.list() == []
