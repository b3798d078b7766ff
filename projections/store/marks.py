"""What an index has yet to see of a partition, and how it remembers where it was."""

from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from stepseal.core.merkle import Frontier
from stepseal.projections.store.manifest import Snapshot


class Mark(msgspec.Struct, frozen=True):
    """A prefix of a partition. Its root tells it from another history of the same length."""

    size: int = 0
    root: str = ""

    @classmethod
    def at(cls, snapshot: Snapshot, size: int) -> "Mark":
        with snapshot.tree() as node:
            return cls(size, Frontier.read(node, 0, size).root().hex())

    def holds(self, snapshot: Snapshot) -> bool:
        """False after the ledger was restored to an older copy, or projected as of an earlier time."""
        return self.size <= snapshot.manifest.rows and self == Mark.at(snapshot, self.size)


def are_steps(entries: pa.Table) -> pa.ChunkedArray:
    """The rows that the `steps` view has: the record of reads and refusals is no agent's work."""
    is_access = pc.starts_with(entries["session_id"], "stepseal:access:")
    return pc.and_not(pc.equal(entries["kind"], "step"), is_access)


def steps_in(snapshot: Snapshot, start: int, end: int, columns: list[str]) -> Iterator[pa.Table]:
    """The steps among the entries [start, end), a row group at a time."""
    for segment in snapshot.manifest.segments:
        if segment.end > start and segment.start < end:
            for table in snapshot.groups(segment, ["kind", "session_id", "entry_index", *columns]):
                index = table["entry_index"]
                inside = pc.and_(pc.greater_equal(index, start), pc.less(index, end))
                if len(steps := table.filter(pc.and_(inside, are_steps(table)))):
                    yield steps
