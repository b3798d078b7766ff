import gzip
import json
import time

import pytest

from stepseal import LogUnavailable, NotFound
from stepseal.server.intake import Intake
from tests.server.running import running
from tests.waiting import until

JSON = {"Content-Type": "application/json"}


def span(number, parent=None, **attributes):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "look"} | attributes
    return {
        "traceId": f"{number // 10:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": "tool",
        "startTimeUnixNano": str(10**18 + number),
        "endTimeUnixNano": str(10**18 + 1000),
        "attributes": [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()],
    }


def export(server, *spans, purpose=None):
    body = gzip.compress(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode())
    return server.call("writer", "POST", "/v1/traces", purpose, JSON | {"Content-Encoding": "gzip"}, content=body)


def released(ledger, trace):
    for _ in range(600):
        try:
            return ledger.replay_session(f"{trace:032x}").steps
        except NotFound:
            time.sleep(0.05)
    pytest.fail("the trace was never released")


def test_spans_become_steps_attested_to_their_exporter_once(embedded):
    with running(embedded) as server:
        assert [export(server, span(10)).json() for _ in range(2)] == [{}, {}]
        assert released(embedded, 1)
    steps = released(embedded, 1)
    assert [(each.step_type, each.attested_by) for each in steps] == [
        ("tool_call", "writer"),
        ("tool_result", "writer"),
    ]


def test_a_staged_span_outlives_the_server(embedded):
    with running(embedded) as server:
        export(server, span(11, parent=10))
    assert embedded.sessions() == []
    with running(embedded) as server:
        export(server, span(10))
        assert len(released(embedded, 1)) == 4


def test_spans_without_consent_are_rejected_and_the_rest_are_kept(embedded):
    embedded.grant(subject_id="yes", grantee="writer", operations="ingest", purpose="care")
    with running(embedded) as server:
        spans = [span(number, **{"stepseal.subject_id": who}) for number, who in ((10, "yes"), (20, "no"))]
        partial = export(server, *spans, purpose="care").json()["partialSuccess"]
        assert (int(partial["rejectedSpans"]), "subject 'no'" in partial["errorMessage"]) == (1, True)
    assert [row["session_id"] for row in embedded.sessions()] == [f"{1:032x}"]
    assert [(row["subjects"], row["code"]) for row in embedded.access_log()] == [(["no"], "consent_required")]


def test_a_step_whose_grant_ended_while_it_waited_is_dropped_and_blocks_nothing(embedded):
    intake = Intake(embedded._service, 1)
    draft = {"session_id": "s", "agent_id": "a", "step_type": "t", "metadata": {}}
    intake.write('["writer", "care"]', [draft | {"content": 1, "subject_id": "p"}, draft | {"content": 2}])
    intake.close()
    assert [each.content for each in embedded.replay_session("s").steps] == [2]
    assert embedded.access_log()[0]["subjects"] == ["p"]


def test_refusals_are_in_the_form_that_exporters_expect(embedded):
    with running(embedded) as server:
        stranger = server.http.post("/v1/traces", headers={"Content-Type": "application/x-protobuf"})
        assert (stranger.status_code, stranger.headers["Content-Type"]) == (401, "application/x-protobuf")
        assert server.call("writer", "POST", "/v1/traces", headers={"Content-Type": "text/plain"}).status_code == 415
        broken = server.call("writer", "POST", "/v1/traces", headers=JSON, content=b"{")
        assert (broken.status_code, list(broken.json())) == (400, ["message"])


def test_steps_that_cannot_be_written_show_in_status_until_they_are(embedded, monkeypatch):
    def down(*arguments):
        raise LogUnavailable("the disk is full")

    with running(embedded) as server:
        server.token("writer")
        with monkeypatch.context() as patch:
            patch.setattr("stepseal.access.request.Request.write", down)
            export(server, span(10))
            assert until(lambda: embedded.status()["staged"]["reason"]) == "the disk is full"
        assert released(embedded, 1)
    assert embedded.status()["staged"] == {"spans": 0, "bytes": 0, "stuck_s": 0, "reason": None}


def test_a_ledger_that_cannot_be_read_holds_up_spans_only_once(embedded, monkeypatch):
    asked = []

    def no_worker(*arguments):
        asked.append(arguments)
        raise LogUnavailable("no worker")

    with running(embedded) as server:
        server.token("writer")
        monkeypatch.setattr("stepseal.server.intake.Ledger.query", no_worker)
        for trace in (1, 2):
            export(server, span(trace * 10))
            assert released(embedded, trace)
    assert len(asked) == 1
