import csv
import io
import json

import pytest

from stepseal import InvalidInput, Ledger, Step
from stepseal.producers.importers.formats import Options
from stepseal.producers.importers.load import import_file
from stepseal.projections.analysis import exports
from tests.sites import step

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", "'quoted"]
CONTENTS = [*FORMULAS, "", None, "null", -5, {"n": 2**70, "é": [1.5, None]}, 'a,"b"\r\nc', " padded ", "\x1b[2J", "12"]


def fields(ledger, session_id):
    steps = ledger.replay_session(session_id).steps
    return [{name: getattr(each, name) for name in Step.model_fields} for each in steps]


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_an_export_imports_as_the_same_steps(embedded, tmp_path, format):
    full = {
        "metadata": {"k": [1]},
        "input": "=x",
        "reasoning": "why",
        "stage": "-s",
        "idempotency_key": "k",
        "error": "e",
    }
    embedded.log_steps(
        [step("=s", content) for content in CONTENTS] + [step("=s", created_at="0987-01-01T00:00Z", **full)]
    )
    assert embedded.export(path := tmp_path / f"steps.{format.upper()}") == len(CONTENTS) + 1
    with Ledger.open(tmp_path / "copy") as copy:
        assert import_file(copy, path, Options()).problems == []
        assert fields(copy, "=s") == fields(embedded, "=s")


def test_no_csv_cell_starts_a_formula(embedded):
    embedded.log_steps([step(content=text, name=text) for text in FORMULAS])
    embedded.export(file := io.BytesIO(), "csv")
    rows = list(csv.DictReader(io.StringIO(file.getvalue().decode(), newline="")))
    assert [row["content"] for row in rows] == [row["name"] for row in rows] == [f"'{text}" for text in FORMULAS]


def test_an_export_in_several_runs_has_each_step_once_and_in_order(ledger, monkeypatch):
    monkeypatch.setattr(exports, "_SORT_BYTES", 7000)
    ledger.log_steps([step(name, turn) for turn in range(5) for name in "edcba"])
    ledger.export(file := io.BytesIO())
    rows = [json.loads(line) for line in file.getvalue().splitlines()]
    assert [(row["session_id"], row["content"]) for row in rows] == [(name, n) for name in "abcde" for n in range(5)]


def test_an_export_that_fails_leaves_the_old_file(embedded, tmp_path):
    def interrupt(_count):
        raise KeyboardInterrupt

    embedded.log_step(**step())
    (folder := tmp_path / "out").mkdir()
    (path := folder / "steps.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        embedded.export(path, progress=interrupt)
    assert [each.read_text() for each in folder.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "jsonl, csv or parquet"), ("no/a.csv", "can't write"), ("", "can't write")]
)
def test_a_bad_target_is_refused(embedded, tmp_path, name, message):
    with pytest.raises(InvalidInput, match=message):
        embedded.export(tmp_path / name)
