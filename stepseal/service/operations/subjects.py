"""What is known about a subject, and who has read it."""

from dataclasses import replace
from typing import Any

import jiter

from stepseal.backend.database import query
from stepseal.backend.view import View
from stepseal.core.policy import Labels
from stepseal.core.results.administration import State
from stepseal.core.values import jsonable
from stepseal.projections.sql.filters import page

_FACTS = "SELECT * FROM subject_facts WHERE subject_id = ? ORDER BY key"
_ACCESSES = (
    "SELECT * FROM access_log WHERE $subject::VARCHAR IS NULL OR list_contains(subjects, $subject) "
    "OR (action = 'sql' AND event = 'read') "  # SQL sees every subject.
    "ORDER BY session_id DESC, step_number DESC LIMIT $limit OFFSET $offset"
)


def current_state(view: View, subject_id: str) -> State:
    # A fact whose latest value is classified too high is left out: an older value would mislead.
    latest = query(replace(view, scope=None), _FACTS, [jsonable(str(subject_id))])
    facts = [fact for fact in latest if not view.scope or view.scope.covers(Labels.of(fact))]
    return {
        "subject_id": subject_id,
        "facts": {fact["key"]: jiter.from_json((fact["value"] or "null").encode()) for fact in facts},
        "audit_ids": {fact["key"]: fact["audit_id"] for fact in facts},
    }


def access_log(view: View, subject_id: str | None, limit: int | None, offset: int) -> list[dict[str, Any]]:
    return query(view, _ACCESSES, {"subject": jsonable(subject_id), **page(limit, offset)})
