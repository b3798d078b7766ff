"""The part of `Ledger` that runs a session again, and asks what if."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from stepseal.core.errors import InvalidInput, NotFound
from stepseal.ledger.auditing import Auditing
from stepseal.ledger.writing import Writing
from stepseal.producers.recorder.session import current_diversion

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from stepseal.core.recorded import RecordedStep, Trace
    from stepseal.ledger import Ledger
    from stepseal.ledger.branches import Branches, BranchLedger
    from stepseal.ledger.tables import Tables
    from stepseal.producers.publishers.outgoing import Outgoing
    from stepseal.producers.publishers.receipt import Receipt
    from stepseal.projections.sql.tables import Versions
    from stepseal.projections.store.manifest import Snapshot
    from stepseal.rerun.playback import Rerun
    from stepseal.rerun.what_if import Policy

branch_in_use: ContextVar[BranchLedger | None] = ContextVar("stepseal_branch", default=None)


class Reproducing(Auditing, Writing):
    def rerun(self, session_id: str) -> Rerun:
        """A block in which recorded calls get their recorded results. It calls no tool or model and writes nothing."""
        from stepseal.rerun.playback import Rerun

        return Rerun(self._verified(session_id), self.log_step)

    def fork(
        self,
        session_id: str,
        *,
        at: int | None = None,
        replace: Mapping[int, Any] | None = None,
        into: str | None = None,
    ) -> Rerun:
        """A re-run that goes live after step `at`, or after the results in `replace`, as the new session `into`."""
        from stepseal.rerun.playback import Fork

        trace = self._verified(session_id)
        into = f"{session_id[:240]}.fork-{os.urandom(4).hex()}" if into is None else into
        self.session(into, "-")  # Refuses an id that can't be one.
        with suppress(NotFound):
            self.replay_session(into)
            raise InvalidInput(f"there is already a session {into!r}; a fork needs a new one")
        return Fork(trace, self.log_step, self._publish, into, at, replace or {})

    def diff(self, a: str, b: str) -> dict[str, Any]:
        """Where two sessions part, as JSON data."""
        from stepseal.rerun.difference import diff_sessions

        return diff_sessions(self._verified(a), self._verified(b))

    def what_if(self, session_id: str, policy: Policy, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Each recorded decision beside what `policy(input, context)` gives, as JSON data. Writes nothing."""
        from stepseal.rerun import what_if
        from stepseal.rerun.overrides import Overrides

        what_if.check_policy(policy)
        changes = Overrides(overrides or {})
        if (result := what_if.simulate(self._verified(session_id), policy, changes)) is None:
            raise InvalidInput(
                f"session {session_id!r} has no decision to simulate: "
                "a step needs `input` or `context`, and `reasoning.decision`"
            )
        changes.require_matched()
        return result

    def backtest(
        self,
        policy: Policy,
        overrides: Mapping[str, Any] | None = None,
        *,
        progress: Callable[[int], None] | None = None,
        **filters: Any,
    ) -> dict[str, Any]:
        """`what_if` for every session that `sessions(**filters)` lists, with counts of what would flip."""
        from stepseal.rerun import what_if
        from stepseal.rerun.overrides import Overrides

        what_if.check_policy(policy)
        ledger = cast("Ledger", self)
        traces = (ledger.replay_session(row["session_id"]) for row in ledger.sessions(**filters))
        return what_if.backtest(traces, policy, Overrides(overrides or {}), progress)

    def replay_session(self, session_id: str) -> Trace:
        """A session's steps in order, checked against its chain and a signed checkpoint."""
        if (branch := self._branch) and branch is not self:
            return branch.replay_session(session_id)
        return super().replay_session(session_id)

    def replay(self, audit_id: str) -> RecordedStep:
        """One step, exactly as recorded. Raises IntegrityError if it was altered."""
        if (branch := self._branch) and branch is not self:
            return branch.replay(audit_id)
        return super().replay(audit_id)

    @property
    def tables(self) -> Tables:
        from stepseal.ledger.tables import Tables

        return Tables(self)

    @property
    def branches(self) -> Branches:
        from stepseal.ledger.branches import Branches

        return Branches(self)

    @property
    def _branch(self) -> BranchLedger | None:
        """The branch that this ledger's reads go to, in this thread or task."""
        branch = branch_in_use.get()
        if branch is None or branch._main is self:
            return branch
        if self._open_backend is None:
            return None
        return branch if branch._main._backend.log.keyring().ledger == self._backend.log.keyring().ledger else None

    def _verified(self, session_id: str) -> Trace:
        from stepseal.rerun.playback import require_valid

        return require_valid(self.replay_session(session_id))

    def _table_versions(self) -> Versions:
        from stepseal.projections.sql import tables

        if branch := self._branch:
            return branch.branches._versions(branch._live_branch())
        return tables.versions(self._backend.controls.read())

    def _publish(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        if (diversion := current_diversion()) is None:
            return super()._publish(steps)
        return diversion._divert(steps)

    def _connect(self, sql: str = "") -> DuckDBPyConnection:
        if not (branch := self._branch):
            return super()._connect(sql)
        if self._scope:
            raise InvalidInput("an actor can't read a branch: consent is recorded and checked in main")
        return branch.branches._connect(branch._opened.branch_id, sql)

    def _define(self, db: DuckDBPyConnection, snapshots: Sequence[Snapshot], sql: str) -> None:
        from stepseal.projections.sql import tables

        tables.define(db, tables.versions(self._backend.controls.read(snapshots[0])), self._reach(sql))
        self._define_others(db, snapshots, sql)

    def _reach(self, sql: str) -> str:
        """The text in which to look for tables' names. Empty means all, since a user's flag rule may join any."""
        return "" if self._backend.settings.flags and "flags" in sql.lower() else sql

    def _define_others(self, db: DuckDBPyConnection, snapshots: Sequence[Snapshot], sql: str) -> None:
        """A branch brings its own reference tables."""
        super()._define(db, snapshots, sql)
