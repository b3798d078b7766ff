"""The part of `Ledger` that replays and queries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from stepseal.core.errors import IntegrityError, InvalidInput, LogUnavailable, NotFound, ProjectionAltered
from stepseal.core.ids import split_audit_id
from stepseal.core.values import jsonable
from stepseal.ledger.base import Base

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from stepseal.core.recorded import RecordedEntry, RecordedStep, Trace
    from stepseal.projections.sql.query import Parameters
    from stepseal.projections.store.manifest import Snapshot
    from stepseal.projections.store.replay import Stored


class Reading(Base):
    def replay_session(self, session_id: str) -> Trace:
        """A session's steps in order, checked against its chain and a signed checkpoint."""
        from stepseal.projections.store.replay import salvage

        try:
            return self._read_session(session_id)[0]
        except ProjectionAltered:
            raise
        except IntegrityError as error:
            return salvage(self._backend.log, self._backend.partition_of(session_id), session_id, error)

    def replay(self, audit_id: str) -> RecordedStep:
        """One step, exactly as recorded. Raises IntegrityError if it was altered."""
        from stepseal.projections.store.replay import replay_step

        if not isinstance(audit_id, str):
            raise InvalidInput(f"an audit id is text, such as `receipt.audit_id`, not {type(audit_id).__name__}")
        session_id, step_id = split_audit_id(audit_id)
        snapshot = self._backend.snapshot_of(session_id)
        if step := replay_step(self._backend.log, snapshot, session_id, step_id):
            return step
        raise self._missing(snapshot, f"session {session_id!r} has no step with the id {step_id!r}")

    def query(self, sql: str, parameters: Parameters = None) -> list[dict[str, Any]]:
        """Run one SELECT over the views. Bind values with `?` or `$name`."""
        from stepseal.projections.sql.query import fetch, select

        with closing(self._connect(sql)) as db:
            return fetch(select(db, sql, parameters))

    def entries(self, after: str | None = None) -> Iterator[RecordedEntry]:
        """Every entry so far, verified, in order within each partition. `after` is an entry's `position`."""
        from stepseal.projections.store import feed

        return feed.entries(self._backend.log, self._backend.snapshots(), after)

    def _read_session(self, session_id: str) -> tuple[Trace, Snapshot, Stored]:
        from stepseal.projections.store.replay import Stored, check_session, compare_with_log

        if not isinstance(session_id, str):
            raise InvalidInput(f"a session id is text, not {type(session_id).__name__}")
        session_id, log = jsonable(session_id), self._backend.log
        # Before catching up, so that an honest projection is never behind it.
        known = log.session_length(session_id)
        snapshot = self._backend.snapshot_of(session_id)
        stored = Stored.find(snapshot, "step", session_id)
        trace = check_session(snapshot, session_id, stored)
        trace = compare_with_log(log, trace, stored, known if snapshot.manifest.as_of_ms is None else 0)
        if not trace.steps and trace.chain_valid:
            raise self._missing(snapshot, f"there is no session {session_id!r}")
        return trace, snapshot, stored

    def _missing(self, snapshot: Snapshot, what: str) -> NotFound | LogUnavailable:
        from stepseal.backend.parts import NO_WORKER

        if snapshot.partition in self._backend.behind:
            return LogUnavailable(f"{what} yet: {NO_WORKER}")
        return NotFound(what)

    def _connect(self, sql: str = "") -> DuckDBPyConnection:
        """An up-to-date private database that can reach only the projection. `sql` is what will run on it."""
        from stepseal.projections.sql import query
        from stepseal.projections.store import catalog

        snapshots, folder = self._backend.snapshots(), self._backend.projection.folder
        with query.sql_errors():
            db = catalog.connect(folder, snapshots, sql=sql)
            self._define(db, snapshots, sql)
        query.confine(db, folder)
        return db

    def _define(self, db: DuckDBPyConnection, snapshots: Sequence[Snapshot], sql: str) -> None:
        """Other parts of `Ledger` add their tables and functions here, and call `super()`."""
