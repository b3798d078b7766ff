from zoneinfo import ZoneInfo

import pytest

from stepseal.core.errors import InvalidInput
from stepseal.producers.importers.events import parse_map

STEP = {"session_id": "s", "agent_id": "bot", "step_type": "reasoning", "content": "same"}


def trail(event, detail):
    return {
        "timestamp": "2026-07-01T10:00:00",
        "alert_id": "A-1",
        "stage": "LOOK",
        "event": event,
        "detail": detail,
    }


def test_identical_lines_are_two_steps_and_keep_their_ids_when_a_line_is_added_above(read):
    before, after = read([STEP, STEP]), read([STEP | {"content": "new"}, STEP, STEP])
    assert len(set(after.ids)) == 3 and after.ids[1:] == before.ids


def test_unknown_fields_are_kept_even_when_metadata_has_their_names(read):
    [step] = read([STEP | {"metadata": {"region": "eu"}, "region": "us", "tool": "x"}]).steps
    assert step["metadata"] == {"region": "eu", "_region": "us", "tool": "x"}


def test_a_steps_own_key_is_kept(read):
    assert read([STEP | {"idempotency_key": "k"}]).steps == [STEP | {"idempotency_key": "k"}]


def test_a_decision_log_keeps_its_parts_and_reads_as_its_thought(read):
    parts = {
        "input": {"offer": 5},
        "reasoning": {"thought": "Too low.", "confidence": 0.9},
        "metrics": {"ms": 3},
    }
    [step] = read([{"session_id": 7, "agent": "bot", "event_type": "Reasoning", "step": "price"} | parts]).steps
    named = {"session_id": "7", "agent_id": "bot", "step_type": "reasoning", "name": "price"}
    assert step.items() >= (parts | named | {"content": "Too low."}).items()


def test_an_audit_trails_results_take_the_name_of_their_call(read):
    events = [
        ("tool_call", "lost()"),
        ("note", "gave up"),
        ("tool_call", "history({'card': 'K', 'all': True})"),
        ("tool_call", "limit(card=3)"),
        ("tool_result", {"spend": 1}),
        ("tool_result", 500),
    ]
    steps = read([trail(*event) for event in events]).steps
    assert [step.get("name") for step in steps] == ["lost", None, "history", "limit", "history", "limit"]
    assert [step["input"] for step in steps[2:4]] == [{"card": "K", "all": True}, "card=3"]
    assert steps[4]["metadata"] == {"tool": "history"}


def test_a_result_whose_call_is_on_a_bad_line_waits_for_the_mended_file(read):
    result = read([trail("tool_call", "history()") | {"timestamp": "?"}, trail("tool_result", 1)])
    assert result.steps == [] and [problem.line for problem in result.problems] == [1, 2]


def test_the_zone_changes_the_time_but_not_the_id(read):
    utc, paris = read([trail("note", 1)]), read([trail("note", 1)], zone=ZoneInfo("Europe/Paris"))
    assert paris.steps[0]["created_at"].isoformat() == "2026-07-01T10:00:00+02:00"
    assert paris.ids == utc.ids and paris.findings.zoneless_times == 1


def test_map_reads_other_names_and_paths(read):
    sources = parse_map(["session_id=Ticket,step_type=what", "content=data.text", "reasoning.confidence=p"])
    record = {"ticket": "T", "what": "decision", "data": {"text": "go"}, "p": 0.4, "content": "other"}
    [step] = read([record], sources=sources).steps
    assert (step["session_id"], step["content"], step["reasoning"]) == ("T", "go", {"confidence": 0.4})
    assert step["metadata"] == {"data": {"text": "go"}, "_content": "other"}


def test_a_map_that_is_mistyped_is_reported(read):
    with pytest.raises(InvalidInput, match="FIELD=SOURCE"):
        parse_map(["sesion=ticket"])
    assert "no record has a field 'phase'" in read([STEP], sources={"stage": "phase"}).problems[0].reason


@pytest.mark.parametrize("field", ["session_id", "step_type", "content"])
def test_a_missing_field_is_named_with_the_remedy(read, field):
    [problem] = read([{name: value for name, value in STEP.items() if name != field}]).problems
    assert f"--map {field}=" in problem.reason


def test_csv_cells_become_values_only_where_nothing_is_lost(read):
    text = "session,type,text,zip,price,n,context.floor,input\n007,note,12,01234,1.10,5,390,\"{'a': None}\"\n"
    [step] = read(text).steps
    assert (step["session_id"], step["content"]) == ("007", "12")
    assert step["metadata"] == {"zip": "01234", "price": "1.10", "n": 5}
    assert (step["context"], step["input"]) == ({"floor": 390}, {"a": None})


def test_a_cell_is_a_number_only_if_it_reads_one_way(read):
    [step] = read("session;type;text;a;b;c;d;e\ns;note;x;1.250,5;2,5;1.250;555 123;1.5E+03\n").steps
    assert step["metadata"] == {"a": 1250.5, "b": 2.5, "c": "1.250", "d": "555 123", "e": 1500}


def test_messages_that_name_their_sessions_go_to_them(read):
    result = read("conversation_id,role,content\na,user,Hi\nb,user,Hello\na,assistant,Yes?\n")
    assert [(step["session_id"], step["step_type"]) for step in result.steps] == [
        ("a", "observation"),
        ("b", "observation"),
        ("a", "reasoning"),
    ]


def test_an_exported_csv_loses_its_guards_and_other_files_keep_their_apostrophes(read):
    header = "session_id,agent_id,step_type,content,content_is_json,metadata,step_id,audit_id,step_number,hash\n"
    rows = "s,bot,note,'=1+1,false,{},a,x,1,h\ns,bot,note,'-5,true,,b,x,2,h\ns,bot,note,,false,,c,x,3,h\n"
    base = {"session_id": "s", "agent_id": "bot", "step_type": "note"}
    assert read(header + rows).steps == [
        base | {"content": "=1+1", "step_id": "a"},
        base | {"content": -5, "step_id": "b"},
        base | {"content": "", "step_id": "c"},
    ]
    assert read("session_id,step_type,content\ns,note,'=1+1\n").steps[0]["content"] == "'=1+1"


def test_a_date_column_and_a_time_column_make_one_time(read):
    apart = read("Date,Time,Session,Event,Detail\n2026-03-02,2:05 PM,s,note,a\n2026-03-03,,s,note,b\n")
    joined = read("Time,Session,Event,Detail\n2026-03-02T14:05,s,note,a\n2026-03-03,s,note,b\n")
    assert apart.steps == joined.steps and len(apart.steps) == 2


def test_an_id_that_a_spreadsheet_rounded_is_refused(read):
    result = read("session,event,detail\n1.23457E+15,note,a\n")
    assert result.steps == [] and "rounded by a spreadsheet" in result.problems[0].reason


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_line_that_is_or_holds_a_message_gives_its_thinking_and_its_calls(read, wrapped):
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "1", "name": "find", "input": {}}]
    message = {"type": "message", "role": "assistant", "content": blocks, "usage": {"input_tokens": 3}}
    result = read([{"sessionId": "s", "cwd": "/app"} | ({"type": "turn", "message": message} if wrapped else message)])
    assert result.types == ["reasoning", "tool_call"]
    assert (result.steps[0]["metrics"], result.steps[0]["metadata"]["cwd"]) == ({"input_tokens": 3}, "/app")


def test_a_message_that_makes_several_steps_gives_each_its_own_id_and_is_measured_once(read):
    line = {"session_id": "s", "step_id": "m1", "subject_id": "ann", "metrics": {"cost": 2}, "role": "assistant"}
    result = read([line | {"content": "Looking.", "tool_calls": [{"name": "find"}], "usage": {"input_tokens": 3}}])
    assert len(set(result.ids)) == 2 and {step["subject_id"] for step in result.steps} == {"ann"}
    assert [step.get("metrics") for step in result.steps] == [{"input_tokens": 3, "cost": 2}, None]
