"""`ledger.branches`: scratch copies of the ledger."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

from stepseal.backend.branch import OpenBranch, branch_folder
from stepseal.backend.database import connect_to_branch, table_versions
from stepseal.backend.parts import Backend
from stepseal.backend.view import View
from stepseal.core.arguments import Parameters
from stepseal.core.errors import InvalidInput
from stepseal.core.results.experiments import BranchChange
from stepseal.core.signatures import documented
from stepseal.producers.publishers.outlet import current_diversion
from stepseal.projections.branches import statements
from stepseal.projections.branches.folder import Branch, BranchFolder
from stepseal.projections.sql import query, tables
from stepseal.projections.store import catalog
from stepseal.rerun.playback import Fork
from stepseal.service.contract import Service
from stepseal.service.local import Local

L = TypeVar("L")  # `Ledger`, which is a layer above this.
Rows = list[dict[str, Any]]
BranchList = list[Branch]
Changes = list[BranchChange]


@documented
class Branches(Generic[L]):
    """Scratch copies of the ledger. Wherever a branch id is asked for, the branch's name will do."""

    def __init__(self, service: Service, ledger: Callable[[Service], L]) -> None:
        self._service, self._ledger = service, ledger

    @property
    def _main(self) -> Backend:
        view: View = self._service.run("branches")
        return view.opened_on.main if view.opened_on else view.backend

    @property
    def _folder(self) -> BranchFolder:
        return branch_folder(self._main)

    def create(self, name: str, agent_id: str | None = None, ttl_hours: float = 24) -> Branch:
        """A branch that sees main as it is now. Nothing is copied. It is deleted after `ttl_hours`."""
        sizes = [snapshot.manifest.rows for snapshot in self._main.snapshots()]
        return self._folder.create(name, agent_id, ttl_hours, sizes).shown()

    def list(self, agent_id: str | None = None) -> BranchList:
        """The branches that have not expired, oldest first; with `agent_id`, only that agent's."""
        return [branch.shown() for branch in self._folder.live() if agent_id in (None, branch.agent_id)]

    def query(self, branch_id: str, sql: str, parameters: Parameters = None) -> Rows:
        """One SELECT, as in `Ledger.query`."""
        with self._folder.held(branch_id) as branch:
            db = connect_to_branch(self._main, branch, sql)
        with closing(db):
            return query.fetch(query.select(db, sql, parameters))

    def write(self, branch_id: str, sql: str, parameters: Parameters = None) -> int:
        """Change, make or drop tables; all the statements hold or none does. Returns how many rows they touched."""
        with self._folder.held(branch_id) as branch, closing(connect_to_branch(self._main, branch, sql)) as db:
            count, changes = statements.write(
                db, sql, parameters, {*table_versions(self._main, branch), *branch.tables}
            )
            self._folder.save(branch, changes)
        return count

    def diff(self, branch_id: str) -> Changes:
        """What the branch has changed since it was made."""
        found: Changes = []
        with self._folder.held(branch_id) as branch, closing(connect_to_branch(self._main, branch, "")) as db:
            versions = table_versions(self._main, branch)
            with closing(catalog.database(":memory:")) as original:
                for name, stored in sorted(branch.tables.items()):
                    before, after = [], statements.rows_of(db, name) if stored else []
                    if name in versions:
                        tables.create(original, name, versions[name][-1])
                        before = statements.rows_of(original, name)
                    if (name in versions) != bool(stored):
                        found.append({"table": name, "change": "created" if stored else "dropped", "row": None})
                    rows = statements.changed_rows(before, after)
                    found += [{"table": name, "change": change, "row": row} for change, row in rows]
            sessions = db.execute(
                "SELECT session_id, agent_id, step_count, outcome FROM sessions "
                "WHERE session_id IN (SELECT session_id FROM steps WHERE partition = -1) ORDER BY started_at"
            )
            return found + [{"table": "sessions", "change": "added", "row": row} for row in query.fetch(sessions)]

    def discard(self, branch_id: str) -> None:
        """Delete a branch, and everything done in it."""
        with self._folder.held(branch_id) as branch:
            self._folder.remove(branch)

    @contextmanager
    def use(self, branch_id: str) -> Iterator[L]:
        """Point an agent at a branch: it reads the branch's tables, and the steps that it logs stay there.

        That holds for the ledger that this yields, and for main itself in this thread or task.
        """
        if isinstance(outer := current_diversion(), Fork):
            raise InvalidInput(
                "this fork's steps would not stay on the branch: use the branch first, and fork inside it"
            )
        branch = OpenBranch(self._main, branch_id, echo := self._service.run("branches").echo)
        with closing(Local(View(branch.own, echo, branch), branch.own)) as service, branch.used(outer):
            yield self._ledger(service)
