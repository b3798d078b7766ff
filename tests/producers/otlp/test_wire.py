import gzip
import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.instrumented import InstrumentationSettings
from pydantic_ai.models.test import TestModel

from stepseal.producers.otlp import wire
from stepseal.producers.otlp.staging import Staging
from tests.producers.otlp.traces import TURN

PROTOBUF, JSON = "application/x-protobuf", "application/json"


@pytest.fixture
def staging(tmp_path):
    with closing(Staging(tmp_path / "otlp.sqlite")) as staging:
        yield staging


@pytest.fixture
def exporting(staging):
    """A tracer provider that sends each span to a loopback receiver, and the requests that it made."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((body, self.headers["Content-Type"], self.headers["Content-Encoding"]))
            reply = wire.receive(staging, *requests[-1])
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(endpoint, compression=Compression.Gzip)))
        yield provider, requests
        provider.shutdown()
        server.shutdown()


def released(staging):
    steps = []
    staging.release(lambda writer, batch: steps.extend(batch))
    return steps


def test_two_turns_of_a_real_agent_through_the_real_exporter_are_recorded_once(staging, exporting):
    provider, requests = exporting
    agent = Agent(TestModel(custom_output_text="Mild."), name="forecaster", instructions="Be brief.")
    agent.instrument = InstrumentationSettings(tracer_provider=provider)

    @agent.tool_plain
    def weather(city: str) -> str:
        return f"12 degrees in {city}"

    first = agent.run_sync("Weather?")
    second = agent.run_sync("Sure?", message_history=first.all_messages())
    steps = released(staging)
    said = ["Be brief.", "Weather?", 'weather({"city": "a"})', "12 degrees in a", "Mild.", "Sure?", "Mild."]
    assert [step["content"] for step in steps] == said
    assert {(step["session_id"], step["agent_id"]) for step in steps} == {(first.conversation_id, "forecaster")}
    recorded = sum(step.get("metrics", {}).get("input_tokens", 0) for step in steps)
    assert recorded == first.usage.input_tokens + second.usage.input_tokens > 0

    assert {wire.receive(staging, *request).status for request in requests} == {200}
    assert released(staging) == []


def test_json_with_a_bad_span_is_a_partial_success_and_keeps_the_good_one(staging):
    attributes = [
        {"key": "gen_ai.tool.name", "value": {"stringValue": "find"}},
        {
            "key": "input.value",
            "value": {"kvlistValue": {"values": [{"key": "n", "value": {"intValue": "7"}}]}},
        },
    ]
    good = {"traceId": "AB" * 16, "spanId": "CD" * 8, "attributes": attributes, "newField": 1}
    body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [good, good | {"traceId": "abc"}]}]}]})
    reply = wire.receive(staging, body.encode(), "Application/JSON; charset=utf-8", None)
    assert (reply.status, json.loads(reply.body)["partialSuccess"]["rejectedSpans"]) == (200, "1")
    call, _ = released(staging)
    assert (call["session_id"], call["input"]) == ("ab" * 16, {"n": 7})


def test_protobuf_reports_rejected_spans_and_nothing_on_full_success(staging):
    request = ExportTraceServiceRequest()
    assert wire.receive(staging, request.SerializeToString(), PROTOBUF, None) == (
        200,
        {"Content-Type": PROTOBUF},
        b"",
    )
    request.resource_spans.add().scope_spans.add().spans.add(trace_id=bytes(16), span_id=b"12345678")
    reply = wire.receive(staging, request.SerializeToString(), PROTOBUF, None)
    assert ExportTraceServiceResponse.FromString(reply.body).partial_success.rejected_spans == 1


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "status", "message"),
    [
        (b"\xff\xff", PROTOBUF, None, 400, "not an ExportTraceServiceRequest"),
        (b"{", JSON, None, 400, "not JSON"),
        (b'{"resourceSpans": 3}', JSON, None, 400, "list of objects"),
        (b"plain", PROTOBUF, "gzip", 400, "not gzip"),
        (gzip.compress(bytes(2**20)) * 33, PROTOBUF, "gzip", 413, "over 32 MiB"),
        (b"", "text/plain", None, 415, "Content-Type"),
        (b"", PROTOBUF, "br", 415, "Content-Encoding"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_request_gets_a_status_that_is_not_retried(staging, body, content_type, encoding, status, message):
    reply = wire.receive(staging, body, content_type, encoding)
    said = json.loads(reply.body)["message"] if content_type == JSON else Status.FromString(reply.body).message
    assert reply.status == status and message in said


def test_a_full_staging_asks_the_exporter_to_retry(tmp_path):
    with closing(Staging(tmp_path / "otlp.sqlite", max_bytes=1)) as staging:
        staging.add(TURN)
        reply = wire.receive(staging, b"{}", JSON, None)
    assert (reply.status, reply.headers["Retry-After"]) == (503, "5")
