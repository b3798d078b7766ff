"""Whether the ledger only appends to checkpoints kept earlier, in O(log n)."""

from collections.abc import Sequence

from stepseal.core import merkle
from stepseal.core.checkpoint import Checkpoint, split_checkpoints
from stepseal.core.errors import IntegrityError
from stepseal.projections.store.manifest import Snapshot


def check_extends(snapshots: Sequence[Snapshot], kept: str) -> None:
    by_origin = {snapshot.tip.checkpoint().origin: snapshot for snapshot in snapshots}
    for note in split_checkpoints(kept):
        old = Checkpoint.parse(note)
        if (snapshot := by_origin.get(old.origin)) is None:
            raise IntegrityError(f"the kept checkpoint is for {old.origin}, not for this ledger")
        new = snapshot.tip.checkpoint()
        where = f"partition {snapshot.partition}"
        if not 0 < old.size <= new.size:
            raise IntegrityError(f"{where} had {old.size:,} entries and has {new.size:,}: it was cut or rolled back")
        with snapshot.tree() as node:
            proof = merkle.consistency_proof(node, old.size, new.size)
        if not merkle.is_consistent(old.size, old.root, new.size, new.root, proof):
            raise IntegrityError(f"the first {old.size:,} entries of {where} are not the kept ones: it was rewritten")
