from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest

from stepseal import InvalidInput, Ledger, NotFound, recorded
from tests.sites import step


def branched(ledger):
    ledger.tables.load("policy", [{"product": "car", "floor": 400}])
    ledger.log_step(**step("old"))
    return ledger.branches.create(name="try", agent_id="seller", ttl_hours=1).branch_id


def floor(ledger):
    return ledger.query("select floor from policy")[0]["floor"]


def test_a_branch_sees_main_as_it_was_and_its_writes_reach_nobody_else(ledger):
    one, other = branched(ledger), ledger.branches.create(name="other").branch_id
    ledger.log_steps([step("old", "later"), step("new")])
    ledger.tables.load("policy", [{"product": "car", "floor": 500}])
    assert ledger.branches.write(one, "UPDATE policy SET floor = floor - ?", [10]) == 1
    ledger.rebuild()
    sql = "select floor, count(*) as steps from policy, steps group by all"
    assert ledger.branches.query(one, sql) == [{"floor": 390, "steps": 1}]
    assert ledger.branches.query(other, sql) == [{"floor": 400, "steps": 1}]
    assert ledger.query(sql) == [{"floor": 500, "steps": 3}]


def test_a_table_is_copied_only_when_written_to(embedded, tmp_path):
    branch = branched(embedded)
    embedded.branches.write(branch, "-- a note\nCREATE TABLE mine AS SELECT * FROM policy, sessions")
    assert [each.to_dict()["tables"] for each in embedded.branches.list("seller")] == [["mine"]]
    assert len(list(tmp_path.rglob("*.arrow"))) == 1


def test_types_and_constraints_are_kept_and_a_failed_write_changes_nothing(embedded):
    branch, branches = branched(embedded), embedded.branches
    branches.write(branch, "CREATE TABLE t (id HUGEINT PRIMARY KEY, ok BOOL DEFAULT true, j JSON, at_ TIMESTAMPTZ)")
    branches.write(branch, "INSERT INTO t (id, j) VALUES (?, '[1]')", [2**100 + 1])
    with pytest.raises(InvalidInput, match="Duplicate key"):
        branches.write(branch, "DELETE FROM policy; INSERT INTO t FROM t")
    assert branches.query(branch, "select id, ok, j, floor from t, policy") == [
        {"id": 2**100 + 1, "ok": True, "j": "[1]", "floor": 400}
    ]


def test_what_would_change_steps_or_touch_a_file_is_refused(embedded, tmp_path):
    branch, file = branched(embedded), tmp_path / "ledger/projection/out.csv"
    (tmp_path / "private.csv").write_text("a\n1\n")
    for sql in (
        "UPDATE steps SET content = 'x'",
        "DELETE FROM entries",
        "INSERT INTO steps (session_id) VALUES ('x')",
        "DROP VIEW steps; CREATE TABLE steps (a INT)",
        "CREATE OR REPLACE TABLE steps (a INT)",
        "CREATE TEMP TABLE steps (a INT)",
        "ALTER TABLE steps RENAME TO gone",
        "DELETE FROM policy_history",
        "CREATE OR REPLACE MACRO segment_files() AS []",
        "CREATE TABLE g (a INT, b INT AS (a + 1))",
        f"COPY policy TO '{file}'",
        f"ATTACH '{file}'",
        f"CREATE TABLE t AS FROM '{tmp_path}/private.csv'",
        "SET enable_external_access = true",
    ):
        with pytest.raises(InvalidInput):
            embedded.branches.write(branch, sql)
    with pytest.raises(InvalidInput):
        embedded.branches.query(branch, "DELETE FROM policy")
    assert embedded.branches.diff(branch) == [] and not file.exists()


def test_concurrent_writes_are_all_kept(embedded):
    branch = branched(embedded)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: embedded.branches.write(branch, "UPDATE policy SET floor = floor + 1"), range(4)))
    assert embedded.branches.query(branch, "select floor from policy") == [{"floor": 404}]


def test_an_agent_on_a_branch_reads_it_and_logs_only_there(site):
    main = site.open()
    branch = branched(main)
    main.branches.write(branch, "UPDATE policy SET floor = 390")
    before = main.checkpoint()
    with main.branches.use(branch) as on_branch:
        for ledger, session_id in ((main, "old"), (on_branch, "new")):
            receipt = ledger.log_step(**step(session_id, floor(ledger), "session_end"))
        assert main.replay(receipt.audit_id).content == main.replay_session("new").outcome == 390
        assert on_branch.replay_session("new").outcome == 390
        assert on_branch.replay_session("old").outcome is None
        assert on_branch.tables.read("policy") == [{"product": "car", "floor": 390}]
        with pytest.raises(InvalidInput, match="on a branch"):
            main.tables.load("policy", [{"floor": 1}])
        with pytest.raises(InvalidInput, match="on a branch"):
            main.create_api_key("ann", "admin")
        with pytest.raises(InvalidInput, match="on a branch"):
            site.open().rotate_key("admin")
    assert (main.checkpoint(), floor(main)) == (before, 400)
    assert floor(site.open(branch="try")) == 390
    added = [each["row"] for each in main.branches.diff(branch) if each["table"] == "sessions"]
    assert [(row["session_id"], row["outcome"]) for row in added] == [("old@try", "390"), ("new", "390")]


def test_a_fork_on_a_branch_stays_on_the_branch(embedded):
    embedded.tables.load("policy", [{"floor": 400}])
    read = recorded(lambda: floor(embedded))
    with embedded.session("s", "a"):
        read()
    branch = embedded.branches.create(name="try").branch_id
    embedded.branches.write(branch, "UPDATE policy SET floor = 390; CREATE TABLE main_entries (a INT)")
    fork = embedded.fork("s", at=0, into="f")
    with embedded.branches.use(branch), fork:
        assert read() == 390
    count = "select count(*) as n from steps left join main_entries on true where session_id = 'f'"
    assert embedded.branches.query(branch, count) == [{"n": 3}]
    with pytest.raises(NotFound):
        embedded.replay_session("f")


def test_a_branch_inside_a_rerun_runs_nothing_live_and_inside_a_fork_is_refused(embedded):
    tool = recorded(iter(["recorded", "live"]).__next__, name="tool")
    with embedded.session("s", "a"):
        tool()
    branch = embedded.branches.create(name="try").branch_id
    with embedded.rerun("s"), embedded.branches.use(branch):
        assert tool() == "recorded"
    with embedded.fork("s", at=0), pytest.raises(InvalidInput, match="fork inside"), embedded.branches.use(branch):
        tool()


def test_a_flag_rule_joins_the_tables_of_the_branch(tmp_path):
    rule = {"sql": "SELECT session_id, step_number FROM steps, policy WHERE floor < 400", "cause": "-", "remedy": "-"}
    with Ledger.open(tmp_path, flags={"rules": {"LOW": rule}}) as ledger:
        branch = branched(ledger)
        ledger.branches.write(branch, "UPDATE policy SET floor = 390")
        assert ledger.branches.query(branch, "select session_id from flags where flag = 'LOW'") == [
            {"session_id": "old"}
        ]


def test_an_expired_branch_is_gone_with_its_files(embedded, tmp_path, monkeypatch):
    branch = branched(embedded)

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(hours=1, seconds=1)

    with Ledger.open(tmp_path / "ledger", branch=branch) as on_branch:
        monkeypatch.setattr("stepseal.projections.branches.folder.datetime", Later)
        with pytest.raises(NotFound, match="expired"):
            on_branch.log_step(**step())
    assert embedded.branches.list() == [] and not list(tmp_path.rglob(f"{branch}*"))


@pytest.mark.parametrize("given", [{"name": "try"}, {"name": " "}, {"name": "x", "ttl_hours": 0}])
def test_a_taken_name_or_no_lifetime_is_refused(embedded, given):
    branched(embedded)
    with pytest.raises(InvalidInput):
        embedded.branches.create(**given)


def test_the_commands_take_a_branch_from_creation_to_discard(embedded, cli, tmp_path):
    def run(*arguments):
        return cli("branches", *arguments, at=tmp_path / "ledger")

    embedded.tables.load("policy", [{"floor": 400}, {"floor": 1}])
    embedded.tables.load("spare", [{"a": 1}])
    branch = run("create", "try", "--agent", "seller", "--ttl-hours", "2").out.strip()
    assert run("write", branch, "UPDATE policy SET floor = 390 WHERE floor = 400; DROP TABLE spare").code == 0
    assert run("query", "try", "select max(floor) as m from policy", "--json").json() == [{"m": 390}]
    assert run("query", "try", "from spare").code == 2
    assert [tuple(each.values()) for each in run("diff", branch, "--json").json()] == [
        ("policy", "removed", {"floor": 400}),
        ("policy", "added", {"floor": 390}),
        ("spare", "dropped", None),
        ("spare", "removed", {"a": 1}),
    ]
    assert "can't be changed" in run("write", branch, "DELETE FROM steps").err
    assert "seller" in run("list").out
    assert (run("discard", branch).code, run("list", "--json").json(), run("discard", "../x").code) == (0, [], 2)
