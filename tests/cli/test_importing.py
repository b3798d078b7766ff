import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sites import step

SAMPLES = Path(__file__).parents[1] / "producers" / "importers" / "samples"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new"


def test_the_output_says_what_was_read_and_which_zone_was_assumed(cli, folder):
    first = cli("import", SAMPLES / "refunds.csv", SAMPLES / "runs.json", at=folder)
    assert first.code == 0
    assert "refunds.csv (event log): 6 steps in 2 sessions; 6 new" in first.out
    assert "6 times without a zone read as UTC, the default" in first.out
    assert "runs.json (chat): 8 steps in 2 sessions; 8 new" in first.out
    assert "8 already in the ledger" in cli("import", SAMPLES / "runs.json", at=folder).out


def test_options_name_the_fields_the_zone_and_the_agent(cli, folder, tmp_path):
    (tmp_path / "a.csv").write_text("Ticket;What;Note;When\nT-1;decision;café;01/02/2026 09:00\n", "cp1252")
    mapped = ["--map", "session_id=Ticket", "--map", "step_type=What,content=Note,created_at=When"]
    others = ["--timezone", "Asia/Tokyo", "--date-order", "dmy", "--agent", "desk", "--encoding", "cp1252"]
    [report] = cli("import", tmp_path / "a.csv", *mapped, *others, "--json", at=folder).json()
    assert (report["sealed"], report["timezone"], report["zoneless_times"]) == (1, "Asia/Tokyo", 1)
    [recorded] = cli("replay", "T-1", "--json", at=folder).json()["steps"]
    assert (recorded["agent_id"], recorded["content"]) == ("desk", "café")
    assert recorded["created_at"] == "2026-02-01T00:00:00+00:00"


def test_a_log_whose_content_was_not_found_says_how_to_name_it(cli, tmp_path):
    (tmp_path / "a.csv").write_text("session,event,remark\ns,note,hello\n")
    assert "--map content=NAME" in cli("import", tmp_path / "a.csv", "--dry-run").out


def test_bad_lines_are_named_the_rest_is_imported_and_the_exit_code_is_2(cli, folder, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(f'{json.dumps(step())}\n{{"cut\n{{"\\u001b[2J": 1}}\n')
    result = cli("import", path, SAMPLES / "runs.json", at=folder)
    assert result.code == 2
    assert f"{path}:2: not JSON" in result.err and f"{path}:3: no session_id" in result.err
    assert "\x1b" not in result.err
    assert len(cli("sql", "SELECT * FROM sessions", "--json", at=folder).json()) == 3
    assert [each["line"] for each in cli("import", path, "--json", at=folder).json()[0]["problems"]] == [2, 3]


def test_a_dry_run_needs_no_ledger_and_makes_none(cli, folder):
    result = cli("import", SAMPLES / "runs.json", "--dry-run", at=folder)
    assert (result.code, folder.exists()) == (0, False) and "8 steps in 2 sessions; nothing written" in result.out


def test_a_mistyped_file_stops_the_command_before_it_writes(cli, folder):
    result = cli("import", SAMPLES / "runs.json", "nowhere.json", at=folder)
    assert (result.code, folder.exists()) == (2, False) and "there is no file nowhere.json" in result.err


@pytest.mark.parametrize("content", [b"", b"a,b\n", b"PK\x03\x04\x14\0\0\0", b"Dear reader,\nthis is prose.\n"])
def test_a_file_with_nothing_to_import_is_an_error(cli, folder, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    result = cli("import", tmp_path / "file", at=folder)
    assert result.code == 2 and str(tmp_path / "file") in result.err


def test_gzip_on_standard_input_is_read(folder):
    command = [sys.executable, "-m", "stepseal", "import", "-", "--json", "--ledger", folder]
    zipped = gzip.compress((SAMPLES / "refunds.jsonl").read_bytes())
    [report] = json.loads(subprocess.run(command, input=zipped, capture_output=True, check=True).stdout)
    assert (report["file"], report["sealed"]) == ("standard input", 6)
