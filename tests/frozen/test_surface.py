"""A program written against 0.1.0 keeps working: its surface may grow, and may not otherwise change.

surface-0.1.0.json was read from commit 7941397. Never make it again: add a file for a later release beside it.
Where 0.1.0 took `**keywords`, the file names those that it accepted.
"""

import io
import json
from pathlib import Path

import pytest

from tests.frozen.compatibility import breaks
from tests.frozen.surface import PARTS, fill, policy

PINNED = json.loads((Path(__file__).parent / "surface-0.1.0.json").read_text("utf-8"))


@pytest.mark.parametrize("part", PINNED)
def test_the_surface_has_only_grown(part, tmp_path):
    faults = breaks(PINNED[part], dict(PARTS[part](tmp_path)))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("caller", ["Ledger", "actor"])
def test_pinned_keywords_are_accepted(embedded, caller):
    """A signature with `**keywords` binds any name, so only a call shows that each is taken."""
    fill(embedded)
    target = embedded if caller == "Ledger" else embedded.as_actor("clerk", purpose="lending")

    def call(thing, label, *arguments, **given):
        optional = [word.partition("=")[0] for word in PINNED["python"][f"{label}()"] if word.endswith("=...")]
        return getattr(thing, label.partition(".")[2])(*arguments, **dict.fromkeys(optional) | given)

    assert [row["session_id"] for row in call(target, f"{caller}.sessions", session="s", sort="steps")] == ["s"]
    assert len(call(target, f"{caller}.search", "floor", step_type="tool_result", limit=1)) == 1
    assert {row["session_id"] for row in call(target, f"{caller}.flags", session="doubt", verify=False)} == {"doubt"}
    assert call(target, f"{caller}.analyze", outcome="denied")["sessions"] == 1
    assert call(target, f"{caller}.export", io.BytesIO(), "jsonl", session="doubt") == 1
    if caller == "Ledger":
        assert call(target, "Ledger.backtest", policy, session="s", sort="steps", limit=1, offset=0)
    fields = {"session_id": "new", "agent_id": "agent", "step_type": "plan", "content": "text"}
    assert call(target, f"{caller}.log_step", **fields).wait() == "sealed"
    session = target.session("new", "agent", stage="late")
    assert call(session, "session.log_step", "plan", "text", session_id="new", agent_id="other").wait() == "sealed"


SEARCH = PINNED["python"]["Ledger.search()"]
STEPS = PINNED["views"]["steps"]


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (SEARCH, None, "is gone"),
        (["has", "Ledger", "Step"], ["has", "Ledger"], "Step is gone"),
        (SEARCH, [word for word in SEARCH if word != "since=..."], "since is gone"),
        (SEARCH, [word.replace("limit=10", "limit=20") for word in SEARCH], "had the default 10, now 20"),
        (SEARCH, [word.replace("since=...", "since") for word in SEARCH], "since is now required"),
        (SEARCH, [*SEARCH, "index"], "index is new and required"),
        (SEARCH, ["async", *SEARCH[1:]], "was 'call', now 'async'"),
        (["call", "a", "b=1"], ["call", "a", "*", "b=1"], "by position"),
        (["call", "a", "b=1"], ["call", "a", "c=2", "b=1"], "by position"),
        (["call", "a"], ["call", "a", "/"], "no longer a keyword"),
        (STEPS, ["ordered", STEPS[2], STEPS[1], *STEPS[3:]], "began with"),
        (["is", "integrity", 1], ["is", "integrity", 2], "was"),
    ],
)
def test_a_break_is_found(old, new, fault):
    (found,) = breaks({"name": old}, {"name": new} if new else {})
    assert fault in found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SEARCH, [*(word.replace("=...", "=None") for word in SEARCH), "index=None"]),
        (["call", "a", "*", "b=1", "c=2"], ["call", "a=0", "c=2", "*", "b=1"]),
        (["has", "a"], ["has", "b", "a"]),
        (STEPS, [*STEPS, "added VARCHAR"]),
    ],
)
def test_an_addition_passes(old, new):
    assert breaks({"name": old}, {"name": new, "other": ["has"]}) == []
