"""OpenTelemetry spans on their way into the ledger, under the same rules as any other write."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from stepseal.access.guard import Guard
from stepseal.access.request import Request
from stepseal.backend.resent import has_erased
from stepseal.core.errors import ConsentRequired, StepsealError
from stepseal.core.identity import RESERVED, Identity
from stepseal.ledger import Ledger
from stepseal.producers.dialects.fields import embedded_json
from stepseal.producers.otlp import echoes
from stepseal.producers.otlp.backlog import earlier_files, staging_file
from stepseal.producers.otlp.conventions import labels, labels_only
from stepseal.producers.otlp.releaser import Releaser
from stepseal.producers.otlp.spans import Span
from stepseal.producers.otlp.staging import Staging
from stepseal.producers.publishers.outgoing import prepare
from stepseal.service.local import Local

logger = logging.getLogger(__name__)

_UNREADABLE_S = 300  # With no worker, each look at the ledger would wait out its timeout.
_OTHERS = """SELECT session_id, step_id, step_type, content, name, tool_call_id, input, error, metrics,
        epoch(created_at) AS time_s
    FROM steps WHERE session_id IN (SELECT unnest(?)) AND epoch(created_at) BETWEEN ? AND ?
        AND coalesce(attested_by = ?, true) AND coalesce(idempotency_key NOT LIKE 'otlp:%', true)"""


class Intake:
    """Stages spans, and releases them as steps from a thread of its own."""

    def __init__(self, service: Local, timeout_s: float) -> None:
        self._service, backend = service, service.backend
        where = backend.settings, backend.folder, backend.log.keyring().ledger
        path = staging_file(*where)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.staging = Staging(
            path, timeout_s=timeout_s, has_erased=partial(has_erased, backend), redact=service.redact
        )
        for earlier in earlier_files(*where):
            self.staging.adopt(earlier)
        self._look_after = 0.0
        self._releaser = Releaser(self.staging, self.write)

    def add(self, guard: Guard, spans: Sequence[Span]) -> list[str]:
        """Durable on return. Gives a reason for each span that lacks consent; raises if all do."""
        request = guard.admit("ingest")
        refusals = _refusals(request, [labels(span.resource | span.attributes) for span in spans])
        # A refused span still labels the rest of its trace, which would otherwise be written with no subject.
        kept = [labels_only(span) if refused else span for span, refused in zip(spans, refusals, strict=True)]
        self.staging.add(kept, json.dumps([guard.identity.name, guard.purpose]))
        self._releaser.wake()
        if refusals and all(refusals):
            raise ConsentRequired(refusals[0])
        return [reason for reason in refusals if reason]

    def close(self) -> None:
        """Spans that are not yet due stay on disk for the next start."""
        self._releaser.close()
        self.staging.close()

    def write(self, writer: str, steps: list[dict[str, Any]]) -> None:
        """A grant may have ended while a span waited. Its steps are dropped, or they would block the writer."""
        name, purpose = json.loads(writer)
        request = self._service.guard(Identity(name, ("writer",), authenticated=True), purpose).admit("ingest")
        allowed = [step for step, refused in zip(steps, _refusals(request, steps), strict=True) if not refused]
        for step in allowed:
            if step["session_id"].startswith(RESERVED):  # Too late to refuse.
                step["session_id"] = "_" + step["session_id"][1:]
        allowed = echoes.without_echoes(allowed, self._others(name, allowed))
        request.write([(prepare(step), step) for step in allowed])
        self._service.publisher.flush()

    def _others(self, name: str, steps: list[dict[str, Any]]) -> list[echoes.Heard]:
        """What the same writer, or one with no key, logged in these sessions meanwhile."""
        if not steps or time.monotonic() < self._look_after:
            return []
        sessions = list({session for step in steps for session in echoes.sessions_of(step)})
        try:
            rows = Ledger(self._service).query(_OTHERS, [sessions, *echoes.period(steps), name])
        except StepsealError as error:  # A step twice is better than spans that wait for a projection.
            logger.warning("spans are written without a look at their sessions: %s", error)
            self._look_after = time.monotonic() + _UNREADABLE_S
            return []
        parsed = ("content", "input", "metrics")
        return [echoes.heard(row | {key: embedded_json(row[key]) for key in parsed}, row["time_s"]) for row in rows]


def _refusals(request: Request, labelled: Sequence[Mapping[str, Any]]) -> list[str | None]:
    """Why each may not be written, if so. Each distinct refusal is recorded once."""

    @cache
    def refusal(subject_id: str | None, purpose: str | None, classification: str | None) -> str | None:
        try:
            if subject_id is not None:
                request.cover("ingest", [(subject_id, purpose or request.purpose, classification)], known=True)
        except ConsentRequired as error:
            return str(error)
        return None

    return [refusal(*(each.get(name) for name in ("subject_id", "purpose", "classification"))) for each in labelled]
