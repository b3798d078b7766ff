"""The back end as an actor reads it.

Each read of a subject's data seals a record of itself. Projecting that, and writing the catalog again, would cost
the next read many times what its answer does, and no answer of an actor's depends on it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from stepseal.access.gate import ACCESS, access_session
from stepseal.backend.parts import Backend
from stepseal.core.entry import parse_header

if TYPE_CHECKING:
    from stepseal.projections.store.manifest import Snapshot

MAX_WAITING_RECORDS = 64  # Each read goes through them all.


class ActorBackend(Backend):
    """Shares its parts with `backend`, which closes them."""

    def __init__(self, backend: Backend) -> None:
        vars(self).update(vars(backend), projection=backend.projection)

    def snapshots(
        self, partitions: Sequence[int] | None = None, progress: Callable[[int], None] | None = None
    ) -> list[Snapshot]:
        self.await_sealing(partitions)
        wanted = range(self.log.keyring().partitions) if partitions is None else partitions
        logging = self.partition_of(access_session())
        found = {logging: kept} if logging in wanted and (kept := self._lacking_only_records(logging)) else {}
        for snapshot in self.projection.catch_up([each for each in wanted if each not in found], progress):
            self.check_current(snapshot)
            found[snapshot.partition] = snapshot
        return [found[each] for each in wanted]

    def _lacking_only_records(self, partition: int) -> Snapshot | None:
        """The partition as it is projected now, if all that follows in the log is a few access records."""
        from stepseal.projections.store.manifest import Snapshot
        from stepseal.projections.store.projector import is_anchor

        snapshot = Snapshot.load(self.projection.folder / f"p{partition}", partition, self.log.keyring())
        if snapshot is None or snapshot.manifest.as_of_ms is not None:
            return None
        runs, waiting = self.log.read(partition, snapshot.manifest.position), 0
        if not is_anchor(next(runs, None), snapshot.manifest):
            return None  # The log was cut: let the projector say so.
        for run in runs:
            if (waiting := waiting + len(run.entries)) > MAX_WAITING_RECORDS:
                return None
            sessions = (parse_header(entry.header).session_id or "" for entry in run.entries)
            if not all(each.startswith(f"{ACCESS}:") for each in sessions):
                return None
        return snapshot
