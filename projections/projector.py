"""The projector: follows one partition of the log into segments."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace as revise

from stepseal.core.entry import Entry, Header
from stepseal.core.errors import ConfigurationError, IntegrityError, ProjectionAltered
from stepseal.core.merkle import HASH_BYTES, node_count
from stepseal.projections import compaction, segments
from stepseal.projections.columns import to_rows
from stepseal.projections.manifest import Manifest, Snapshot
from stepseal.stream.keys import sync
from stepseal.stream.log import Log, Run
from stepseal.stream.tip import Tip, follow

Progress = Callable[[int], None]
"""Called with the number of entries done since the last call."""

_SEGMENT_ROWS = 65_536
_SEGMENT_BYTES = 48 * 2**20


class Projector:
    """Any number of processes may run one over the same folder; locks make them take turns."""

    def __init__(self, log: Log, folder: Path, partition: int, grace_s: float) -> None:
        self._log = log
        self._folder = folder
        self._partition = partition
        self._grace_s = grace_s

    def load(self) -> Snapshot | None:
        return Snapshot.load(self._folder, self._partition, self._log.keyring())

    def catch_up(self, progress: Progress | None = None) -> Snapshot:
        """Project up to the log's last checkpoint."""
        with self._lock("publish"):
            snapshot = self.load() or self._empty()
            if snapshot.manifest.as_of_ms is None:
                for snapshot in self._extend(snapshot, None, progress):  # noqa: B020
                    snapshot.publish()
            return snapshot

    def rebuild(self, as_of_ms: int | None, progress: Progress | None = None) -> Snapshot:
        """Project from the start. Readers see the old projection until the new one is whole."""
        with self._lock("compact"), self._lock("publish"):
            snapshot = self._empty()
            for longer in self._extend(snapshot, as_of_ms, progress):
                snapshot = longer
            manifest = revise(snapshot.manifest, as_of_ms=as_of_ms)
            while window := compaction.choose(manifest.segments):
                manifest = _with_merged(manifest, segments.merge(self._folder, window))
                for segment in window:  # Never published, so nobody is reading them.
                    (self._folder / segment.name).unlink()
            with suppress(ProjectionAltered):
                if old := self.load():
                    compaction.retire(self._folder, old.manifest, manifest)
            snapshot = replace(snapshot, manifest=manifest)
            snapshot.publish()
            compaction.sweep(self._folder, manifest, self._grace_s)
            return snapshot

    def compact(self, before_sweep: Callable[[], None]) -> bool:
        """Merge segments, unless someone else is. Projection goes on meanwhile. Returns whether it did."""
        merged = False
        with suppress(Timeout), self._lock("compact", timeout_s=0):
            while (before := self.load()) and (window := compaction.choose(before.manifest.segments)):
                segment = segments.merge(self._folder, window)
                with self._lock("publish"):
                    current = self.load() or before
                    manifest = _with_merged(current.manifest, segment)
                    compaction.retire(self._folder, current.manifest, manifest)
                    replace(current, manifest=manifest).publish()
                merged = True
            if merged:
                before_sweep()
                self._sweep()
        return merged

    def sweep(self) -> None:
        with suppress(Timeout), self._lock("compact", timeout_s=0):
            self._sweep()

    def _sweep(self) -> None:
        with self._lock("publish"):
            if current := self.load():
                compaction.sweep(self._folder, current.manifest, self._grace_s)

    def _extend(self, snapshot: Snapshot, as_of_ms: int | None, progress: Progress | None) -> Iterator[Snapshot]:
        """Yields each longer snapshot, with its files on disk and its checkpoint verified."""
        runs = self._log.read(self._partition, snapshot.manifest.position)
        tip, last = snapshot.tip, None
        if tip.size and not _is_anchor(next(runs, None), snapshot.manifest):
            raise IntegrityError(
                f"partition {self._partition} of the log no longer holds the {tip.size:,} signed entries that "
                "were projected: it was cut or rewritten. If it was restored on purpose, run `stepseal rebuild`"
            )
        pending = _Pending()
        for run in runs:
            if run.note is None:
                break
            tip, last = pending.add(tip, run), run
            if as_of_ms is not None and pending.cut_after(as_of_ms, len(run.entries)):
                break
            if len(pending.entries) >= _SEGMENT_ROWS or pending.size_bytes >= _SEGMENT_BYTES:
                snapshot, last = self._write(snapshot, pending, tip, run, progress), None
                pending = _Pending()
                yield snapshot
        if last:
            yield self._write(snapshot, pending, tip, last, progress)
        elif not tip.size:
            raise IntegrityError(f"partition {self._partition} of the log is empty; `stepseal verify` says more")

    def _write(
        self, snapshot: Snapshot, pending: "_Pending", tip: Tip, run: Run, progress: Progress | None
    ) -> Snapshot:
        assert run.note is not None
        tip.check(run.note)  # The last checkpoint covers everything before it.
        manifest, added = snapshot.manifest, []
        tree = self._folder / manifest.tree
        with tree.open("r+b" if manifest.size else "wb") as file:
            file.seek(node_count(manifest.size) * HASH_BYTES)  # Over whatever a killed projector left.
            file.write(b"".join(pending.nodes))
        sync(tree)
        if pending.entries:
            rows = to_rows(pending.headers, pending.leaves, pending.entries, tip.keyring).sort_by(segments.SORT_KEYS)
            added.append(segments.write(self._folder, manifest.size, manifest.size + len(rows), [rows]))
        if progress:
            progress(len(pending.entries))
        manifest = revise(
            manifest,
            segments=(*manifest.segments, *added),
            size=tip.size,
            note=run.note,
            position=run.position,
            next_offset=run.next_offset,
            key_records=tip.keyring.records[1:],
        )
        return replace(snapshot, manifest=manifest)

    def _empty(self) -> Snapshot:
        genesis = self._log.keyring()
        manifest = Manifest(genesis.ledger, f"{secrets.token_hex(4)}.tree")
        return Snapshot(self._folder, self._partition, genesis, manifest)

    def _lock(self, name: str, timeout_s: float = -1) -> FileLock:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(
                f"can't write the projection to {self._folder.parent} ({error.strerror}); set STEPSEAL_PROJECTION"
            ) from None
        return FileLock(self._folder / f"{name}.lock", timeout_s, poll_interval=0.005)


class _Pending:
    """Followed entries that are not yet in a segment."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.headers: list[Header] = []
        self.leaves: list[bytes] = []
        self.nodes: list[bytes] = []
        self.size_bytes = 0

    def add(self, tip: Tip, run: Run) -> Tip:
        followed = follow(tip, run.entries)
        self.entries += run.entries
        self.headers += followed.headers
        self.leaves += followed.leaves
        self.nodes += followed.nodes
        self.size_bytes += sum(len(entry.body) for entry in run.entries)
        return followed.tip

    def cut_after(self, as_of_ms: int, newest: int) -> bool:
        """Drop entries from the first one received after the time. The tree still reaches a checkpoint."""
        for at in range(len(self.headers) - newest, len(self.headers)):
            if self.headers[at].received_ms > as_of_ms:
                del self.entries[at:], self.headers[at:], self.leaves[at:]
                return True
        return False


def _is_anchor(run: Run | None, manifest: Manifest) -> bool:
    return run is not None and not run.entries and run.note == manifest.note


def _with_merged(manifest: Manifest, merged: segments.Segment) -> Manifest:
    others = [each for each in manifest.segments if each.end <= merged.start or each.start >= merged.end]
    return revise(manifest, segments=tuple(sorted([*others, merged], key=lambda each: each.start)))
