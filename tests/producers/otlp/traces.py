"""Small spans for tests."""

import json

from stepseal.producers.otlp.spans import read_spans


def span(number, parent=None, *, trace=1, start=None, end=None, error=None, **attributes):
    """Span N starts at second N. In attribute names, __ stands for a dot."""
    start = number if start is None else start
    fields = {
        "trace_id": f"{trace:032x}",
        "span_id": f"{number:016x}",
        "parent_span_id": parent and f"{parent:016x}",
        "name": f"span {number}",
        "start_time": int(start * 1e9),
        "end_time": int((end or start + 0.5) * 1e9),
        "status": {"code": 2, "message": error} if error else {},
        "attributes": {name.replace("__", "."): value for name, value in attributes.items() if value is not None},
    }
    [made], _ = read_spans(fields)
    return made


def agent(number=1, parent=None, session="chat-1", **more):
    named = {"gen_ai__agent__name": "helper", "gen_ai__conversation__id": session}
    return span(number, parent, end=100, gen_ai__operation__name="invoke_agent", **named | more)


def model(number, given=None, answer=None, parent=1, tokens=10, **more):
    return span(
        number,
        parent,
        gen_ai__operation__name="chat",
        gen_ai__input__messages=given and json.dumps(given),
        gen_ai__output__messages=answer and json.dumps([answer]),
        gen_ai__usage__input_tokens=tokens,
        **more,
    )


def tool(number, call_id="c1", arguments='{"q": 1}', result="found", parent=1, **more):
    return span(
        number,
        parent,
        gen_ai__operation__name="execute_tool",
        gen_ai__tool__name="find",
        gen_ai__tool__call__id=call_id,
        gen_ai__tool__call__arguments=arguments,
        gen_ai__tool__call__result=result,
        **more,
    )


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": any_value(each)} for key, each in value.items()]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    return {"stringValue": value}


def records(number, *events, trace=1):
    """Log records of span N, all at one instant. An event is a name and a body."""
    where = {"traceId": f"{trace:032x}", "spanId": f"{number:016x}", "timeUnixNano": str(number * 10**9)}
    logs = [where | {"eventName": name, "body": any_value(body)} for name, body in events]
    return read_spans({"resourceLogs": [{"scopeLogs": [{"logRecords": logs}]}]})[0]


def says(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def calls(call_id="c1"):
    part = {"type": "tool_call", "id": call_id, "name": "find", "arguments": {"q": 1}}
    return {"role": "assistant", "parts": [part]}


def returns(call_id="c1"):
    return {"role": "tool", "parts": [{"type": "tool_call_response", "id": call_id, "response": "found"}]}


ASK = [says("system", "Be brief."), says("user", "Where?")]
TURN = [model(2, ASK, calls()), tool(3), model(4, [*ASK, calls(), returns()], says("assistant", "Here."))]
CONTENTS = ["Be brief.", "Where?", 'find({"q": 1})', "found", "Here."]
