"""Spans and GenAI log records, read from OTLP's JSON form and from the forms that other tools save it in."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from hashlib import sha256
from itertools import islice
from typing import Any, Literal

import msgspec

from stepseal.core.errors import InvalidInput
from stepseal.core.times import read_time
from stepseal.core.values import dumps, jsonable, to_micros
from stepseal.producers.dialects.fields import embedded_json, label, lookup

Kind = Literal["model", "tool", "retrieval", "embedding", "evaluation", "agent", "chain", "other", "record"]

LABELS = ("subject_id", "purpose", "classification")
_ENVELOPES = ("resourceSpans", "resource_spans", "batches")
_LOG_ENVELOPES = ("resourceLogs", "resource_logs")
MESSAGE_EVENT = re.compile(
    r"gen_ai\.(?:(system|user|assistant|tool)\.message|choice|client\.inference\.operation\.details)"
)
_HEX = re.compile(r"(?:0x)?([0-9a-f]+)")
_KIND_ATTRIBUTES = (
    "openinference.span.kind",
    "gen_ai.operation.name",
    "traceloop.span.kind",
    "llm.request.type",
    "ai.operationId",
)
_KINDS: dict[Kind, tuple[str, ...]] = {
    "model": ("llm", "chat", "text_completion", "generate_content", "completion", "decision", "dogenerate", "dostream"),
    "tool": ("tool", "execute_tool", "toolcall"),
    "retrieval": ("retriever", "reranker", "retrieval", "rerank", "dorerank"),
    "embedding": ("embedding", "embeddings", "doembed"),
    "evaluation": ("evaluator", "guardrail"),
    "agent": ("agent", "invoke_agent", "generatetext", "streamtext", "generateobject", "streamobject"),
}


class Span(msgspec.Struct):
    """A log record waits as a span of the kind `record`, with one event, under the span that it belongs to."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    kind: Kind
    start_ns: int
    end_ns: int
    attributes: dict[str, Any]
    resource: dict[str, Any]
    events: list[tuple[str, dict[str, Any]]]
    error: str | None
    lost: dict[str, int] = {}
    """How many attributes and events its SDK says that it dropped."""
    redacted: bool = False


def is_trace_json(value: dict[str, Any]) -> bool:
    """An export, or one span without its envelope."""
    if any(name in value for name in (*_ENVELOPES[:2], *_LOG_ENVELOPES)):
        return True
    if isinstance(batches := value.get("batches"), list):
        return any(isinstance(batch, dict) and "resource" in batch for batch in batches)
    has_id = "spanId" in value or "span_id" in value or lookup(value, "context.span_id") is not None
    return has_id and "attributes" in value and "name" in value


def read_spans(document: dict[str, Any]) -> tuple[list[Span], list[str]]:
    """The spans, and a reason for each that is unusable. A malformed envelope raises `InvalidInput`."""
    spans, rejected = [], []
    for number, (fields, resource) in enumerate(_unwrap(document), 1):
        try:
            spans.append(_span(fields, resource))
        except InvalidInput as error:
            rejected.append(f"span {number}: {error}")
    repeats: Counter[str] = Counter()
    for number, (fields, resource) in enumerate(_unwrap_logs(document), 1):
        try:
            spans += _record(fields, resource, number, repeats)
        except InvalidInput as error:
            rejected.append(f"log record {number}: {error}")
    return spans, rejected


def holds_more_than(document: dict[str, Any], most: int) -> bool:
    return any(next(islice(items(document), most, None), None) for items in (_unwrap, _unwrap_logs))


def trace_ids_in(text: str) -> Iterator[str]:
    """The traces that damaged JSON names."""
    for spelled in re.findall(r'"trace_?[iI]d": ?"([^"]{1,34})"', text):
        with suppress(InvalidInput):
            yield _id(spelled, 16, "trace id") or ""


def _unwrap(document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    if "attributes" in document and not any(name in document for name in _ENVELOPES):
        yield document, _resource(document)
    for batch in _objects(document, *_ENVELOPES):
        resource = _resource(batch)
        for scope in _objects(batch, "scopeSpans", "scope_spans", "instrumentationLibrarySpans"):
            for fields in _objects(scope, "spans"):
                yield fields, resource


def _unwrap_logs(document: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for batch in _objects(document, *_LOG_ENVELOPES):
        resource = _resource(batch)
        for scope in _objects(batch, "scopeLogs", "scope_logs"):
            for fields in _objects(scope, "logRecords", "log_records"):
                yield fields, resource


def _resource(holder: dict[str, Any]) -> dict[str, Any]:
    """Only what goes into steps: a copy goes with every span."""
    attributes = _attributes(lookup(holder, "resource.attributes"))
    wanted = ["service.name", "service.version", "session.id", "gen_ai.conversation.id", "gen_ai.agent.name"]
    wanted += [f"stepseal.{name}" for name in LABELS]
    return {name: text[:1024] for name in wanted if (text := label(attributes.get(name)))}


def _objects(holder: dict[str, Any], *names: str) -> list[dict[str, Any]]:
    items = lookup(holder, *names) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InvalidInput(f"{names[0]} must be a list of objects")
    return items


def _span(fields: dict[str, Any], resource: dict[str, Any]) -> Span:
    trace_id = _id(lookup(fields, "traceId", "trace_id", "context.trace_id"), 16, "trace id")
    span_id = _id(lookup(fields, "spanId", "span_id", "context.span_id"), 8, "span id")
    if not trace_id or not span_id:
        raise InvalidInput("its trace id or span id is missing or zero")
    attributes = _attributes(fields.get("attributes"))
    events = [
        (jsonable(label(event.get("name")) or ""), _attributes(event.get("attributes")))
        for event in _objects(fields, "events", "span_events")
    ]
    start_ns = _time_ns(lookup(fields, "startTimeUnixNano", "start_time_unix_nano", "start_time"))
    end_ns = _time_ns(lookup(fields, "endTimeUnixNano", "end_time_unix_nano", "end_time"))
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_id=_id(lookup(fields, "parentSpanId", "parent_span_id", "parent_id"), 8, "parent id"),
        name=jsonable(label(fields.get("name")) or "span")[:1024],
        kind=kind_of(attributes),
        start_ns=start_ns or end_ns,
        end_ns=max(start_ns, end_ns),
        attributes=attributes,
        resource=resource,
        events=events,
        error=jsonable(_error(fields.get("status"), attributes, events)),
        lost=_lost(fields),
    )


def _record(fields: dict[str, Any], resource: dict[str, Any], number: int, repeats: Counter[str]) -> list[Span]:
    """Nothing for an application's ordinary logs."""
    attributes = _attributes(fields.get("attributes"))
    name = str(lookup(fields, "eventName", "event_name") or attributes.get("event.name"))
    if not MESSAGE_EVENT.fullmatch(name):
        return []
    trace_id = _id(lookup(fields, "traceId", "trace_id"), 16, "trace id")
    parent_id = _id(lookup(fields, "spanId", "span_id"), 8, "span id")
    if not trace_id or not parent_id:
        raise InvalidInput("it belongs to no span: turn on tracing too")
    body = embedded_json(_attributes([{"key": "body", "value": fields.get("body")}])["body"])
    said = {key: value for key, value in attributes.items() if key.startswith("gen_ai.")}
    said |= body if isinstance(body, dict) else {} if body is None else {"content": body}
    time_ns = _time_ns(lookup(fields, "timeUnixNano", "time_unix_nano"))
    time_ns = time_ns or _time_ns(lookup(fields, "observedTimeUnixNano", "observed_time_unix_nano"))
    # A record has no id. A retry must give the same one, and a prompt may hold one message twice.
    digest = sha256(dumps([parent_id, time_ns, name, said])).hexdigest()
    repeats[digest] += 1
    span_id = sha256(f"{digest}{repeats[digest]}".encode()).hexdigest()[:16]
    end_ns = time_ns + number  # Keeps the order of records that share a time.
    rest = {key: value for key, value in attributes.items() if key != "event.name"}
    events = [(name, said)]
    return [
        Span(trace_id, span_id, parent_id, name, "record", time_ns, end_ns, rest, resource, events, None, _lost(fields))
    ]


def _lost(fields: dict[str, Any]) -> dict[str, int]:
    def count(holder: dict[str, Any], what: str) -> int:
        stated = str(lookup(holder, f"dropped{what.title()}Count", f"dropped_{what}_count"))
        return int(stated) if stated.isdecimal() and len(stated) < 11 else 0

    attributes = sum(count(holder, "attributes") for holder in (fields, *_objects(fields, "events", "span_events")))
    return {what: n for what, n in (("attributes", attributes), ("events", count(fields, "events"))) if n}


def _id(value: Any, size: int, what: str) -> str | None:
    """OTLP/JSON spells ids in hex; protobuf's own JSON, which some tools save, in base64."""
    if value in (None, ""):
        return None
    digits = _HEX.fullmatch(str(value).lower())
    try:
        raw = bytes.fromhex(digits[1]) if digits else base64.b64decode(value, validate=True)
    except (ValueError, TypeError):
        raw = b""
    if len(raw) != size:
        raise InvalidInput(f"its {what} is not {size} bytes in hex or base64")
    return raw.hex() if any(raw) else None


def _time_ns(value: Any) -> int:
    try:
        if isinstance(value, str) and not value.isdigit():
            moment = read_time(value)
            value = to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC)) * 1000
        if 0 <= (nanoseconds := int(value or 0)) < 2**63:
            return nanoseconds
    except (ValueError, TypeError, OverflowError):
        pass
    raise InvalidInput("a time is not in nanoseconds since 1970")


def _attributes(value: Any) -> dict[str, Any]:
    try:
        plain = value if isinstance(value, dict) else _pairs(value or [])
        return jsonable([[[[plain]]]])[0][0][0][0]  # type: ignore[no-any-return]  # Room to sit inside a step.
    except InvalidInput:
        raise
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        raise InvalidInput("its attributes are not a list of keys and values") from None


def _pairs(pairs: list[Any]) -> dict[str, Any]:
    return {str(pair.get("key", "")): _any_value(pair.get("value") or {}) for pair in pairs}


def _any_value(value: dict[str, Any]) -> Any:
    for name, inner in value.items():
        match name.replace("_v", "V"):
            case _ if inner is None:
                continue
            case "intValue":
                return int(inner)
            case "doubleValue":
                return float(inner)
            case "arrayValue":
                return [_any_value(each) for each in inner.get("values") or []]
            case "kvlistValue":
                return _pairs(inner.get("values") or [])
            case "stringValue" | "boolValue" | "bytesValue":
                return inner
    return None


def kind_of(attributes: dict[str, Any]) -> Kind:
    stated = [str(attributes[name]).lower().rpartition(".")[2] for name in _KIND_ATTRIBUTES if name in attributes]
    for word in stated:
        for kind, words in _KINDS.items():
            if word in words:
                return kind
    if stated:
        return "chain"
    if "gen_ai.tool.name" in attributes:
        return "tool"
    if "gen_ai.request.model" in attributes or "gen_ai.input.messages" in attributes:
        return "model"
    return "other"


def _error(status: Any, attributes: dict[str, Any], events: list[tuple[str, dict[str, Any]]]) -> str | None:
    code = str(lookup(status, "code", "status_code")).upper()
    if code not in ("2", "ERROR", "STATUS_CODE_ERROR") and "error.type" not in attributes:
        return None
    raised: Any = next((fields for name, fields in reversed(events) if name == "exception"), {})
    described = ": ".join(filter(None, (label(raised.get(f"exception.{part}")) for part in ("type", "message"))))
    return (
        label(lookup(status, "message", "description")) or described or label(attributes.get("error.type")) or "failed"
    )
