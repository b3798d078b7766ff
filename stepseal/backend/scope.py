"""Narrows a database to what one caller may see, so that every listing built on its views obeys consent."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepseal.core.policy import Grant, Labels, Policy
from stepseal.projections.sql.statements import statement

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_USES = "SELECT DISTINCT subject_id, label FROM hidden_steps WHERE subject_id IN (SELECT unnest(?::VARCHAR[]))"
_SHOW = "DELETE FROM hidden_steps WHERE (subject_id, label) IN (SELECT unnest(?::VARCHAR[]), unnest(?::VARCHAR[]))"
_VISIBLE = "CREATE VIEW entries AS SELECT * FROM every_entry ANTI JOIN hidden_steps USING ({}) WHERE kind = 'step'"


@dataclass(frozen=True)
class Scope:
    grants: dict[str, Grant]  # By subject.
    policy: Policy
    whole_sessions: bool  # A summary or finding draws on all of a session's steps, so it needs them all.

    def covers(self, step: Labels) -> bool:
        grant = self.grants.get(step.subject_id or "")
        return step.subject_id is None or bool(grant and grant.reaches(self.policy.classification(step)))

    def narrow(self, db: "DuckDBPyConnection") -> None:
        changed = dict(self.policy.reclassified)
        ids = {"sessions": [each[0] for each in changed], "steps": [each[1] for each in changed]}
        db.execute("ALTER VIEW entries RENAME TO every_entry")
        db.execute(statement("labelled"), ids | {"classifications": list(changed.values())})
        uses = db.execute(_USES, [list(self.grants)]).fetchall() if self.grants else []
        if reached := [(subject_id, label) for subject_id, label in uses if self.grants[subject_id].reaches(label)]:
            db.execute(_SHOW, list(map(list, zip(*reached, strict=True))))
        db.execute(_VISIBLE.format("session_id" if self.whole_sessions else "session_id, step_number"))
