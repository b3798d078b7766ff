"""A ledger folder that its reader can't write."""

import json
import os
import subprocess
import sys

import pytest

from stepseal import Ledger, LogUnavailable
from stepseal.stream.embedded.read_only import ReadOnlyLog
from stepseal.stream.keys import KeyFolder
from tests.sites import step

OBEYING_PERMISSIONS = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
READ = """
import json, sys, stepseal
ledger = stepseal.Ledger.open(sys.argv[1])
found = {"ok": ledger.verify().ok}
try:
    found["rows"] = len(ledger.query("FROM steps"))
except stepseal.ConfigurationError as error:
    found["error"] = str(error)
    ledger = stepseal.Ledger.open(sys.argv[1], projection=sys.argv[2])
print(json.dumps(found | {"steps": ledger.report("s")["step_count"]}))
"""


def read_without_write_access(folder):
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        command = [*OBEYING_PERMISSIONS, sys.executable, "-c", READ, folder, folder.with_name("own")]
        return json.loads(subprocess.check_output(command))
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_a_closed_ledger_is_verified_queried_and_reported(tmp_path):
    with Ledger.open(tmp_path / "ledger") as ledger:
        ledger.log_step(**step())
        ledger.rebuild()
    assert read_without_write_access(tmp_path / "ledger") == {"ok": True, "rows": 1, "steps": 1}


def test_a_live_writers_newest_step_is_never_left_out(embedded, tmp_path):
    embedded.rebuild()
    embedded.log_step(**step())
    found = read_without_write_access(tmp_path / "ledger")
    assert "STEPSEAL_PROJECTION" in found.pop("error") and found == {"ok": True, "steps": 1}


def test_a_write_during_an_unlocked_read_is_not_taken_for_tampering(tmp_path):
    with Ledger.open(tmp_path) as ledger:
        ledger.log_step(**step())
    os.utime(tmp_path / "ledger.db", (0, 0))
    runs = ReadOnlyLog(tmp_path, KeyFolder(tmp_path / "keys"), 1, create=False).read(0)
    next(runs)
    with Ledger.open(tmp_path) as ledger:
        ledger.log_step(**step())
    with pytest.raises(LogUnavailable, match="try again"):
        list(runs)


def test_a_folder_that_cannot_be_read_is_unreachable_not_a_failed_verification(tmp_path):
    (tmp_path / "private").mkdir(mode=0)
    command = [*OBEYING_PERMISSIONS, sys.executable, "-m", "stepseal", "verify", "--ledger", tmp_path / "private"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 3 and result.stderr.startswith("Error: can't open")
