"""Narrows a database to what one caller may see, so that every listing built on its views obeys consent."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stepseal.access.policy import HIGHEST, LEVELS, Classification, Grant

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SQL = Path(__file__).parent / "sql"

_VISIBLE = "CREATE VIEW entries AS SELECT * FROM every_entry ANTI JOIN hidden_steps USING ({}) WHERE kind = 'step'"


@dataclass(frozen=True)
class Scope:
    grants: dict[str, Grant]  # By subject.
    reclassified: dict[tuple[str, str], Classification]
    whole_sessions: bool  # A summary or finding draws on all of a session's steps, so it needs them all.

    def narrow(self, db: DuckDBPyConnection) -> None:
        db.execute("ALTER VIEW entries RENAME TO every_entry")
        parameters = {
            "subjects": list(self.grants),
            "ceilings": [LEVELS[grant.max_classification] for grant in self.grants.values()],
            "labels": list(LEVELS),
            "levels": list(LEVELS.values()),
            "highest": HIGHEST,
            "sessions": [session_id for session_id, _ in self.reclassified],
            "steps": [step_id for _, step_id in self.reclassified],
            "classifications": list(self.reclassified.values()),
        }
        db.execute((SQL / "hidden.sql").read_text("utf-8"), parameters)
        db.execute(_VISIBLE.format("session_id" if self.whole_sessions else "session_id, step_number"))
