"""What can be tried of other systems on this one."""

import os
import subprocess
import sys

import pytest

from stepseal import files

# The libraries load first, since they ask what the system is and not what it has.
WITHOUT_POSIX = """
import asyncio, concurrent.futures.thread, logging, multiprocessing.util, os, random, signal, subprocess, sys, threading
import duckdb, filelock, httpx, pyarrow.compute, pyarrow.parquet, typer
for module, names in (os, "register_at_fork fork pread pwrite getuid fchmod"), (signal, "alarm SIGKILL SIGHUP SIGALRM"):
    for name in names.split():
        delattr(module, name)
sys.modules["fcntl"] = sys.modules["resource"] = None
"""
COMMANDS = """
from pathlib import Path
from stepseal import Ledger
from stepseal.cli.main import main

def run(*arguments):
    try:
        main([*arguments, "--ledger", "ledger"])
    except SystemExit as exit:
        assert not exit.code, arguments

Path("log.jsonl").write_bytes(b'{"session_id": "a", "step_type": "decision", "content": "caf\\xc3\\xa9 au lait"}')
run("import", "log.jsonl", "--timezone", "Europe/Paris")
run("checkpoint", "-o", "kept.txt")
run("verify", "--checkpoint", "kept.txt")
run("evidence", "a", "-o", "a.json")
run("report", "a", "-o", "a.html")
run("verify", "--evidence", "a.json")
run("rebuild")
run("search", "lait")
run("flags")
run("export", "-o", "steps.csv")
run("sql", "SELECT content, created_at FROM steps")
run("replay", "a")
Ledger.open("http://127.0.0.1:1", token="unused").close()
"""
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def python(program, folder, *options, **env):
    command = [sys.executable, *options, "-c", program]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done


def test_commands_work_in_an_ascii_locale_without_the_systems_time_zones(tmp_path):
    done = python(COMMANDS, tmp_path, "-X", "warn_default_encoding", **ASCII, PYTHONTZPATH="")
    assert "café au lait" in done.stdout and "café" in (tmp_path / "a.html").read_text("utf-8")
    assert [line for line in done.stderr.splitlines() if "EncodingWarning" in line and "-packages" not in line] == []


@pytest.mark.skipif(sys.platform == "win32", reason="every other test tries this there")
def test_commands_work_without_what_only_posix_has(tmp_path):
    assert "café au lait" in python(WITHOUT_POSIX + COMMANDS, tmp_path).stdout


def test_standard_input_is_utf_8_in_any_locale(tmp_path):
    program = "from pathlib import Path; from stepseal.cli.shell import read_file; print(ascii(read_file(Path('-'))))"
    env = os.environ | ASCII
    done = subprocess.run([sys.executable, "-c", program], input="\ufeff— é\n".encode(), env=env, capture_output=True)
    assert done.stdout.strip() == rb"'\u2014 \xe9\n'"


def test_a_folder_is_claimed_once_at_a_time_and_leaves_nothing_behind(tmp_path):
    (folder := tmp_path / "spool").mkdir()
    held = files.claim(folder)
    with pytest.raises(BlockingIOError):
        files.claim(folder)
    os.close(held)
    os.close(files.claim(folder))
    with pytest.raises(FileNotFoundError):
        files.claim(tmp_path / "gone")
    assert list(tmp_path.rglob("*")) == [folder]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fcntl to stand in for")
@pytest.mark.parametrize("supported", [True, False])
def test_macos_gets_a_full_sync_where_the_file_system_has_one(tmp_path, monkeypatch, supported):
    import errno
    import fcntl

    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        files.sync(tmp_path)
    assert calls == (["full"] if supported else ["full", "plain"])
