"""The files of Claude Code, Codex and Gemini CLI."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from stepseal import Ledger

ROOT = Path(__file__).parents[3]


def claude(number, role, content, reply=None, out=0, **fields):
    message = {"role": role, "content": content}
    if reply:
        usage = {"input_tokens": 4, "cache_read_input_tokens": 96, "output_tokens": out}
        message |= {"id": reply, "model": "m", "usage": usage}
    line = {"type": role, "uuid": f"u{number}", "timestamp": f"2026-03-01T10:00:{number:02}Z", "version": "2.1"}
    return {"sessionId": "s", **line, "message": message, **fields}


CLAUDE = [
    {"type": "summary", "summary": "Counting", "leafUuid": "u9"},
    claude(1, "user", "Count"),
    claude(2, "assistant", [{"type": "text", "text": "Looking."}], "r1", 2),
    claude(3, "assistant", [{"type": "tool_use", "id": "t", "name": "shell", "input": {"cmd": "ls"}}], "r1", 40),
    {"type": "progress", "sessionId": "s", "uuid": "p", "data": {}},
    claude(4, "user", [{"type": "tool_result", "tool_use_id": "t", "content": "a b"}]),
    claude(5, "assistant", [{"type": "text", "text": "Two."}], "r2", 5),
    {"type": "system", "subtype": "turn_duration", "sessionId": "s", "uuid": "d"},
    claude(1, "user", "Count", slug="written again"),
    claude(6, "user", "Thanks"),
    claude(7, "assistant", [{"type": "text", "text": "Bye."}], "r3", 1),
]


def codex(kind, **payload):
    return {"timestamp": "2026-03-01T10:00:00Z", "type": kind, "payload": payload}


def codex_said(role, text):
    return codex("response_item", type="message", role=role, content=[{"type": "input_text", "text": text}])


def codex_count(total, out):
    last = {"input_tokens": 100, "cached_input_tokens": 96, "output_tokens": out}
    info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": last}
    return codex("event_msg", type="token_count", info=info)


CODEX = [
    codex("session_meta", id="s", cli_version="2.1"),
    codex("turn_context", model="m"),
    codex_said("user", "Count"),
    codex("event_msg", type="user_message", message="Count"),
    codex_said("assistant", "Looking."),
    codex("response_item", type="function_call", call_id="t", name="shell", arguments='{"cmd": "ls"}'),
    codex_count(100, 40),
    codex("response_item", type="function_call_output", call_id="t", output="a b"),
    codex_count(100, 40),
    codex_said("assistant", "Two."),
    codex_count(200, 5),
    codex("event_msg", type="task_complete"),
    codex_said("user", "Thanks"),
    codex_said("assistant", "Bye."),
    codex_count(300, 1),
]


def gemini(number, text, out=None, **fields):
    tokens = {"tokens": {"input": 100, "cached": 96, "output": out - 1, "thoughts": 1}} if out else {}
    return {"id": f"g{number}", "type": "gemini", "content": text, "model": "m", **tokens, **fields}


RESPONSE = {"functionResponse": {"id": "t", "name": "shell", "response": {"output": "a b"}}}
RAN = {"id": "t", "name": "shell", "args": {"cmd": "ls"}, "status": "success", "result": [RESPONSE]}
GEMINI = [
    {"sessionId": "s", "projectHash": "h", "startTime": "2026-03-01T10:00:00Z", "lastUpdated": "1"},
    {"id": "u1", "type": "user", "content": [{"text": "Count"}]},
    gemini(1, "Looking."),
    {"$set": {"lastUpdated": "2"}},
    gemini(1, "Looking.", 40, toolCalls=[RAN]),
    {"id": "u2", "type": "user", "content": [RESPONSE]},
    gemini(2, "Two.", 5),
    {"id": "u3", "type": "user", "content": "Thanks"},
    gemini(3, "Bye.", 1),
    {"$set": {"summary": "Counting"}},
]
FILES = pytest.mark.parametrize("lines", [CLAUDE, CODEX, GEMINI], ids=["Claude Code", "Codex", "Gemini CLI"])
STORY = [
    ("observation", "Count"),
    ("reasoning", "Looking."),
    ("tool_call", 'shell({"cmd": "ls"})'),
    ("tool_result", "a b"),
    ("conclusion", "Two."),
    ("observation", "Thanks"),
    ("conclusion", "Bye."),
]


def story(steps):
    said = [step for step in steps if step["step_type"] != "model_call" and "bookkeeping" not in step["metadata"]]
    return [(step["step_type"], step["content"]) for step in said]


def tokens(steps):
    keys = ("input_tokens", "cache_read_tokens", "output_tokens")
    return [sum((step.get("metrics") or {}).get(key, 0) for step in steps) for key in keys]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def sealed(ledger, session_id="s"):
    return [step.model_dump() for step in ledger.replay_session(session_id).steps]


@FILES
def test_a_session_is_told_once_with_its_tokens(read, lines):
    found = read(lines)
    assert (story(found.steps), tokens(found.steps), found.problems) == (STORY, [300, 288, 46], [])
    assert {step["name"] for step in found.steps if "tool_call_id" in step} == {"shell"}
    assert {step["provenance"]["model_id"] for step in found.steps if step["step_type"] == "conclusion"} == {"m"}
    assert found.findings.unknown_parts == {}


@pytest.mark.parametrize("spelling", [r"\1\2.0", r'\1"\2"'])
def test_counts_that_an_export_spelled_another_way_add_up(read, spelling):
    lines = json.loads(re.sub(r'(_tokens": )(\d+)', spelling, json.dumps(CLAUDE)))
    assert tokens(read(lines).steps) == [300, 288, 46]


def test_bookkeeping_is_kept_and_repeats_are_counted(read):
    found = read(CLAUDE)
    assert [
        step["metadata"].get("bookkeeping") for step in found.steps if step["metadata"].get("role") == "system"
    ] == [
        "summary",
        "system",
    ]
    assert found.findings.left_out == {"progress": 1, "repeated line": 1}
    assert read(CODEX).findings.left_out == {"user_message": 1, "token_count": 1}


@FILES
def test_a_file_imported_after_every_line_gives_the_steps_of_the_whole(embedded, read, tmp_path, lines):
    for count in range(1, len(lines) + 1):
        assert embedded.import_file(write(tmp_path / "grows", lines[:count])).problems == []
    steps = sealed(embedded)
    assert sorted(step["step_id"] for step in steps) == sorted(step_id for _, step_id in read(lines).ids)
    assert ([content for _, content in story(steps)], tokens(steps)) == ([text for _, text in STORY], [300, 288, 46])


@FILES
def test_what_follows_a_bad_line_waits_until_it_is_mended(embedded, tmp_path, lines):
    texts = [json.dumps(line) for line in lines]
    (tmp_path / "cut").write_text("\n".join([*texts[:5], texts[5][:30], *texts[6:]]))
    assert [problem.line for problem in embedded.import_file(tmp_path / "cut").problems] == [6, None]
    assert embedded.import_file(write(tmp_path / "cut", lines)).problems == []
    assert story(sealed(embedded)) == STORY


def test_an_edited_line_is_a_conflict(embedded, tmp_path):
    embedded.import_file(write(tmp_path / "file", CLAUDE))
    report = embedded.import_file(write(tmp_path / "file", json.loads(json.dumps(CLAUDE).replace('"ls"', '"pwd"'))))
    assert (report.conflict, report.sealed, report.problems[0].line) == (1, 0, 4)


def test_a_sub_agent_is_a_session_that_names_its_parent(read):
    named = [claude(n, "user", "Look", isSidechain=True, agentId="a1") for n in (20, 21)]
    chained = [
        claude(22, "user", "Old", isSidechain=True),
        claude(23, "user", "On", isSidechain=True, parentUuid="u22"),
    ]
    meta = codex("session_meta", id="child", parent_thread_id="s", subagent_history_start_ordinal=3)
    spawned = [line | {"ordinal": n} for n, line in enumerate([meta, CODEX[0], codex_count(100, 9), CODEX[2]])]
    steps = read([*named, *chained, *spawned]).steps
    assert [(step["session_id"], step["metadata"].get("parent_session_id")) for step in steps] == [
        (name, parent) for name in ("s:a1", "s:u22", "child") for parent in ("s", None)
    ]


def test_failures_are_errors_and_no_conclusions(read):
    failed = claude(3, "assistant", [{"type": "text", "text": "API Error: 529"}], isApiErrorMessage=True)
    assert read([*CLAUDE[1:3], failed]).types == ["observation", "reasoning", "error"]
    assert "conclusion" not in read([*CLAUDE[1:3], claude(3, "user", "[Request interrupted by user]")]).types
    assert read([CODEX[0], CODEX[4], codex("event_msg", type="error", message="Boom")]).types[1:] == [
        "reasoning",
        "error",
    ]
    cancelled = gemini(1, "Looking.", toolCalls=[RAN | {"status": "cancelled", "result": None}])
    last = read([GEMINI[0] | {"messages": [cancelled]}]).steps[-1]
    assert (last["step_type"], last["error"]) == ("tool_result", "cancelled")


def test_the_documented_hook_keeps_a_growing_transcript_and_never_blocks_the_agent(tmp_path):
    page = (ROOT / "docs" / "coding-agents.md").read_text("utf-8")
    hooks = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])["hooks"]
    real = {
        "python": sys.executable,
        "transcript_hook.py": ROOT / "examples/transcript_hook.py",
        "LEDGER": tmp_path / "l",
    }

    def fire(name, **paths):
        command = [real[word] for word in shlex.split(hooks[name][0]["hooks"][0]["command"])]
        event = json.dumps({"hook_event_name": name, "transcript_path": tmp_path / "main", **paths}, default=str)
        return subprocess.run(command, input=event, text=True, capture_output=True, check=False)

    with write(tmp_path / "main", CLAUDE[:7]).open("a") as file:
        file.write('{"type": "sys')
    half = fire("Stop")
    assert (half.returncode, half.stdout, "main:8: not JSON" in half.stderr) == (1, "", True)
    write(tmp_path / "main", CLAUDE)
    side = write(tmp_path / "side", [claude(20, "user", "Look", isSidechain=True, agentId="a1")])
    assert fire("SubagentStop", agent_transcript_path=side).returncode == 0
    with Ledger.open(tmp_path / "l") as ledger:
        assert (story(sealed(ledger)), story(sealed(ledger, "s:a1"))) == (STORY, [("observation", "Look")])


@pytest.mark.parametrize(
    "lines",
    [
        CLAUDE,
        GEMINI,
        [{"messages": [{"role": "user", "content": "Counting"}]}],
        [{"session_id": "s", "type": "note", "text": "Counting"}],
    ],
)
def test_no_id_depends_on_what_is_redacted(read, lines):
    other = json.loads(json.dumps(lines).replace("Counting", "Guessing"))
    hide = {"redact": lambda text: re.sub("Counting|Guessing", "[redacted]", text)}
    assert read(lines, **hide).ids == read(other, **hide).ids
    assert read(lines).ids != read(other).ids
