"""The open parts behind a `Ledger`: a log, a publisher, keys and, on first read, a projection."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from stepseal.backend.controls import Controls
from stepseal.backend.location import is_read_only, open_parts
from stepseal.core.control import Keyring
from stepseal.core.errors import ConfigurationError, LogUnavailable, ProjectionAltered
from stepseal.settings import Settings
from stepseal.stream.sequencer import partition_of

if TYPE_CHECKING:
    from stepseal.projections.store.manifest import Snapshot
    from stepseal.projections.store.projection import Projection

logger = logging.getLogger(__name__)

NO_WORKER = "steps are waiting and no worker is sealing them; is `stepseal worker` running?"
_PATIENCE_S = 10  # For other writers' steps: long enough for a rebalance.


class Backend:
    def __init__(self, settings: Settings, create: bool) -> None:
        self.settings = settings
        self.location = settings.ledger or ""
        self.log, self.publisher, self.upkeep, self.keys, self.folder, self.cluster = open_parts(settings, create)
        self.controls = Controls(self)
        self.behind: set[int] = set()  # Partitions whose last read gave up waiting for a worker.

    def local_folder(self, name: str, genesis: Keyring | None = None) -> Path:
        """Where this machine keeps something of its own about the ledger."""
        if self.folder:
            return self.folder / name
        from platformdirs import user_cache_path

        return user_cache_path("stepseal") / (genesis or self.log.keyring()).ledger / name

    def projection_folder(self, genesis: Keyring | None = None) -> Path:
        return self.settings.projection or self.local_folder("projection", genesis)

    @cached_property
    def projection(self) -> "Projection":
        from stepseal.projections.store.projection import Projection

        return Projection(self.log, self.projection_folder(), self.settings.grace_s)

    def snapshots(
        self, partitions: Sequence[int] | None = None, progress: Callable[[int], None] | None = None
    ) -> "list[Snapshot]":
        """Catch up with every step accepted so far. All partitions by default."""
        self.await_sealing(partitions)
        if self.folder and is_read_only(self.projection.folder):
            snapshots = self._as_published()
        else:
            snapshots = self.projection.catch_up(partitions, progress)
        for snapshot in snapshots:
            self.check_current(snapshot)
        return snapshots

    def _as_published(self) -> "list[Snapshot]":
        """A projection that can't be added to will do if it ends at the log's last checkpoint."""
        snapshots = self.projection.snapshots()
        for snapshot in snapshots:
            runs = islice(self.log.read(snapshot.partition, snapshot.manifest.position), 2)
            if snapshot.manifest.as_of_ms is not None or [run.note for run in runs] == [snapshot.manifest.note]:
                return snapshots
        raise ConfigurationError(
            f"the projection in {self.projection.folder} is read-only, and does not end where the log does; "
            "point STEPSEAL_PROJECTION at a folder that you can write"
        )

    def check_current(self, snapshot: "Snapshot") -> None:
        """A projection of an earlier time hides every later step, so it counts only where one was asked for."""
        if snapshot.manifest.as_of_ms is not None and self.settings.projection is None:
            raise ProjectionAltered(f"{snapshot.folder} was made to stop at an earlier time")

    def snapshot_of(self, session_id: str) -> "Snapshot":
        return self.snapshots([self.partition_of(session_id)])[0]

    def partition_of(self, session_id: str) -> int:
        return partition_of(session_id, self.log.keyring().partitions)

    def await_sealing(self, partitions: Sequence[int] | None = None) -> None:
        """Our own steps must be sealed, or this raises. For other writers' steps it warns, and goes on."""
        self.publisher.flush()
        own, ends = self.publisher.written(), self.log.input_ends()
        waiting = dict.fromkeys(range(len(ends)) if partitions is None else partitions, -1)
        moved_at = time.monotonic()
        while True:
            for partition, before in list(waiting.items()):
                waiting[partition] = sealed = ends[partition] and self.log.sealed_offset(partition)
                if sealed > before:
                    moved_at = time.monotonic()
                if sealed >= ends[partition]:
                    del waiting[partition]
                    self.behind.discard(partition)
            if not waiting:
                return
            ours = any(sealed < own.get(partition, 0) for partition, sealed in waiting.items())
            patience_s = 0 if self.behind >= waiting.keys() else min(_PATIENCE_S, self.settings.timeout_s)
            if time.monotonic() - moved_at >= (self.settings.timeout_s if ours else patience_s):
                if ours:
                    raise LogUnavailable(f"{self.location}: {NO_WORKER}")
                self.behind.update(waiting)
                logger.warning("the results leave out the newest steps: %s", NO_WORKER)
                return
            time.sleep(0.02)

    def close(self) -> None:
        try:
            self.publisher.close()
        finally:
            self.log.close()
