"""Files to import, OTLP requests, and models' streamed replies. The seeds are the tests' own samples."""

import gzip
import json
import zlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from stepseal.core.errors import InvalidInput
from stepseal.producers.dialects.steps import steps_of
from stepseal.producers.importers.formats import Options
from stepseal.producers.importers.load import import_file
from stepseal.producers.otlp import wire
from stepseal.producers.otlp.history import History
from stepseal.producers.otlp.mapping import TraceMemory, trace_steps
from stepseal.producers.recorder.replies import reply_in
from tests.producers.dialects import shapes
from tests.producers.importers import test_platforms, test_sessions

SAMPLES = Path(test_sessions.__file__).with_name("samples")
ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.input.messages": json.dumps(test_platforms.HISTORY),
    "gen_ai.output.messages": json.dumps([test_platforms.ANSWER]),
    "gen_ai.usage.input_tokens": "7",
}
CALL = {"index": 0, "id": "c", "function": {"name": "find", "arguments": '{"q":'}}
CHAT = [
    {"choices": [{"index": 0, "delta": {"content": "Hi", "tool_calls": [CALL]}, "finish_reason": "stop"}]},
    "[DONE]",
]
MESSAGES = [
    {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": {"input_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "c", "name": "find"}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
    {"type": "message_stop"},
]
RESPONSES = [{"type": "response.completed", "response": shapes.responses_reply(*shapes.RESPONSES_ITEMS)}]


def _trace(hex_ids):
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    span = spans.add(trace_id=b"t" * 16, span_id=b"s" * 8, name="chat", start_time_unix_nano=17 * 10**17)
    for key, value in ATTRIBUTES.items():
        span.attributes.add(key=key).value.string_value = value
    if not hex_ids:
        return request.SerializeToString()
    fields = {"traceId": span.trace_id.hex(), "spanId": span.span_id.hex(), "name": "chat", "startTimeUnixNano": "17"}
    fields["attributes"] = [{"key": key, "value": {"stringValue": value}} for key, value in ATTRIBUTES.items()]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [fields]}]}]}).encode()


def _otlp(data, content_type, encoding=None):
    with suppress(InvalidInput):
        wire.decode_request(data, content_type, encoding, wire.LOGS)
    spans, _ = wire.decode_request(data, content_type, encoding)
    for trace_id in {span.trace_id for span in spans}:
        own = [span for span in spans if span.trace_id == trace_id]
        trace_steps(own, TraceMemory(), defaultdict(History).__getitem__)


def otlp_json(data):
    _otlp(data, "application/json")


def otlp_protobuf(data):
    _otlp(data, wire.PROTOBUF)


def otlp_compressed(data):
    _otlp(data, wire.PROTOBUF, "gzip" if data.startswith(b"\x1f") else "deflate")


def _reply(data, content_type):
    steps_of(reply_in(data, content_type).message)


def server_sent_events(data):
    _reply(data, "text/event-stream")


def aws_events(data):
    _reply(data, "application/vnd.amazon.eventstream")


def targets(folder):
    def imported(data):
        (folder / "input").write_bytes(data)
        import_file(None, str(folder / "input"), Options())

    logs = (test_sessions.CLAUDE, test_sessions.CODEX, test_sessions.GEMINI, test_platforms.OBSERVATIONS)
    return {
        imported: [
            *((SAMPLES / name).read_bytes() for name in ("refunds.csv", "refunds.jsonl", "runs.json")),
            *("".join(f"{json.dumps(each)}\n" for each in lines).encode() for lines in logs),
            _trace(hex_ids=True),
        ],
        otlp_json: [_trace(hex_ids=True)],
        otlp_protobuf: [_trace(hex_ids=False)],
        otlp_compressed: [compress(_trace(hex_ids=False)) for compress in (gzip.compress, zlib.compress)],
        server_sent_events: [shapes.sse(*each) for each in (CHAT, MESSAGES, RESPONSES, shapes.GEMINI_EVENTS)],
        aws_events: [b"".join(map(shapes.aws_chunk, MESSAGES))],
    }
