"""A branch that is open. What agents log there goes to an embedded ledger of its own, so it can't reach main."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from stepseal.backend.parts import Backend
from stepseal.core.ids import MAX_ID_CHARS
from stepseal.producers.publishers.outgoing import Outgoing, readdressed
from stepseal.producers.publishers.outlet import Diversion, current_diversion, diverted, send
from stepseal.producers.publishers.receipt import Receipt
from stepseal.projections.branches.folder import BranchFolder, Stored

STEPS = "steps"  # The branch's own ledger, in its folder.

_in_use: ContextVar["OpenBranch | None"] = ContextVar("stepseal_branch", default=None)


def branch_folder(main: Backend) -> BranchFolder:
    return BranchFolder(main.local_folder("branches"))


def own_backend(main: Backend, branch: Stored) -> Backend:
    own = {"ledger": str(branch_folder(main).path(branch) / STEPS), "keys": None, "projection": None, "spool": None}
    return Backend(main.settings.model_copy(update=own), create=True)


def branch_in_use(backend: Backend) -> "OpenBranch | None":
    """The branch of this ledger that the thread or task is pointed at."""
    branch = _in_use.get()
    return branch if branch and branch.main.log.keyring().ledger == backend.log.keyring().ledger else None


class OpenBranch:
    def __init__(self, main: Backend, name_or_id: str, echo: bool) -> None:
        self.main, self._echo = main, echo
        self._lengths: dict[str, int] = {}
        with branch_folder(main).held(name_or_id) as self.opened:
            self.own = own_backend(main, self.opened)

    def live(self) -> Stored:
        """Raises once the branch has expired or been discarded."""
        return branch_folder(self.main).find(self.opened)

    @contextmanager
    def used(self, outer: Diversion | None) -> Iterator[None]:
        token = _in_use.set(self)
        try:  # A re-run around it still calls and writes nothing.
            with diverted(self if outer is None or isinstance(outer, OpenBranch) else outer):
                yield
        finally:
            _in_use.reset(token)

    def publish(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        outer = current_diversion()
        return (self if outer is None or isinstance(outer, OpenBranch) else outer).divert(steps)

    def divert(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        # A session of main's can't grow here, so a run that reuses its id gets the branch's name added.
        suffix = f"@{self.live().name}"
        moved = [
            readdressed(step, step.session_id[: MAX_ID_CHARS - len(suffix)] + suffix)
            if self.length_in_main(step.session_id)
            else step
            for step in steps
        ]
        with diverted(None):
            return send(self.own.publisher, moved, self._echo)

    def length_in_main(self, session_id: str) -> int:
        """When the branch was made."""
        if session_id not in self._lengths:
            (snapshot,) = self.main.snapshots([self.main.partition_of(session_id)])
            rows = snapshot.session_rows(session_id).select(["kind", "entry_index"]).to_pylist()
            size = self.opened.sizes[snapshot.partition]
            self._lengths[session_id] = sum(row["kind"] == "step" and row["entry_index"] < size for row in rows)
        return self._lengths[session_id]
