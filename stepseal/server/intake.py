"""OpenTelemetry spans on their way into the ledger, under the same rules as any other write."""

import json
import logging
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from stepseal.access.guard import Guard
from stepseal.access.request import Request
from stepseal.core.errors import ConsentRequired
from stepseal.core.identity import RESERVED, Identity
from stepseal.producers.otlp.conventions import labels, labels_only
from stepseal.producers.otlp.spans import Span
from stepseal.producers.otlp.staging import Staging
from stepseal.producers.publishers.outgoing import prepare
from stepseal.service.local import Local

logger = logging.getLogger(__name__)

_RELEASE_INTERVAL_S = 1


class Intake:
    """Stages spans, and releases them as steps from a thread of its own."""

    def __init__(self, service: Local, timeout_s: float) -> None:
        self._service, backend = service, service.backend
        folder = backend.settings.state or backend.local_folder("state")
        folder.mkdir(parents=True, exist_ok=True)
        self._staging = Staging(folder / f"otlp-{backend.log.keyring().ledger[:8]}.sqlite", timeout_s=timeout_s)
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._release_until_closed, name="otlp", daemon=True)
        self._thread.start()

    def add(self, guard: Guard, spans: Sequence[Span]) -> list[str]:
        """Durable on return. Gives a reason for each span that lacks consent; raises if all do."""
        request = guard.admit("ingest")
        refusals = _refusals(request, [labels(span.resource | span.attributes) for span in spans])
        # A refused span still labels the rest of its trace, which would otherwise be written with no subject.
        kept = [labels_only(span) if refused else span for span, refused in zip(spans, refusals, strict=True)]
        self._staging.add(kept, json.dumps([guard.identity.name, guard.purpose]))
        self._wake.set()
        if refusals and all(refusals):
            raise ConsentRequired(refusals[0])
        return [reason for reason in refusals if reason]

    def close(self) -> None:
        """Spans that are not yet due stay on disk for the next start."""
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._staging.close()

    def _release_until_closed(self) -> None:
        last = False
        while not last:
            self._wake.wait(_RELEASE_INTERVAL_S)
            self._wake.clear()
            last = self._closing
            try:
                self._staging.release(self._write)
            except Exception as error:  # The steps stay staged, and this thread must outlive any outage.
                logger.warning("spans are waiting to be written: %s", error)

    def _write(self, writer: str, steps: list[dict[str, Any]]) -> None:
        """A grant may have ended while a span waited. Its steps are dropped, or they would block the writer."""
        name, purpose = json.loads(writer)
        request = self._service.guard(Identity(name, ("writer",), authenticated=True), purpose).admit("ingest")
        allowed = [step for step, refused in zip(steps, _refusals(request, steps), strict=True) if not refused]
        for step in allowed:
            if step["session_id"].startswith(RESERVED):  # Too late to refuse.
                step["session_id"] = "_" + step["session_id"][1:]
        request.write([(prepare(step), step) for step in allowed])
        self._service.publisher.flush()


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
