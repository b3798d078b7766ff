"""OTLP bodies and status codes, for any web framework."""

import gzip
import io
import json
import zlib
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from stepseal.core.errors import InvalidInput
from stepseal.producers.otlp.spans import Span, holds_more_than, read_spans

MAX_BODY_BYTES = 32 * 2**20
MAX_ITEMS = 50_000  # Spans or log records in one request.
MAX_VALUES = 2_000_000  # A few bytes of a body each, but a hundred or more once it is parsed.
PROTOBUF = "application/x-protobuf"
_JSON = "application/json"
_RETRY_AFTER_S = 5
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_MAX_DEPTH = 100  # As in protobuf.


class Signal(NamedTuple):
    request: Any
    response: Any
    rejected: str
    service: str


TRACES = Signal(ExportTraceServiceRequest, ExportTraceServiceResponse, "rejected_spans", "trace.v1.TraceService")
LOGS = Signal(ExportLogsServiceRequest, ExportLogsServiceResponse, "rejected_log_records", "logs.v1.LogsService")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class _Refused(InvalidInput):
    """With a status other than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def decode_request(
    body: bytes, content_type: str | None, content_encoding: str | None = None, signal: Signal = TRACES
) -> tuple[list[Span], list[str]]:
    """The spans, and a reason for each that is unusable."""
    if _media_type(content_type) not in (PROTOBUF, _JSON):
        raise _Refused(415, f"Content-Type must be {PROTOBUF} or {_JSON}")
    if len(body) <= MAX_BODY_BYTES:
        body = _unzipped(body, (content_encoding or "identity").strip().lower())
    if len(body) > MAX_BODY_BYTES:
        raise _too_large("is over 32 MiB")
    # Messages are JSON inside an attribute's text, so this counts what they will become too.
    if body.count(b"{") + body.count(b"[") > MAX_VALUES:
        raise _too_many_values()
    return read_spans(_from_json(body) if _media_type(content_type) == _JSON else _from_protobuf(body, signal))


def success(rejected: list[str], content_type: str | None, signal: Signal = TRACES) -> Reply:
    response = signal.response()
    if rejected:
        setattr(response.partial_success, signal.rejected, len(rejected))
        response.partial_success.error_message = "; ".join(rejected[:5])
    if _media_type(content_type) == _JSON:
        return Reply(200, {"Content-Type": _JSON}, json.dumps(MessageToDict(response)).encode())
    return Reply(200, {"Content-Type": PROTOBUF}, response.SerializeToString())


def refusal(status: int, message: str, content_type: str | None) -> Reply:
    """A `google.rpc.Status` body. Exporters retry 429, 502, 503 and 504, and drop the spans otherwise."""
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if status in (429, 503) else {}
    if _media_type(content_type) == _JSON:
        return Reply(status, headers | {"Content-Type": _JSON}, json.dumps({"message": message}).encode())
    # OTLP uses only Status's field 2, a string. StringValue is the same as field 1, so swap the tag.
    body = b"\x12" + StringValue(value=message or "refused").SerializeToString()[1:]
    return Reply(status, headers | {"Content-Type": PROTOBUF}, body)


def _media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def _too_large(what: str) -> _Refused:
    return _Refused(413, f"the request {what}: lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE")


def _too_many_items() -> _Refused:
    return _too_large(f"has over {MAX_ITEMS:,} spans or log records")


def _too_many_values() -> _Refused:
    return _too_large(f"has over {MAX_VALUES:,} values")


def _unzipped(body: bytes, encoding: str) -> bytes:
    """At most one byte past the limit."""
    if encoding not in ("identity", "gzip", "deflate"):
        raise _Refused(415, "Content-Encoding must be gzip, deflate or absent")
    try:
        if encoding == "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        if encoding == "deflate":
            stream = zlib.decompressobj()
            body = stream.decompress(body, MAX_BODY_BYTES + 1)
            if not stream.eof and len(body) <= MAX_BODY_BYTES:
                raise EOFError
    except (OSError, EOFError, zlib.error):
        raise InvalidInput(f"the body is not {encoding} data") from None
    return body


def _from_json(body: bytes) -> dict[str, Any]:
    if body.count(b",") > MAX_VALUES:
        raise _too_many_values()
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        raise InvalidInput("the body is not JSON") from None
    if not isinstance(document, dict):
        raise InvalidInput("the body is not a JSON object")
    if holds_more_than(document, MAX_ITEMS):
        raise _too_many_items()
    return document


def _from_protobuf(body: bytes, signal: Signal) -> dict[str, Any]:
    try:
        if len(body) > 2 * MAX_ITEMS:  # A field takes two bytes at least.
            _count_fields(body, signal.request.DESCRIPTOR)
        return MessageToDict(signal.request.FromString(body))
    except (DecodeError, LookupError):
        raise InvalidInput(f"the body is not an {signal.request.__name__}") from None


def _count_fields(body: bytes, kind: Descriptor) -> None:
    """Refuse too many before protobuf builds them. It has no such limit, and no way to count without building."""
    at = items = 0
    nested, end = _nested(kind), len(body)
    outer: list[tuple[dict[int, tuple[Any, bool]], int]] = []  # The same two, for the messages around this one.
    for _ in range(MAX_VALUES):
        while at >= end:
            if not outer:
                return
            nested, end = outer.pop()
        tag, at = (body[at], at + 1) if body[at] < 128 else _varint(body, at)
        form = tag & 7
        if form not in (0, 2):
            at += _FIXED_BYTES[form]
            continue
        size, at = (body[at], at + 1) if body[at] < 128 else _varint(body, at)
        if tag in nested:
            inner, is_item = nested[tag]
            if (items := items + is_item) > MAX_ITEMS:
                raise _too_many_items()
            if size:
                outer.append((nested, end))
                nested, end = _nested(inner), at + size
        elif form:
            at += size
        if len(outer) > _MAX_DEPTH:
            raise DecodeError
    raise _too_many_values()


@cache
def _nested(kind: Descriptor) -> dict[int, tuple[Any, bool]]:
    """By tag, each field that holds a message: its kind, and whether it is a span or a log record."""
    fields = [field for field in kind.fields if field.message_type]
    return {field.number << 3 | 2: (field.message_type, field.name in ("spans", "log_records")) for field in fields}


def _varint(body: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (body[at + index] & 127) << 7 * index
        if body[at + index] < 128:
            return value, at + index + 1
    raise DecodeError
