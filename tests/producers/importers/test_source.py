import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from stepseal.producers.importers import source

STEPS = [
    {"session_id": "s", "agent_id": "bot", "step_type": "reasoning", "content": "first, café"},
    {"session_id": "s", "agent_id": "bot", "step_type": "decision", "content": "second"},
]
ONE, TWO = (json.dumps(step, ensure_ascii=False) for step in STEPS)
CSV = 'session_id,agent_id,step_type,content\ns,bot,reasoning,"first, café"\ns,bot,decision,second\n'
SEMICOLONS = "session_id;agent_id;step_type;content\ns;bot;reasoning;first, café\ns;bot;decision;second\n"

SPELLINGS = {
    "windows": f"\ufeff{ONE}\r\n\r\n{TWO}",
    "joined files": f"\ufeff{ONE}\n\ufeff{TWO}\n",
    "fenced": f"```json\n// a log\n{ONE}\n  \n{TWO}\n```\n",
    "array": json.dumps(STEPS),
    "indented array": json.dumps(STEPS, indent=2),
    "array, an item a line": f"[\n{ONE},\n{TWO},\n]\n",
    "indented objects": "\n".join(json.dumps(step, indent=2) for step in STEPS),
    "wrapped": json.dumps({"steps": STEPS}),
    "gzip": gzip.compress(f"{ONE}\n{TWO}\n".encode()),
    "csv": CSV,
    "old mac csv": CSV.replace("\n", "\r"),
    "all in quotes": "".join('"' + line.replace(";", '","') + '"\n' for line in SEMICOLONS.splitlines()),
    "types as typed": CSV.replace("reasoning", " Reasoning.").replace("decision", "ｄｅｃｉｓｉｏｎ"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "declared separator": "sep=;\n" + SEMICOLONS,
    "title": "Agent log, March\n\nExported,2026-03-02\n" + CSV,
    "padded title": "Agent log;;;\n;;;\n" + SEMICOLONS + ";;;\n",
    "header in words": CSV.replace("session_id,agent_id,step_type", "Session ID,AgentId,STEP TYPE "),
    "spaces": CSV.replace(",", ", ").replace(",  ", ", "),
    "trailing separator": CSV.replace("\n", ",\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_of_a_file_gives_the_same_steps_and_ids(read, spelling):
    clean, other = read(STEPS), read(SPELLINGS[spelling])
    assert (other.steps, other.problems) == (clean.steps, [])
    assert [step["content"] for step in clean.steps] == ["first, café", "second"]


def test_parquet_gives_the_same_steps_even_inside_gzip(read, tmp_path):
    path = tmp_path / "steps.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(STEPS), path)
    assert read(path).steps == read(gzip.compress(path.read_bytes())).steps == read(STEPS).steps


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b'{"session_id": "s", "content": "cut o', "not JSON"),
        (b'{"session_id": "s", "content":', "not JSON"),
        (b"Traceback (most recent call last):", "not JSON"),
        (b'{"content": "caf\xe9"}', "not UTF-8"),
        (b'{"a": 1, "a": 2}', "same key twice"),
        (b"42", "not a JSON object"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_line_is_named_and_costs_no_other(read, position, bad, reason):
    lines = [ONE.encode(), TWO.encode()]
    lines.insert(position, bad)
    result = read(b"\n".join(lines))
    assert result.ids == read(STEPS).ids
    [(line, why)] = result.problems
    assert line == position + 1 and reason in why


def test_a_bad_csv_row_is_named_by_its_line_after_a_cell_that_spans_lines(read):
    result = read(CSV + 's,bot,note,"two\nlines"\ns,bot,note,a, b\ns,bot,note,last\ns,bot,note,"open\n')
    assert [step["content"] for step in result.steps[2:]] == ["two\nlines", "last"]
    assert [(line, why[:10]) for line, why in result.problems] == [(6, "5 cells un"), (8, "a quote is")]


def test_another_encoding_is_refused_until_it_is_named(read):
    [problem] = read(CSV.encode("utf-16")).problems
    assert "--encoding" in problem.reason
    assert read(CSV.encode("utf-16"), encoding="utf-16").steps == read(STEPS).steps


def test_a_gzip_file_that_was_cut_off_keeps_its_first_lines(read):
    lines = "".join(json.dumps(STEPS[0] | {"content": n * 7919}) + "\n" for n in range(3000))
    result = read(gzip.compress(lines.encode())[:-500])
    assert 2000 < len(result.steps) < 3000
    assert "cut off" in result.problems[-1].reason


def test_a_fault_in_a_document_keeps_the_items_before_it(read):
    result = read(f'[\n{ONE},\n{{"session_id": oops}},\n{TWO}\n]')
    assert len(result.steps) == 1
    assert result.problems[0].line == 3 and "the rest was not read" in result.problems[0].reason


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_DOCUMENT_CHARS", 200)
    assert "split it" in read([STEPS[0] | {"content": "x" * 200}]).problems[0].reason


def test_a_workbook_is_named_as_one(read):
    assert "save the sheet as CSV" in read(b"PK\x03\x04\x14\0\0\0").problems[0].reason
