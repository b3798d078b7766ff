"""OTLP/HTTP bodies and status codes, for any web framework."""

import gzip
import io
import json
import zlib
from typing import Any, NamedTuple

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from stepseal.core.errors import InvalidInput
from stepseal.producers.otlp.spans import Span, read_spans

MAX_BODY_BYTES = 32 * 2**20
_PROTOBUF = "application/x-protobuf"
_JSON = "application/json"
_RETRY_AFTER_S = 5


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
    body: bytes, content_type: str | None, content_encoding: str | None = None
) -> tuple[list[Span], list[str]]:
    """The spans, and a reason for each that is unusable."""
    if _media_type(content_type) not in (_PROTOBUF, _JSON):
        raise _Refused(415, f"Content-Type must be {_PROTOBUF} or {_JSON}")
    encoding = (content_encoding or "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise _Refused(415, "Content-Encoding must be gzip or absent")
    if encoding == "gzip" and len(body) <= MAX_BODY_BYTES:
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise InvalidInput("the body is not gzip data") from None
    if len(body) > MAX_BODY_BYTES:
        raise _Refused(413, "the request is over 32 MiB: lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
    return read_spans(_from_json(body) if _media_type(content_type) == _JSON else _from_protobuf(body))


def success(rejected: list[str], content_type: str | None) -> Reply:
    response = ExportTraceServiceResponse()
    if rejected:
        response.partial_success.rejected_spans = len(rejected)
        response.partial_success.error_message = "; ".join(rejected[:5])
    if _media_type(content_type) == _JSON:
        return Reply(200, {"Content-Type": _JSON}, json.dumps(MessageToDict(response)).encode())
    return Reply(200, {"Content-Type": _PROTOBUF}, response.SerializeToString())


def refusal(status: int, message: str, content_type: str | None) -> Reply:
    """A `google.rpc.Status` body. Exporters retry 429, 502, 503 and 504, and drop the spans otherwise."""
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if status in (429, 503) else {}
    if _media_type(content_type) == _JSON:
        return Reply(status, headers | {"Content-Type": _JSON}, json.dumps({"message": message}).encode())
    # OTLP uses only Status's field 2, a string. StringValue is the same as field 1, so swap the tag.
    body = b"\x12" + StringValue(value=message or "refused").SerializeToString()[1:]
    return Reply(status, headers | {"Content-Type": _PROTOBUF}, body)


def _media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def _from_json(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        raise InvalidInput("the body is not JSON") from None
    if not isinstance(document, dict):
        raise InvalidInput("the body is not a JSON object")
    return document


def _from_protobuf(body: bytes) -> dict[str, Any]:
    try:
        return MessageToDict(ExportTraceServiceRequest.FromString(body))
    except DecodeError:
        raise InvalidInput("the body is not an ExportTraceServiceRequest") from None
