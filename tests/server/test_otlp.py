import gzip
import json
import zlib
from itertools import count

import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import Agent
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel

from stepseal import Ledger
from stepseal.core.step import MAX_STEP_BYTES
from tests.server.running import running
from tests.waiting import until

PROTOBUF, JSON = "application/x-protobuf", "application/json"
TOOL = {"gen_ai.tool.name": "find"}
_traces = count(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Ledger.open(tmp_path_factory.mktemp("ledger")) as ledger, running(ledger) as server:
        yield server


def span(trace, number, parent=None, attributes=TOOL):
    ids = {"traceId": f"{trace:032X}", "spanId": f"{number:016X}", "parentSpanId": f"{parent:016X}" if parent else ""}
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return ids | {"name": "span", "startTimeUnixNano": str(10**18 + number), "attributes": pairs}


def field(number, data):
    return bytes([number << 3 | 2]) + BytesValue(value=data).SerializeToString()[1:]


def post(server, *spans, name="writer", purpose=None):
    body = {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
    return server.call(name, "POST", "/v1/traces", purpose, json=body)


def steps(server, session_id):
    return server.ledger.query("SELECT * FROM steps WHERE session_id = ? ORDER BY step_number", [session_id])


def settle(server):
    """A writer's traces are written in order, so once this one is in, all before it that were due are too."""
    trace = 10**6 + next(_traces)
    marker = span(trace, 1) | {"startTimeUnixNano": str(4 * 10**18)}
    assert post(server, marker).status_code == 200
    until(lambda: steps(server, f"{trace:032x}"))


def test_two_turns_of_a_real_agent_through_the_real_exporter_are_recorded_once(ledger):
    with running(ledger) as server:
        exporter = OTLPSpanExporter(
            f"{server.url}/v1/traces", headers=server.headers("writer"), compression=Compression.Gzip
        )
        provider, sent = TracerProvider(), InMemorySpanExporter()
        for each in (exporter, sent):
            provider.add_span_processor(SimpleSpanProcessor(each))  # A request a span, so children come first.
        agent = Agent(TestModel(custom_output_text="Mild."), name="forecaster", instructions="Be brief.")
        agent.instrument = InstrumentationSettings(tracer_provider=provider)

        @agent.tool_plain
        def weather(city: str) -> str:
            return f"12 degrees in {city}"

        first = agent.run_sync("Weather?")
        second = agent.run_sync("Sure?", message_history=first.all_messages())
        assert exporter.export(sent.get_finished_spans()) == SpanExportResult.SUCCESS  # A retry of them all.
        provider.shutdown()
        settle(server)

    trace = ledger.replay_session(first.conversation_id)
    assert [(step.step_type, step.content) for step in trace.steps] == [
        ("observation", "Be brief."),
        ("observation", "Weather?"),
        ("tool_call", 'weather({"city": "a"})'),
        ("tool_result", "12 degrees in a"),
        ("conclusion", "Mild."),
        ("observation", "Sure?"),
        ("conclusion", "Mild."),
    ]
    assert trace.chain_valid and trace.steps[-1].provenance == {"model_id": "test"}
    assert {(step.agent_id, step.attested_by) for step in trace.steps} == {("forecaster", "writer")}
    tokens = sum((step.metrics or {}).get("input_tokens", 0) for step in trace.steps)
    assert tokens == first.usage.input_tokens + second.usage.input_tokens > 0
    assert (len(ledger.sessions()), ledger.query("SELECT * FROM rejected")) == (2, [])


def test_public_traces_give_the_same_steps_posted_as_imported(embedded, data):
    names = ["otel-proto-example-trace", "openinference-rag_earnings_agent", "kagent-tempo-batches"]
    paths = [data / "otlp" / f"{name}.json" for name in names]
    with running(embedded) as server:
        for document in (json.loads(path.read_text("utf-8")) for path in paths):
            for export in document if isinstance(document, list) else [document]:
                response = server.call("writer", "POST", "/v1/traces", json=export)
                assert (response.status_code, response.json()) == (200, {})
    sessions = "SELECT string_agg(step_type, ' ' ORDER BY step_number) AS types FROM steps GROUP BY session_id"
    assert sorted(row["types"] for row in embedded.query(sessions)) == [
        "observation observation tool_call tool_result conclusion",
        "retrieval observation conclusion",
    ]
    assert [(report.sealed, report.problems) for report in map(embedded.import_file, paths)] == [(0, [])] * 3


def test_a_tool_span_waits_across_a_restart_for_the_root_that_names_its_session(embedded):
    with running(embedded) as server:
        assert post(server, span(1, 2, parent=1)).status_code == 200
    assert embedded.sessions() == []
    with running(embedded) as server:
        post(server, span(1, 1, attributes={"session.id": "chat"}))
        until(lambda: steps(server, "chat"))
        post(server, span(1, 3, parent=1))
    assert [row["metadata"].count(f"{3:016x}") for row in steps(server, "chat")] == [0, 0, 1, 1]


def test_a_trace_whose_root_never_comes_is_released_after_the_timeout(embedded):
    with running(embedded, trace_timeout_s=0.1) as server:
        post(server, span(1, 2, parent=1))
        assert len(until(lambda: steps(server, f"{1:032x}"))) == 2


def test_children_are_recorded_only_if_the_subject_that_their_root_names_has_consented(server):
    server.ledger.grant(subject_id="ann", grantee="writer", operations="ingest", purpose="care")
    for subject, status in (("ann", 200), ("bob", 403)):
        trace = next(_traces)
        root = {"session.id": subject, "stepseal.subject_id": subject, "stepseal.purpose": "care"}
        post(server, span(trace, 2, parent=1))
        assert post(server, span(trace, 1, attributes=root)).status_code == status
    settle(server)
    server.app.state.intake.staging.release(server.app.state.intake.write, everything=True)  # As the timeout does.
    assert [row["subject_id"] for row in steps(server, "ann")] == ["ann", "ann"]
    assert steps(server, "bob") == steps(server, f"{trace:032x}") == []


def test_json_with_a_bad_span_is_a_partial_success_and_keeps_the_good_one(server):
    good = span(trace := next(_traces), 1) | {"fieldOfALaterVersion": 1}
    arguments = {"kvlistValue": {"values": [{"key": "n", "value": {"intValue": "7"}}]}}
    good["attributes"].append({"key": "input.value", "value": arguments})
    response = post(server, good, good | {"traceId": "abc"})
    assert (response.status_code, response.json()["partialSuccess"]["rejectedSpans"]) == (200, "1")
    assert json.loads(until(lambda: steps(server, f"{trace:032x}"))[0]["input"]) == {"n": 7}


def test_protobuf_reports_rejected_spans_and_nothing_on_full_success(server):
    def send():
        headers = {"Content-Type": PROTOBUF}
        return server.call("writer", "POST", "/v1/traces", headers=headers, content=request.SerializeToString())

    request = ExportTraceServiceRequest()
    response = send()
    assert (response.status_code, response.headers["Content-Type"], response.content) == (200, PROTOBUF, b"")
    request.resource_spans.add().scope_spans.add().spans.add(trace_id=bytes(16), span_id=b"12345678")
    assert ExportTraceServiceResponse.FromString(send().content).partial_success.rejected_spans == 1


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "status", "message"),
    [
        (b"\xff\xff", PROTOBUF, "identity", 400, "not an ExportTraceServiceRequest"),
        (b"{", JSON, "identity", 400, "not JSON"),
        (b'{"resourceSpans": 3}', JSON, "identity", 400, "list of objects"),
        (b"plain", PROTOBUF, "gzip", 400, "not gzip"),
        (gzip.compress(bytes(2**20)) * 33, PROTOBUF, "gzip", 413, "over 32 MiB"),
        (zlib.compress(bytes(33 * 2**20), 1), PROTOBUF, "deflate", 413, "over 32 MiB"),
        (zlib.compress(b"{}")[:-3], JSON, "deflate", 400, "not deflate"),
        (field(1, field(2, b"\x12\x00" * 50_001)), PROTOBUF, "identity", 413, "over 50,000 spans"),
        (field(1, field(2, field(2, b"\x4a\x00" * 2_000_000))), PROTOBUF, "identity", 413, "over 2,000,000 values"),
        (field(1, field(2, b"\x12\xff" * 60_000)), PROTOBUF, "identity", 400, "not an ExportTraceServiceRequest"),
        (json.dumps({"batches": [{"scopeSpans": [{"spans": [{}] * 50_001}]}]}), JSON, "identity", 413, "50,000 spans"),
        (b"[" + b"0," * 2_000_001 + b"0]", JSON, "identity", 413, "over 2,000,000 values"),
        (b"", "text/plain", "identity", 415, "Content-Type"),
        (b"", PROTOBUF, "br", 415, "Content-Encoding"),
    ],
    ids=lambda value: repr(value)[:24] if isinstance(value, str | int) else "body",
)
def test_a_bad_request_gets_a_status_that_is_not_retried(server, body, content_type, encoding, status, message):
    headers = {"Content-Type": content_type, "Content-Encoding": encoding}
    response = server.call("writer", "POST", "/v1/traces", headers=headers, content=body)
    said = response.json()["message"] if content_type == JSON else Status.FromString(response.content).message
    assert response.status_code == status and message in said


def test_only_a_writer_may_export(server):
    assert post(server, span(1, 1), name="auditor").status_code == 403
    assert server.http.post("/v1/traces", json={}).status_code == 401


def test_a_full_staging_asks_the_exporter_to_retry(server, monkeypatch):
    monkeypatch.setattr(server.app.state.intake.staging, "_max_bytes", -1)
    response = post(server, span(next(_traces), 1))
    assert response.status_code == 503 and int(response.headers["Retry-After"]) > 0


def test_a_large_deflated_batch_from_the_real_exporter_is_taken(server):
    provider, sent = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(sent))
    provider.get_tracer("t").start_span("find", attributes=TOOL | {"session.id": "deflated"}).end()
    for number in range(2000):  # Enough that the fields are counted.
        provider.get_tracer("t").start_span("ordinary", attributes={"n": number, "x": 0.5, "list": ["a"]}).end()
    exporter = OTLPSpanExporter(
        f"{server.url}/v1/traces", headers=server.headers("writer"), compression=Compression.Deflate
    )
    assert exporter.export(sent.get_finished_spans()) == SpanExportResult.SUCCESS
    assert len(until(lambda: steps(server, "deflated"))) == 2


def test_a_step_that_passes_the_limit_only_once_attested_is_an_error_and_blocks_nothing(embedded):
    def result(trace, size):
        post(server, span(trace, 1, attributes=TOOL | {"output.value": "x" * size}))
        return until(lambda: steps(server, f"{trace:032x}")[1:])[0]

    with running(embedded) as server:
        result(1, 1)
        [sealed] = embedded.query("SELECT octet_length(body) AS size FROM entries WHERE step_type = 'tool_result'")
        assert "the limit is 16 MiB" in result(2, MAX_STEP_BYTES - sealed["size"] + 50)["error"]
        assert result(3, 2)["content"] == "xx"


def test_what_the_writer_logged_during_a_trace_is_not_recorded_again(server):
    call = {"step_type": "tool_call", "content": "find()", "name": "find", "tool_call_id": "c1"}
    for name, trace in (("writer", next(_traces)), ("another", next(_traces))):
        with server.open(name, "writer") as remote:
            remote.log_step(session_id=f"{trace:032x}", agent_id="a", created_at="2001-09-09T01:46:40Z", **call)
        post(server, span(trace, 1, attributes=TOOL | {"gen_ai.tool.call.id": "c1"}))
        settle(server)
        *calls, result = steps(server, f"{trace:032x}")
        assert (len(calls), result["parent_id"]) == (1 if name == "writer" else 2, calls[-1]["step_id"])
