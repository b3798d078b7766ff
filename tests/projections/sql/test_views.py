import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import duckdb
import pytest

from stepseal import InvalidInput, Ledger
from stepseal.projections.store import compaction
from stepseal.projections.store.segments import Segment
from tests.sites import step


def test_ordinary_audit_sql_works_as_typed(embedded):
    now = datetime.now(UTC)
    embedded.log_steps(
        step(step_type=kind, created_at=now - timedelta(days=days), metadata={"tool": "bureau"})
        for kind, days in [("tool_call", 40), ("tool_call", 2), ("reasoning", 1)]
    )
    rows = embedded.query("""
        SELECT metadata->>'tool' AS tool, COUNT(*) FILTER (WHERE step_type = 'tool_call') AS calls,
            EXTRACT(EPOCH FROM max(created_at) - min(created_at)) AS seconds
        FROM steps WHERE created_at > NOW() - INTERVAL '30 days' AND metadata->>'tool' = 'bureau' GROUP BY 1""")
    assert rows == [{"tool": "bureau", "calls": 1, "seconds": 86400}]


def test_each_call_is_beside_its_own_result_even_when_ids_are_reused(embedded):
    script = [
        ("result", "x"),
        ("call", "x"),
        ("call", "y"),
        ("result", "y"),
        ("result", "x"),
        ("call", "x"),
        ("result", "x"),
        ("call", "y"),
    ]
    embedded.log_steps(step(step_type=f"tool_{kind}", tool_call_id=id) for kind, id in script)
    rows = embedded.query("SELECT step_number, result_step_number, answered FROM tool_calls ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [(2, 5, True), (3, 4, True), (6, 7, True), (8, None, False)]


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE steps SET content = ''",
        "DELETE FROM steps",
        "TRUNCATE steps",
        "DROP VIEW steps",
        "SELECT 1; DELETE FROM steps",
        "COPY steps TO 'out.csv'",
        "EXPLAIN ANALYZE COPY steps TO 'out.csv'",
        "ATTACH 'other.db'",
        "SET enable_external_access = true",
        "INSTALL httpfs",
    ],
)
def test_a_query_can_change_nothing(embedded, sql):
    with pytest.raises(InvalidInput, match="append-only"):
        embedded.query(sql)


@pytest.mark.parametrize("path", ["keys/*", "projection/../keys/*", "ledger.db"])
def test_a_query_can_read_no_other_file(embedded, tmp_path, path):
    with pytest.raises(InvalidInput, match="no other file"):
        embedded.query("SELECT * FROM read_blob(?)", [f"{tmp_path}/ledger/{path}"])


def test_stock_duckdb_in_another_process_keeps_its_snapshot_while_ingestion_and_compaction_go_on(site, ledger):
    ledger.log_step(**step())
    ledger.query("SELECT 1")
    program = """
import duckdb, sys
db = duckdb.connect(sys.argv[1], read_only=True)
for line in sys.stdin:
    if line == "reconnect\\n":
        db.close()
        db = duckdb.connect(sys.argv[1], read_only=True)
    print(*db.execute("SELECT count(*), max(step_number) FROM steps").fetchone(), flush=True)"""
    command = [sys.executable, "-c", program, site.projection / "catalog.duckdb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as analyst:

        def ask(line):
            analyst.stdin.write(line + "\n")
            return analyst.stdout.readline().strip()

        assert ask("count") == "1 1"
        for _ in range(9):
            ledger.log_step(**step())
            ledger.replay_session("s")
        assert (ask("count"), ask("reconnect")) == ("1 1", "10 10")
    assert len(ledger._service.view().snapshot_of("s").files) < 8


def test_a_moved_projection_opens_in_stock_duckdb(embedded, tmp_path):
    embedded.log_step(**step())
    embedded.query("SELECT 1")
    moved = shutil.move(tmp_path / "ledger/projection", tmp_path / "it's [moved]")
    with duckdb.connect(moved / "catalog.duckdb", read_only=True) as db:
        assert db.execute("SELECT content FROM steps").fetchall() == [("text",)]
    assert embedded.query("SELECT content FROM steps") == [{"content": "text"}]


def test_logging_and_replaying_one_step_at_a_time_leaves_few_files(tmp_path):
    with Ledger.open(tmp_path, grace_s=0) as ledger:
        for number in range(1, 41):
            ledger.log_step(**step(f"s{number % 3}"))
            assert ledger.replay_session(f"s{number % 3}").steps[-1].step_number == (number + 2) // 3
        assert len(list(tmp_path.glob("projection/p0/*.parquet"))) <= 12
        assert ledger.verify().ok


@pytest.mark.parametrize("sizes", [[1], [1, 500], [3, 1, 40, 2, 9000]])
def test_the_segment_count_stays_bounded_whatever_the_batch_sizes(sizes):
    segments, end, most = [], 0, 0
    for turn in range(1500):
        segments.append(Segment("a.parquet", end, end := end + sizes[turn % len(sizes)]))
        while window := compaction.choose(segments):
            at = segments.index(window[0])
            segments[at : at + len(window)] = [Segment("a.parquet", window[0].start, window[-1].end)]
        most = max(most, len(segments))
    assert most <= 40


def test_the_role_says_who_spoke(embedded, tmp_path):
    reply = [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "1", "name": "add", "input": {}}]
    messages = [{"role": "user", "content": "Add"}, {"role": "assistant", "content": reply}]
    messages += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "3"}]}]
    run = {"system": "Be brief", "messages": [*messages, {"role": "assistant", "content": "3"}]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    embedded.import_file(tmp_path / "run.json")
    roles = [
        row["role"] for row in embedded.query("select role from steps where role is not null order by step_number")
    ]
    assert roles == ["system", "user", "thinking", "assistant", "tool", "assistant"]
