"""The tamper matrix for the projection. The log stays honest, so `rebuild` is always the cure."""

import shutil
from itertools import pairwise

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stepseal import IntegrityError, Ledger
from stepseal.core.entry import Entry
from stepseal.core.merkle import leaf_hash
from tests.audit.forgery import rehash
from tests.sites import step


@pytest.fixture
def ledger(honest, tmp_path):
    honest.ledger.rebuild(into=tmp_path / "projection")
    return honest.site.open(projection=tmp_path / "projection")


@pytest.fixture
def file(ledger):
    (only,) = ledger._service.view().snapshot_of("loan").files
    return only


def edit_rows(file, change):
    table = pq.read_table(file)
    rows = table.to_pylist()
    change([row for row in rows if row["session_id"] == "loan"], rows)
    plain = pa.schema((each.name, getattr(each.type, "storage_type", each.type)) for each in table.schema)
    pq.write_table(pa.Table.from_pylist(rows, plain).cast(table.schema), file)


def named_then_cured(ledger):
    result = ledger.verify()
    assert result.intact and not result.ok
    assert "stepseal rebuild" in str(result.problems[0])
    ledger.rebuild()
    assert ledger.verify().ok and ledger.replay_session("loan").chain_valid
    return str(result.problems[0])


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("content", "lies"),
        ("metadata", "{}"),
        ("agent_id", "x"),
        ("step_type", "x"),
        ("created_at", 0),
        ("attested_by", "x"),
    ],
)
def test_an_edited_column_is_named_and_replay_still_gives_what_was_sealed(ledger, file, column, value):
    edit_rows(file, lambda loan, _: loan[2].update({column: value}))
    trace = ledger.replay_session("loan")
    assert (trace.break_index, trace.steps[2].content) == (2, "loan says 3")
    found = named_then_cured(ledger)
    assert "session 'loan', step 3" in found and f"the column {column} " in found


def test_a_rehashed_session_is_not_in_the_signed_tree(ledger, file):
    def rewrite(loan, rows):
        rows = sorted(rows, key=lambda row: row["entry_index"])
        loan[2].update(content="loan lies 3", body=loan[2]["body"].replace(b"says", b"lies"))
        entries = [Entry(row["header"], row["body"]) for row in rows]
        rehash(entries)
        for row, entry in zip(rows, entries, strict=True):
            row.update(header=entry.header, hash=leaf_hash(entry.header).hex())
        for before, row in pairwise(loan):
            row["prev_hash"] = before["hash"]

    edit_rows(file, rewrite)
    trace = ledger.replay_session("loan")
    assert trace.break_index == 2 and "not in the signed tree" in trace.problem
    assert "session 'loan', step 3" in named_then_cured(ledger)


def test_a_hidden_last_step_is_never_attested_as_the_whole_session(ledger, file):
    edit_rows(file, lambda loan, _: loan[4].update(kind="rejected"))
    assert not ledger.replay_session("loan").chain_valid
    with pytest.raises(IntegrityError):
        ledger.evidence("loan")
    assert "session 'loan', step 5" in named_then_cured(ledger)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: edit_rows(file, lambda loan, rows: rows.remove(loan[4])),
        lambda file: file.unlink(),
        lambda file: file.write_bytes(b"junk"),
        lambda file: (file.parent / "manifest.json").write_text("{"),
        lambda file: next(file.parent.glob("*.tree")).write_bytes(bytes(4096)),
    ],
    ids=["row deleted", "segment deleted", "segment damaged", "manifest damaged", "tree zeroed"],
)
def test_damage_is_named_and_never_read_as_good(ledger, file, damage):
    damage(file)
    with pytest.raises(IntegrityError, match="stepseal rebuild"):
        ledger.replay_session("loan")
    assert named_then_cured(ledger).startswith("projection")


@pytest.mark.parametrize("stamp_removed", [False, True])
def test_an_edited_view_is_named(ledger, tmp_path, stamp_removed):
    catalog = tmp_path / "projection/catalog.duckdb"
    with duckdb.connect(shutil.copy(catalog, tmp_path)) as db:
        db.execute("CREATE OR REPLACE VIEW rejected AS SELECT 1 AS kind WHERE false")
    shutil.copy(tmp_path / "catalog.duckdb", catalog)
    if stamp_removed:
        catalog.with_suffix(".stamp").unlink()
    assert "the views in" in named_then_cured(ledger)


def test_an_edited_view_that_poses_as_another_versions_gets_a_note_and_is_replaced(embedded, tmp_path):
    embedded.log_step(**step())
    embedded.rebuild()
    catalog = tmp_path / "ledger/projection/catalog.duckdb"
    with duckdb.connect(catalog) as db:
        db.execute("CREATE OR REPLACE VIEW sessions AS SELECT 1 WHERE false")
    catalog.with_suffix(".stamp").write_text("another version")
    assert "has other views" in embedded.verify().notes[-1]
    assert not embedded.verify()._notes
    with duckdb.connect(catalog, read_only=True) as db:
        assert db.execute("SELECT session_id FROM sessions").fetchall() == [("s",)]


def test_a_projection_of_an_earlier_time_counts_only_where_it_was_asked_for(embedded, tmp_path):
    embedded.log_step(**step())
    embedded.rebuild(into=tmp_path / "then", as_of="2000-01-01T00:00Z")
    with Ledger.open(tmp_path / "ledger", projection=tmp_path / "then") as then:
        result = then.verify()
    assert result.ok and "of an earlier time" in result.notes[-1]

    shutil.copytree(tmp_path / "then", tmp_path / "ledger/projection")
    with pytest.raises(IntegrityError, match="stop at an earlier time"):
        embedded.query("FROM steps")
    assert "stop at an earlier time" in str(embedded.verify().problems[0])
    embedded.rebuild()
    assert embedded.verify().ok and len(embedded.query("FROM steps")) == 1
