"""Importing traces into a ledger that version 0.1.0 filled."""

import json

from tests.producers.otlp.traces import any_value


def export(path, trace, **attributes):
    pairs = [{"key": key, "value": any_value(value)} for key, value in attributes.items()]
    span = {"traceId": trace, "spanId": "1" * 16, "name": "n", "startTimeUnixNano": "1", "attributes": pairs}
    path.write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}), "utf-8")
    return path


def test_a_trace_that_is_read_otherwise_now_is_left_out_and_a_new_one_is_not(embedded, tmp_path):
    old, new = "a" * 32, "b" * 32
    attributes = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": "9", "ai.response.text": "Rain."}
    attributes["ai.telemetry.metadata.sessionId"] = "chat"
    key = f"otlp:{old}{'1' * 16}:out0"  # 0.1.0 saw neither the text nor the session.
    embedded.log_step(session_id=old, agent_id="a", step_type="model_call", content="n", idempotency_key=key)
    report = embedded.import_file(export(tmp_path / "old.json", old, **attributes))
    assert (report.sealed, report.conflict, list(report.left_out.values())) == (0, 0, [1])
    path = export(tmp_path / "new.json", new, **attributes)
    assert [(each.sealed, each.duplicate) for each in map(embedded.import_file, [path] * 2)] == [(1, 0), (0, 1)]
