"""How erased content leaves the archive, and its fingerprints the workers' state."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from filelock import Timeout

from stepseal.backend.parts import Backend
from stepseal.files import lock
from stepseal.projections.store.manifest import Snapshot
from stepseal.stream.removal import Pending, scrubbed


def clean_archive(backend: Backend, snapshots: Sequence[Snapshot]) -> Pending:
    return {}


def clean_worker_state(backend: Backend, snapshots: Sequence[Snapshot]) -> Pending:
    """A worker cleans the file that it holds. One that nobody holds is only a cache, and is deleted."""
    folder = backend.settings.state or backend.local_folder("state")
    for snapshot in snapshots:
        if erasures := [each for each in snapshot.erasures.records if each.ranges]:
            for file in folder.glob(f"{snapshot.genesis.ledger}-{snapshot.partition}-*.db"):
                with suppress(Timeout), lock(file.with_suffix(".lock"), 0):
                    if _clean_size(file) <= erasures[-1].header.index:
                        for suffix in ("-wal", "-shm", ""):
                            Path(f"{file}{suffix}").unlink(missing_ok=True)
    return {}


def _clean_size(file: Path) -> int:
    """The file is clean of every erasure among this many entries."""
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as db:
            return scrubbed(db)
    except sqlite3.Error:
        return 0
