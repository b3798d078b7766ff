"""SQL, the flags, the viewer and the re-run tape agree on which call a result answers."""

from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepseal import Ledger
from stepseal.core.pairing import answers
from stepseal.rerun.tape import Tape
from stepseal.server.viewer.timeline import lay_out
from tests.sites import step

KINDS = {"c": "tool_call", "r": "tool_result", "o": "observation", "e": "error", "t": "reasoning"}
STEPS = st.fixed_dictionaries(
    {
        "step_type": st.sampled_from([*KINDS.values(), "tool_call", "tool_call", "tool_result"]),
        "tool_call_id": st.sampled_from([None, None, "", "1", "2", "a"]),
        "name": st.sampled_from([None, None, "", "a", "b"]),
        "metadata": st.sampled_from([None, None, {"tool": "a"}, {"tool": [1]}, {"role": "user"}, {"role": {}}]),
    }
)
numbers = count()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Ledger.open(tmp_path_factory.mktemp("pairing")) as ledger:
        yield ledger


def logged(ledger, sessions):
    ids = [f"s{next(numbers)}" for _ in sessions]
    end = {"step_type": "session_end"}
    ledger.log_steps(step(id, **each) for id, steps in zip(ids, sessions, strict=True) for each in [*steps, end])
    return {id: ledger.replay_session(id).steps for id in ids}


@pytest.mark.parametrize(
    ("script", "pairs"),
    [
        ("c1a c1a r1a", {1: 3}),
        ("c1a c2a r2a r1a", {1: 4, 2: 3}),
        ("c1a c2b r-b r-a", {1: 4, 2: 3}),
        ("c1a c2b o-- o--", {1: 3, 2: 4}),
        ("c1a o-- r1a", {1: 3}),
        ("c-a r1a", {1: 2}),
        ("c-- r-a", {1: 2}),
        ("c1a r1b", {1: 2}),
        ("c1a e1-", {1: 2}),
        ("c1a e-a", {}),
        ("c1a r2a", {}),
        ("c-a r-b", {}),
        ("r1a c1a", {}),
    ],
)
def test_the_rule(shared, script, pairs):
    """Each word is a kind, an id and a tool."""
    steps = [
        {"step_type": KINDS[kind], "tool_call_id": id.strip("-") or None, "name": tool.strip("-") or None}
        for kind, id, tool in script.split()
    ]
    (session,) = logged(shared, [steps]).values()
    assert {call: answer.step_number for call, answer in answers(session).items()} == pairs


@settings(max_examples=6)
@given(st.lists(st.lists(STEPS, min_size=4, max_size=16), min_size=20, max_size=20))
def test_every_reader_pairs_alike(shared, scripts):
    sessions = logged(shared, scripts)
    in_sql = shared.query("FROM tool_calls WHERE list_contains(?, session_id)", [list(sessions)])
    flagged = shared.flags(flag="TOOL_WITHOUT_OBSERVATION", session=list(sessions), verify=False)
    for id, steps in sessions.items():
        calls = [each.step_number for each in steps if each.step_type == "tool_call"]
        pairs = {call: answer.step_number for call, answer in answers(steps).items()}
        expected = {call: pairs.get(call) for call in calls}

        assert {row["step_number"]: row["result_step_number"] for row in in_sql if row["session_id"] == id} == expected
        assert {row["step_number"] for row in flagged if row["session_id"] == id} == set(calls) - set(pairs)
        shown = {row.step.step_number: row.result.step_number if row.result else row.partner for row in lay_out(steps)}
        assert {call: shown[call] for call in calls} == expected
        # An observation or an error holds no value that the function could return.
        playable = {call: answer for call, answer in pairs.items() if steps[answer - 1].step_type == "tool_result"}
        assert {each.call.step_number: each.result.step_number for each in Tape(steps).calls} == playable
