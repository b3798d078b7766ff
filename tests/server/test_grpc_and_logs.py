"""The real OpenTelemetry exporters, over both protocols, with messages sent as log records."""

import threading
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc import _log_exporter as grpc_logs
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_traces
from opentelemetry.exporter.otlp.proto.http import _log_exporter as http_logs
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_traces
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from stepseal import ConfigurationError
from stepseal.server import grpc_server
from stepseal.server.grpc_server import serving_grpc
from tests.server.running import running
from tests.waiting import until

TRACES = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


@contextmanager
def both(ledger):
    with running(ledger, trace_timeout_s=0.5) as server, serving_grpc(server.app.state, "127.0.0.1", 0) as server.port:
        yield server


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("logs_first", [True, False])
def test_a_span_and_its_log_records_make_one_conversation(embedded, protocol, logs_first):
    with both(embedded) as server:
        headers = {name.lower(): value for name, value in server.headers("writer").items()}
        if protocol == "grpc":
            options = {"insecure": True, "headers": headers, "compression": grpc.Compression.Gzip}
            to_spans = grpc_traces.OTLPSpanExporter(f"127.0.0.1:{server.port}", **options)
            to_logs = grpc_logs.OTLPLogExporter(f"127.0.0.1:{server.port}", **options)
        else:
            to_spans = http_traces.OTLPSpanExporter(f"{server.url}/v1/traces", headers=headers)
            to_logs = http_logs.OTLPLogExporter(f"{server.url}/v1/logs", headers=headers)
        spans, logs = TracerProvider(), LoggerProvider()
        spans.add_span_processor(BatchSpanProcessor(to_spans))
        logs.add_log_record_processor(BatchLogRecordProcessor(to_logs))
        call = {"gen_ai.operation.name": "chat", "session.id": "s", "gen_ai.usage.input_tokens": 9}
        with spans.get_tracer("t").start_as_current_span("chat", attributes=call):
            emit = logs.get_logger("t").emit
            emit(event_name="gen_ai.user.message", body={"content": "Where?"})
            emit(body="connected")
            emit(event_name="gen_ai.choice", body={"index": 0, "message": {"role": "assistant", "content": "Here."}})
        for provider in (logs, spans) if logs_first else (spans, logs):
            provider.shutdown()
        until(lambda: embedded.query("SELECT 1 FROM steps WHERE session_id = 's' AND step_type = 'conclusion'"))
    steps = embedded.replay_session("s").steps
    assert [step.content for step in steps if step.step_type != "model_call"] == ["Where?", "Here."]
    assert sum((step.metrics or {}).get("input_tokens", 0) for step in steps) == 9
    assert {step.attested_by for step in steps} == {"writer"}


def test_grpc_refuses_as_http_does(embedded, monkeypatch):
    def code(name, body=b""):
        metadata = [("authorization", f"Bearer {server.token(name)}")] if name else []
        with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel, pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary(TRACES)(body, metadata=metadata, timeout=30)
        return raised.value.code().name

    with both(embedded) as server:
        assert [code(None), code("auditor")] == ["UNAUTHENTICATED", "PERMISSION_DENIED"]
        assert code("writer", b"\xff\xff") == "INVALID_ARGUMENT"
        assert code("writer", bytes(33 * 2**20)) == "RESOURCE_EXHAUSTED"
        monkeypatch.setattr(server.app.state.intake.staging, "_max_bytes", -1)
        assert code("writer") == "UNAVAILABLE"
        with pytest.raises(ConfigurationError, match="--grpc-port"), serving_grpc(None, "127.0.0.1", server.port):
            pass


def test_grpc_calls_that_never_send_are_ended_and_others_go_on(embedded, monkeypatch):
    monkeypatch.setattr(grpc_server, "_MESSAGE_S", 0.5)
    with both(embedded) as server, grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        metadata, never = [("authorization", f"Bearer {server.token('writer')}")], threading.Event()
        try:
            silent = [channel.stream_unary(TRACES).future(iter(never.wait, True), metadata=metadata) for _ in range(8)]
            assert {each.exception(30).code().name for each in silent} == {"CANCELLED"}
        finally:
            never.set()
        monkeypatch.undo()
        assert channel.unary_unary(TRACES)(b"", metadata=metadata, timeout=30) == b""


def test_a_message_that_belongs_to_no_span_is_reported_as_rejected(embedded):
    request = ExportLogsServiceRequest()
    request.resource_logs.add().scope_logs.add().log_records.add(event_name="gen_ai.user.message")
    with running(embedded) as server:
        headers = {"Content-Type": "application/x-protobuf"}
        response = server.call("writer", "POST", "/v1/logs", headers=headers, content=request.SerializeToString())
    partial = ExportLogsServiceResponse.FromString(response.content).partial_success
    assert partial.rejected_log_records == 1 and "no span" in partial.error_message
