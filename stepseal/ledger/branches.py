"""`ledger.branches`: scratch copies of the ledger, and the ledger that an agent sees on one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stepseal.backend.parts import Backend
from stepseal.core.errors import InvalidInput, NotFound
from stepseal.core.ids import MAX_ID_CHARS, split_audit_id
from stepseal.ledger import Ledger
from stepseal.ledger.reading import Reading
from stepseal.ledger.reproducing import Reproducing, branch_in_use
from stepseal.producers.recorder.session import current_diversion, diverted
from stepseal.projections.branches import statements as branch_sql
from stepseal.projections.branches.folder import Branch, BranchFolder
from stepseal.projections.sql import query, tables
from stepseal.projections.store import catalog
from stepseal.projections.store.replay import Stored
from stepseal.rerun.playback import Fork, readdressed

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from stepseal.core.recorded import RecordedStep, Trace
    from stepseal.producers.publishers.outgoing import Outgoing
    from stepseal.producers.publishers.receipt import Receipt
    from stepseal.projections.sql.query import Parameters

Rows = list[dict[str, Any]]
BranchList = list[Branch]
_STEPS = "steps"  # In a branch's folder: an embedded ledger, with keys of its own, for what agents log there.


class Branches:
    """Wherever a branch id is asked for, the branch's name will do."""

    def __init__(self, main: Reproducing) -> None:
        self._main = main
        self._folder = BranchFolder(main._backend.local_folder("branches"))

    def create(self, name: str, agent_id: str | None = None, ttl_hours: float = 24) -> Branch:
        """A branch that sees main as it is now. Nothing is copied."""
        sizes = [snapshot.manifest.rows for snapshot in self._main._backend.snapshots()]
        return self._folder.create(name, agent_id, ttl_hours, sizes)

    def list(self, agent_id: str | None = None) -> BranchList:
        return [branch for branch in self._folder.live() if agent_id in (None, branch.agent_id)]

    def query(self, branch_id: str, sql: str, parameters: Parameters = None) -> Rows:
        """One SELECT, as in `Ledger.query`."""
        with closing(self._connect(branch_id, sql)) as db:
            return query.fetch(query.select(db, sql, parameters))

    def write(self, branch_id: str, sql: str, parameters: Parameters = None) -> int:
        """Change, make or drop tables; all the statements hold or none does. Returns how many rows they touched."""
        with self._folder.held(branch_id) as branch, closing(self._database(branch, sql)) as db:
            count, changes = branch_sql.write(db, sql, parameters, {*self._versions(branch), *branch._tables})
            self._folder.save(branch, changes)
        return count

    def diff(self, branch_id: str) -> Rows:
        """What the branch has changed since it was made. Each item has `table`, `change` and `row`."""
        found: Rows = []
        with self._folder.held(branch_id) as branch, closing(self._database(branch, "")) as db:
            versions = self._versions(branch)
            with closing(catalog.database(":memory:")) as original:
                for name, stored in sorted(branch._tables.items()):
                    before, after = [], branch_sql.rows_of(db, name) if stored else []
                    if name in versions:
                        tables.create(original, name, versions[name][-1])
                        before = branch_sql.rows_of(original, name)
                    if (name in versions) != bool(stored):
                        found.append({"table": name, "change": "created" if stored else "dropped", "row": None})
                    rows = branch_sql.changed_rows(before, after)
                    found += [{"table": name, "change": change, "row": row} for change, row in rows]
            sessions = db.execute(
                "SELECT session_id, agent_id, step_count, outcome FROM sessions "
                "WHERE session_id IN (SELECT session_id FROM steps WHERE partition = -1) ORDER BY started_at"
            )
            return found + [{"table": "sessions", "change": "added", "row": row} for row in query.fetch(sessions)]

    def discard(self, branch_id: str) -> None:
        with self._folder.held(branch_id) as branch:
            self._folder.remove(branch)

    @contextmanager
    def use(self, branch_id: str) -> Iterator[Ledger]:
        """Point an agent at a branch: it reads the branch's tables, and the steps that it logs stay there.

        That holds for the ledger that this yields, and for main itself in this thread or task.
        """
        outer = current_diversion()
        if isinstance(outer, Fork):
            raise InvalidInput(
                "this fork's steps would not stay on the branch: use the branch first, and fork inside it"
            )
        kept = None if isinstance(outer, _ToBranch) else outer  # A re-run still calls and writes nothing.
        with self._open(branch_id) as ledger, diverted(kept or _ToBranch(ledger)):
            token = branch_in_use.set(ledger)
            try:
                yield ledger
            finally:
                branch_in_use.reset(token)

    def _open(self, branch_id: str, owns_main: bool = False) -> BranchLedger:
        with self._folder.held(branch_id) as branch:
            return BranchLedger(self, branch, owns_main)

    def _own_backend(self, branch: Branch) -> Backend:
        own = {"ledger": str(self._folder.path(branch) / _STEPS), "keys": None, "projection": None, "spool": None}
        return Backend(self._main._backend.settings.model_copy(update=own), create=True)

    def _versions(self, branch: Branch) -> tables.Versions:
        records = self._main._backend.controls.read()
        return tables.versions(record for record in records if record.entry_index < branch._sizes[0])

    def _connect(self, branch_id: str, sql: str) -> DuckDBPyConnection:
        with self._folder.held(branch_id) as branch:
            return self._database(branch, sql)

    def _database(self, branch: Branch, sql: str) -> DuckDBPyConnection:
        backend = self._main._backend
        snapshots, folder = backend.snapshots(), backend.projection.folder
        reach = self._main._reach(sql)
        with query.sql_errors():
            db = catalog.connect(folder, snapshots, branch._sizes, sql)
            db.execute("SET arrow_lossless_conversion = true")
            if (self._folder.path(branch) / _STEPS).exists():
                with closing(self._own_backend(branch)) as own:
                    branch_sql.add_steps(db, own.snapshots()[0])
            tables.define(db, self._versions(branch), reach, skip=branch._tables)
            for name in branch._tables:
                if tables.mentions(reach, name) and (contents := self._folder.read(branch, name)):
                    branch_sql.restore(db, name, contents)
            self._main._define_others(db, snapshots, sql)
        query.confine(db, folder)
        return db


class BranchLedger(Ledger):
    """Its back end is the branch's own ledger, so no write of any kind can reach main."""

    def __init__(self, branches: Branches, branch: Branch, owns_main: bool) -> None:
        super().__init__(branches._own_backend(branch), branches._main._echo)
        self._branches, self._main, self._opened = branches, branches._main, branch
        self._owns_main = owns_main
        self._lengths: dict[str, int] = {}

    @property
    def branches(self) -> Branches:
        return self._branches

    @property
    def _branch(self) -> BranchLedger:
        return self

    def replay_session(self, session_id: str) -> Trace:
        if isinstance(session_id, str) and (length := self._length_in_main(session_id)):
            trace = Reading.replay_session(self._main, session_id)
            return replace(trace, steps=trace.steps[:length])
        return super().replay_session(session_id)

    def replay(self, audit_id: str) -> RecordedStep:
        if not (length := self._length_in_main(split_audit_id(audit_id)[0])):
            return super().replay(audit_id)
        if (step := Reading.replay(self._main, audit_id)).step_number > length:
            raise NotFound("that step was recorded after the branch was made")
        return step

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._owns_main and isinstance(self._main, Ledger):
                self._main.close()

    def _live_branch(self) -> Branch:
        """Raises once the branch has expired or been discarded."""
        return self._branches._folder.find(self._opened)

    def _publish(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        if (diversion := current_diversion()) is not None and not isinstance(diversion, _ToBranch):
            return diversion._divert(steps)
        # A session of main's can't grow here, so a run that reuses its id gets the branch's name added.
        suffix = f"@{self._live_branch().name}"
        moved = [
            readdressed(step, step.session_id[: MAX_ID_CHARS - len(suffix)] + suffix)
            if self._length_in_main(step.session_id)
            else step
            for step in steps
        ]
        with diverted(None):
            return super()._publish(moved)

    def _length_in_main(self, session_id: str) -> int:
        """When the branch was made."""
        if session_id not in self._lengths:
            snapshot = self._main._backend.snapshot_of(session_id)
            size = self._opened._sizes[snapshot.partition]
            headers = Stored.find(snapshot, "step", session_id).headers
            self._lengths[session_id] = sum(header.index < size for header in headers)
        return self._lengths[session_id]


class _ToBranch:
    def __init__(self, ledger: BranchLedger) -> None:
        self._ledger = ledger

    def _divert(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        return self._ledger._publish(steps)
