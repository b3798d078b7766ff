"""Choosing the entries that an erasure takes. They are kept in the table `chosen` of a private database."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import jiter
from duckdb import DuckDBPyConnection

from stepseal.core.errors import Held, NotFound
from stepseal.core.ids import split_audit_id
from stepseal.core.policy import Hold
from stepseal.projections.sql.statements import statement

_HASH = re.compile("[0-9a-f]{64}")
_NAMED = re.compile(rb'"(subject_id|agent_id|session_id)"\s*:\s*("(?:[^"\\]|\\.){0,2000}+"|-?\d{1,256})')
_CHOOSE = (
    "INSERT INTO chosen SELECT * EXCLUDE (hash) FROM candidates "
    "ANTI JOIN chosen USING (partition, entry_index) WHERE {}"
)
_AT = "(partition, entry_index) IN (SELECT unnest(?::INTEGER[]), unnest(?::BIGINT[]))"


class Selection:
    def __init__(self, db: DuckDBPyConnection) -> None:
        self.db, self._has_owners = db, False
        db.execute(statement("erasure_tables"))

    def add_steps(self, audit_ids: Iterable[str]) -> None:
        """A rejected record has no audit id, so its hash names it."""
        hashes, sessions, steps = list[str](), list[str](), list[str]()
        for each in audit_ids:
            if _HASH.fullmatch(each):
                hashes.append(each)
            else:
                session_id, step_id = split_audit_id(each)
                sessions.append(session_id)
                steps.append(step_id)
        if hashes:
            found = {
                row[0] for row in self._rows("SELECT hash FROM entries WHERE kind <> 'control' AND hash IN ?", hashes)
            }
            if missing := set(hashes) - found:
                raise NotFound(f"no step, conflict or rejected record has the hash {min(missing)}")
            self._choose("hash IN ?", hashes)
        if steps:
            named = "session_id IN ? AND (session_id, step_id) IN (SELECT unnest(?), unnest(?))"
            query = f"SELECT session_id, step_id FROM entries WHERE kind = 'step' AND {named}"
            if lacking := set(zip(sessions, steps, strict=True)) - set(self._rows(query, sessions, sessions, steps)):
                raise NotFound("session {!r} has no step with the id {!r}".format(*min(lacking)))
            self._choose(named, sessions, sessions, steps)

    def add_session(self, session_id: str) -> None:
        if not self._rows("SELECT 1 FROM entries WHERE session_id = ? AND kind <> 'control' LIMIT 1", session_id):
            raise NotFound(f"there is no session {session_id!r}")
        self._choose("session_id = ?", session_id)

    def add_subject(self, subject_id: str) -> None:
        own = f"subject_id = $subject OR (subject_id IS NULL AND session_id IN ({statement('subject_sessions')}))"
        self.db.execute(_CHOOSE.format(own), {"subject": subject_id})
        self.add_entries([each[:2] for each in self._rejected_ids() if each[2:] == ("subject_id", subject_id)])

    def add_conflicts(self) -> None:
        """A conflict is another version of its step, and goes with it."""
        self._choose(
            "kind = 'conflict' "
            "AND (session_id, step_id) IN (SELECT session_id, step_id FROM chosen WHERE kind = 'step')"
        )

    def add_entries(self, places: Sequence[tuple[int, int]]) -> None:
        if places:
            self._choose(_AT, *map(list, zip(*places, strict=True)))

    def add_expired(self, retention_s: Mapping[str | None, float], now: datetime) -> None:
        times = {agent_id: now - timedelta(seconds=seconds) for agent_id, seconds in retention_s.items()}
        if times:
            latest, before = max(times.values()), times.pop(None, None)
            values = {"agents": list(times), "times": list(times.values()), "before": before, "latest": latest}
            self.db.execute(statement("erasure_expired"), values)

    def count_unlabelled(self) -> int:
        return int(self._rows(statement("erasure_unlabelled"))[0][0])

    def refuse_held(self, holds: Sequence[Hold]) -> None:
        query = f"{statement('erasure_held')} LIMIT 1"
        if holds and self.db.execute(query, self._kept(holds)).fetchone():
            names = ", ".join(each.hold_id for each in holds if self.db.execute(query, self._kept([each])).fetchone())
            raise Held(f"nothing was erased, because some of it is on hold: {names}. `stepseal holds list` says why")

    def drop_held(self, holds: Sequence[Hold]) -> int:
        if not holds:
            return 0
        query = f"DELETE FROM chosen WHERE (partition, entry_index) IN ({statement('erasure_held')})"
        return int(self.db.execute(query, self._kept(holds)).fetchall()[0][0])

    def note_owners(self) -> None:
        """Once all is chosen, copy out what holds go by. Sealing a first order deletes the files that say it."""
        if not self._has_owners:
            self.db.execute(statement("erasure_owners"))
            if rows := list(self._rejected_ids()):
                query = "INSERT INTO entry_owners SELECT unnest(?), unnest(?), unnest(?), unnest(?)"
                self._rows(query, *map(list, zip(*rows, strict=True)))
            self._has_owners = True

    def _kept(self, holds: Sequence[Hold]) -> dict[str, list[str]]:
        """The values for `erasure_held`."""
        self.note_owners()
        return {
            f"{kind}s": [name for hold in holds if (name := getattr(hold, f"{kind}_id"))]
            for kind in ("session", "subject", "agent")
        }

    def _rejected_ids(self) -> Iterator[tuple[int, int, str, str]]:
        """A place, a field and an id. A rejected record fills no column, may not be JSON, and may have a number."""
        self.db.execute("SELECT partition, entry_index, body FROM erasable WHERE kind = 'rejected'")
        for batch in iter(lambda: self.db.fetchmany(64), []):
            for partition, index, body in batch:
                for field, value in set(_NAMED.findall(body)):
                    with suppress(ValueError):
                        yield partition, index, field.decode(), str(jiter.from_json(value))

    def _choose(self, condition: str, *values: object) -> None:
        self.db.execute(_CHOOSE.format(condition), values)

    def _rows(self, query: str, *values: object) -> list[Any]:
        return self.db.execute(query, values).fetchall()
