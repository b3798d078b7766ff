"""An OpenTelemetry span exporter that writes to a ledger, with no server."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from stepseal.core.errors import ConfigurationError, ConsentRequired, InvalidInput, StepsealError
from stepseal.core.redaction import redact_fields
from stepseal.core.values import jsonable_fields
from stepseal.installation import needing_extra
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.otlp import echoes
from stepseal.producers.otlp.releaser import Releaser
from stepseal.producers.otlp.spans import Span, read_spans
from stepseal.producers.otlp.staging import MEMORY, Staging
from stepseal.producers.recorder.session import Session, current_writer

with needing_extra("otel", "SpanExporter"):
    from opentelemetry.sdk.trace import ReadableSpan, export

logger = logging.getLogger(__name__)

_MAX_WAITING_BYTES = 256 * 2**20
_MAX_HEARD = 50_000
_SEALED_KEYS = "SELECT idempotency_key FROM steps WHERE session_id = ? AND idempotency_key LIKE 'otlp:%'"


class _Ledger(Protocol):
    def log_steps(self, steps: list[Draft], /) -> object: ...

    def session(self, session_id: str, agent_id: str, /) -> Session: ...

    def query(self, sql: str, parameters: list[Any], /) -> list[dict[str, Any]]: ...


class SpanExporter(export.SpanExporter):
    """Turns the spans of an instrumented framework into steps. Give it to a `BatchSpanProcessor`.

    Spans wait in memory until their trace is whole. Shut the tracer provider down before you close the ledger.

    Args:
        ledger: Any open ledger.
        timeout_s: How long after its latest span a trace is written without its root.
    """

    def __init__(self, ledger: _Ledger, *, timeout_s: float = 120) -> None:
        self._ledger, self._timeout_s = ledger, timeout_s
        self._heard: deque[echoes.Heard] = deque(maxlen=_MAX_HEARD)
        self._lock = threading.Lock()
        self._running: dict[int, tuple[Staging, Releaser]] = {}  # By process: a fork starts afresh.
        self._closed = False
        with ledger.session("-", "-"):  # It writes nothing, and leads to what this ledger's sessions share.
            writer = current_writer()
        assert writer
        self._recorder = writer.recorder
        self._recorder.watchers = [*self._recorder.watchers, self._saw]

    def export(self, spans: Sequence[ReadableSpan]) -> export.SpanExportResult:
        """Write the traces that these spans complete. If the ledger is down, they wait and are tried again."""
        try:
            staging, releaser = self._started()
            read = [_read(span) for span in spans]
            staging.add(span for usable, _ in read for span in usable)
        except StepsealError as error:
            logger.error("%d spans are not recorded: %s", len(spans), error)
            return export.SpanExportResult.FAILURE
        releaser.release()
        if rejected := [reason for _, reasons in read for reason in reasons]:
            logger.error("%d spans are not recorded: %s", len(rejected), rejected[0])
            return export.SpanExportResult.FAILURE
        return export.SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Whether every whole trace is published. `Ledger.flush` then waits until the log holds them."""
        return self._closed or self._started()[1].release()

    def shutdown(self) -> None:
        """Write all that waits, whole or not."""
        with self._lock:
            self._closed, running = True, self._running.pop(os.getpid(), None)
            self._recorder.watchers = [watch for watch in self._recorder.watchers if watch != self._saw]
        if running:
            staging, releaser = running
            releaser.close()
            if not releaser.release(everything=True):
                logger.error("spans are lost, since the ledger did not take them before the exporter shut down")
            staging.close()

    def _saw(self, step: dict[str, Any], step_id: str) -> None:
        """Runs in the agent's own call, on a step that the ledger has accepted."""
        fields = jsonable_fields({name: step.get(name) for name in echoes.FIELDS})
        fields |= redact_fields(fields, self._recorder.redact) | {"step_id": step_id}
        self._heard.append(echoes.heard(fields, time.time()))

    def _started(self) -> tuple[Staging, Releaser]:
        with self._lock:
            if self._closed:
                raise ConfigurationError("the exporter is shut down")
            if os.getpid() not in self._running:
                staging = Staging(
                    MEMORY,
                    timeout_s=self._timeout_s,
                    max_bytes=_MAX_WAITING_BYTES,
                    recall=self._recall,
                    redact=self._recorder.redact,
                )
                self._running[os.getpid()] = staging, Releaser(staging, self._write)
            return self._running[os.getpid()]

    def _write(self, _writer: str, steps: list[Draft]) -> None:
        steps = echoes.without_reruns(steps, self._recorder.reruns.copy())
        sessions = {session for step in steps for session in echoes.sessions_of(step)}
        others = [each for each in self._heard.copy() if each.session_id in sessions]
        try:  # No flush, which would take from the agent's own flush the failures of its own steps.
            self._ledger.log_steps(echoes.without_echoes(steps, others))
        except ConsentRequired as error:  # It would block all that follows, so find the steps that it concerns.
            if len(steps) == 1:
                logger.error("a step is not recorded: %s", error)
            else:
                self._write(_writer, steps[: len(steps) // 2])
                self._write(_writer, steps[len(steps) // 2 :])

    def _recall(self, session_id: str) -> list[str]:
        """Asked only when a prompt has history that this process has not seen."""
        try:
            return [row["idempotency_key"] for row in self._ledger.query(_SEALED_KEYS, [session_id])]
        except StepsealError:  # A writer may not read. The history is then recorded again.
            return []


def _read(span: ReadableSpan) -> tuple[list[Span], list[str]]:
    context, parent = span.get_span_context(), span.parent
    fields = {
        "trace_id": context and f"{context.trace_id:032x}",
        "span_id": context and f"{context.span_id:016x}",
        # A parent in another process never comes here.
        "parent_span_id": f"{parent.span_id:016x}" if parent and not parent.is_remote else None,
        "name": span.name,
        "start_time": span.start_time,
        "end_time": span.end_time,
        "status": {"code": span.status.status_code.name, "message": span.status.description},
        "attributes": dict(span.attributes or {}),
        "events": [{"name": event.name, "attributes": dict(event.attributes or {})} for event in span.events],
        "resource": {"attributes": dict(span.resource.attributes)},
        "dropped_attributes_count": span.dropped_attributes + sum(event.dropped_attributes for event in span.events),
        "dropped_events_count": span.dropped_events,
    }
    try:
        return read_spans(fields)
    except InvalidInput as error:
        return [], [str(error)]
