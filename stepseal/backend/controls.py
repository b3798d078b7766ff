"""Reading and writing the control session."""

import random
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from stepseal.core.control import ROOT_TYPES, Control, Role
from stepseal.core.entry import check_body
from stepseal.core.errors import IntegrityError, InvalidInput, LogUnavailable, ProjectionAltered
from stepseal.core.ids import CONTROL_SESSION
from stepseal.core.note import Signer
from stepseal.core.step import check_size
from stepseal.core.values import from_micros, jsonable
from stepseal.ledger.reproducing import branch_in_use
from stepseal.producers.publishers.outgoing import Outgoing

if TYPE_CHECKING:
    from stepseal.backend.parts import Backend
    from stepseal.projections.store.manifest import Snapshot


class AdminRecord(NamedTuple):
    type: str
    sequence: int
    data: dict[str, Any]
    entry_index: int  # In partition 0.
    received_at: datetime
    hash: str


class Controls:
    def __init__(self, backend: "Backend") -> None:
        self._backend: Backend = backend
        self._lock = threading.Lock()
        self._records: tuple[AdminRecord, ...] = ()
        self._read_rows = 0

    def read(self, snapshot: "Snapshot | None" = None) -> tuple[AdminRecord, ...]:
        """Every admin record, verified, oldest first: up to date, or as in a snapshot of partition 0."""
        snapshot = snapshot or self._backend.snapshots([0])[0]
        rows = snapshot.manifest.rows
        with self._lock:
            if rows > self._read_rows:
                self._records += tuple(self._new_records(snapshot))
                self._read_rows = rows
            if rows == self._read_rows:
                return self._records
            return tuple(record for record in self._records if record.entry_index < rows)

    def append(
        self, type: str, data: dict[str, Any], check: Callable[[tuple[AdminRecord, ...]], None] | None = None
    ) -> AdminRecord:
        """Seal an admin record. `check` may refuse it, and sees exactly the records that come before it."""
        self._refuse_from_a_branch()
        backend = self._backend
        deadline = time.monotonic() + backend.settings.timeout_s
        while time.monotonic() < deadline:
            (snapshot,) = backend.snapshots([0])
            before, keyring = self.read(snapshot), snapshot.tip.keyring
            if check:
                check(before)
            control = Control(type, before[-1].sequence + 1 if before else 1, jsonable(data))
            if self._seal(control, backend.keys.require(keyring.key("admin")), 0):
                return self.read()[control.sequence - 1]
            time.sleep(random.uniform(0, 0.05))  # Someone else took the number.
        raise LogUnavailable("too many others are writing control records; try again")

    def rotate(self, role: Role) -> Signer:
        """Authorise a new key in every partition. If this is cut short, running it again finishes the job."""
        self._refuse_from_a_branch()
        backend = self._backend
        keyrings = [snapshot.tip.keyring for snapshot in backend.snapshots()]
        root = backend.keys.require(keyrings[0].root)
        signer = backend.keys.create(keyrings[0].ledger, role)
        sequence = max(keyring.sequence for keyring in keyrings) + 1
        control = Control("key", sequence, {"role": role, "key": str(signer.verifier)})
        if not all(self._seal(control, root, partition) for partition in range(len(keyrings))):
            raise LogUnavailable("another key was being rotated at the same time; try again")
        return signer

    def _refuse_from_a_branch(self) -> None:
        branch = branch_in_use.get()
        if branch and branch._main._backend.log.keyring().ledger == self._backend.log.keyring().ledger:
            raise InvalidInput("main's keys and grants can't be changed on a branch; leave the `use` block first")

    def _seal(self, control: Control, signer: Signer, partition: int) -> bool:
        body = control.sign(signer, self._backend.log.keyring().ledger)
        check_size(body)
        (receipt,) = self._backend.publisher.publish([Outgoing(CONTROL_SESSION, control.step_id, body)], partition)
        if receipt.wait() == "rejected":
            raise IntegrityError(f"the {control.type} record was rejected: {receipt.reason}")
        return receipt.wait() == "sealed"

    def _new_records(self, snapshot: "Snapshot") -> list[AdminRecord]:
        from stepseal.projections.store.replay import Stored

        stored = Stored.find(snapshot, "control", CONTROL_SESSION, start=self._read_rows)
        records: list[AdminRecord] = []
        for header, entry, leaf in zip(stored.headers, stored.entries, stored.leaves, strict=True):
            if header.kind != "control" or check_body(header, entry.body) or not snapshot.proves(leaf, header.index):
                raise ProjectionAltered(f"the control record in entry {header.index} is not the one sealed")
            control = snapshot.tip.keyring.open_control(entry.body, header.index)
            if control.type not in ROOT_TYPES:
                if control.sequence != len(self._records) + len(records) + 1:
                    raise ProjectionAltered(f"an admin record before entry {header.index} is missing")
                received_at = from_micros(header.received_ms * 1000)
                records.append(
                    AdminRecord(control.type, control.sequence, control.data, header.index, received_at, leaf.hex())
                )
        return records
