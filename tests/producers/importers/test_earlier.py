"""Importing again what version 0.1.0 imported. `samples/read-by-0.1.0.json` has files, and the steps that it made."""

import json
from pathlib import Path

import pytest

CASES = json.loads((Path(__file__).parent / "samples" / "read-by-0.1.0.json").read_text("utf-8"))


@pytest.fixture
def again(embedded, tmp_path):
    def again(name, **options):
        embedded.log_steps(CASES[name]["steps"])
        (tmp_path / "file").write_text("".join(json.dumps(record) + "\n" for record in CASES[name]["records"]))
        return embedded.import_file(tmp_path / "file", **options)

    return again


def sizes(ledger):
    rows = ledger.query("SELECT session_id, count(*) AS n FROM steps GROUP BY 1")
    return {row["session_id"]: row["n"] for row in rows}


@pytest.mark.parametrize("name", ["cached OpenAI reply", "unknown part"])
def test_a_run_that_was_read_correctly_adds_nothing(again, name):
    report = again(name)
    assert (report.duplicate, report.steps, report.moved_sessions) == (2, 2, {})
    assert report.unknown_parts == ({"launch": 1} if name == "unknown part" else {})


@pytest.mark.parametrize("name", ["Bedrock call", "Claude Code", "cached reply in a flat log"])
def test_a_misread_run_becomes_one_new_session_and_says_so(again, embedded, name):
    report = again(name)
    assert (report.moved_sessions, report.problems) == ({"s": "s-reread"}, [])
    assert sizes(embedded) == {"s": len(CASES[name]["steps"]), "s-reread": report.sealed}
    assert again(name).sealed == 0


def test_a_misread_run_without_an_id_is_counted(again, embedded):
    assert (again("no id").runs_read_differently, len(sizes(embedded))) == (1, 2)


def test_an_import_that_cannot_read_the_ledger_says_so(again):
    assert again("Bedrock call", wait=False).earlier_imports_unchecked


def test_a_run_that_grows_by_a_part_that_0_1_0_misread_stays_in_its_session(embedded, tmp_path):
    [run] = CASES["Bedrock call"]["records"]
    for count in (1, 2, 2):
        (tmp_path / "file").write_text(json.dumps(run | {"messages": run["messages"][:count]}))
        assert embedded.import_file(tmp_path / "file").moved_sessions == {}
    assert sizes(embedded) == {"s": 2}
