"""The projector: follows one partition of the log into segments."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout
from msgspec.structs import replace as revise

from stepseal.core.arguments import Progress
from stepseal.core.entry import Entry, Header
from stepseal.core.errors import ConfigurationError, IntegrityError, ProjectionAltered
from stepseal.core.merkle import HASH_BYTES, node_count
from stepseal.files import lock, sync
from stepseal.projections.store import compaction, segments
from stepseal.projections.store.columns import to_rows
from stepseal.projections.store.manifest import Manifest, Snapshot
from stepseal.stream.log import Log, Run
from stepseal.stream.tip import Tip, follow

_CONVERT_ROWS = 2048
_SEGMENT_ROWS = 65_536
_SEGMENT_BYTES = 24 * 2**20


class Projector:
    """Any number of processes may run one over the same folder; locks make them take turns."""

    def __init__(self, log: Log, folder: Path, partition: int, grace_s: float) -> None:
        self._log = log
        self._folder = folder
        self._partition = partition
        self._grace_s = grace_s

    def load(self) -> Snapshot | None:
        return Snapshot.load(self._folder, self._partition, self._log.keyring())

    def catch_up(self, progress: Progress = None) -> Snapshot:
        """Project up to the log's last checkpoint."""
        with self._lock("publish"):
            snapshot = self.load() or self._empty()
            if snapshot.manifest.as_of_ms is None:
                for snapshot in self._extend(snapshot, None, progress):  # noqa: B020
                    snapshot.publish()
            return snapshot

    def rebuild(self, as_of_ms: int | None, progress: Progress = None) -> Snapshot:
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

    def _extend(self, snapshot: Snapshot, as_of_ms: int | None, progress: Progress) -> Iterator[Snapshot]:
        """Yields each longer snapshot, with its files on disk and its checkpoint verified."""
        runs = self._log.read(self._partition, snapshot.manifest.position)
        tip, last = snapshot.tip, None
        if tip.size and not snapshot.manifest.is_anchor(next(runs, None)):
            raise IntegrityError(
                f"partition {self._partition} of the log no longer holds the {tip.size:,} signed entries that "
                "were projected: it was cut or rewritten. If it was restored on purpose, run `stepseal rebuild`"
            )
        pending = _Pending(as_of_ms)
        for run in runs:
            if run.note is None:
                break
            tip, last = pending.add(tip, run), run
            if pending.reached_as_of:
                break
            if pending.count >= _SEGMENT_ROWS or pending.size_bytes >= _SEGMENT_BYTES:
                snapshot, last = self._write(snapshot, pending, tip, run, progress), None
                pending = _Pending(as_of_ms)
                yield snapshot
        if last:
            yield self._write(snapshot, pending, tip, last, progress)
        elif not tip.size:
            raise IntegrityError(f"partition {self._partition} of the log is empty; `stepseal verify` says more")

    def _write(self, snapshot: Snapshot, pending: "_Pending", tip: Tip, run: Run, progress: Progress) -> Snapshot:
        assert run.note is not None
        tip.check(run.note)  # The last checkpoint covers everything before it.
        manifest, added = snapshot.manifest, []
        tree = self._folder / manifest.tree
        with tree.open("r+b" if manifest.size else "wb") as file:
            file.seek(node_count(manifest.size) * HASH_BYTES)  # Over whatever a killed projector left.
            file.write(pending.nodes)
        sync(tree)
        if pending.count:
            rows = pending.rows(tip)
            added.append(segments.write(self._folder, manifest.size, manifest.size + len(rows), [rows]))
        if progress:
            progress(pending.count)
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
        return lock(self._folder / f"{name}.lock", timeout_s)


class _Pending:
    """Followed entries that are not yet in a segment. They become rows a few at a time, which takes less memory."""

    def __init__(self, as_of_ms: int | None) -> None:
        self.count = self.size_bytes = 0
        self.nodes = bytearray()
        self.reached_as_of = False
        self._as_of_ms = as_of_ms
        self._tables: list[pa.Table] = []
        self._entries: list[Entry] = []
        self._headers: list[Header] = []
        self._leaves: list[bytes] = []

    def add(self, tip: Tip, run: Run) -> Tip:
        tip, headers, leaves, nodes = follow(tip, run.entries)
        self.nodes += b"".join(nodes)  # All of them: the tree must reach a checkpoint even if the rows stop short.
        count = len(headers)
        if self._as_of_ms is not None:
            count = next((at for at, header in enumerate(headers) if header.received_ms > self._as_of_ms), count)
            self.reached_as_of = count < len(headers)
        self._entries += run.entries[:count]
        self._headers += headers[:count]
        self._leaves += leaves[:count]
        self.count += count
        self.size_bytes += sum([len(entry.body) for entry in run.entries])
        if len(self._entries) >= _CONVERT_ROWS:
            self._convert(tip)
        return tip

    def rows(self, tip: Tip) -> pa.Table:
        self._convert(tip)
        table, self._tables = pa.concat_tables(self._tables), []
        table = table.combine_chunks()  # Here, so that the parts are freed before the sort makes another copy.
        return table.sort_by(segments.SORT_KEYS)

    def _convert(self, tip: Tip) -> None:
        self._tables.append(to_rows(self._headers, self._leaves, self._entries, tip.keyring))
        self._entries, self._headers, self._leaves = [], [], []


def _with_merged(manifest: Manifest, merged: segments.Segment) -> Manifest:
    others = [each for each in manifest.segments if each.end <= merged.start or each.start >= merged.end]
    return revise(manifest, segments=tuple(sorted([*others, merged], key=lambda each: each.start)))
