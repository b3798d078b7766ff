"""Writing the control session."""

import random
import time
from collections.abc import Callable
from typing import Any

from stepseal.backend.branch import branch_in_use
from stepseal.backend.parts import Backend
from stepseal.backend.records import AdminRecord
from stepseal.core.control import FORMAT, Control, Role
from stepseal.core.errors import ConfigurationError, IntegrityError, InvalidInput, LogUnavailable
from stepseal.core.ids import CONTROL_SESSION
from stepseal.core.note import Signer
from stepseal.core.step import check_size
from stepseal.core.values import jsonable
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.projections.store.manifest import Snapshot
from stepseal.retries import poll


def append(backend: Backend, type: str, data: dict[str, Any], check: Callable[[], None] | None = None) -> AdminRecord:
    """Seal an admin record. `check` may refuse it, and no other record comes between the two."""

    def attempt() -> AdminRecord | None:
        (snapshot,) = backend.snapshots([0])
        before, signer = backend.records.read(snapshot), snapshot.tip.keyring.key("admin")
        if check:  # If it sees later records than those, the number is taken and this runs again.
            check()
        control = Control(type, len(before) + 1, jsonable(data))
        if _seal(backend, control, backend.keys.require(signer), 0):
            return backend.admin_records()[control.sequence - 1]
        time.sleep(random.uniform(0, 0.05))  # Someone else took the number.
        return None

    _refuse_from_a_branch(backend)
    if record := poll(attempt, backend.settings.timeout_s, 0):
        return record
    raise LogUnavailable("too many others are writing control records; try again")


def rotate(backend: Backend, role: Role) -> Signer:
    """Authorise a new key in every partition. If this is cut short, running it again finishes the job."""
    _refuse_from_a_branch(backend)
    keyrings = [snapshot.tip.keyring for snapshot in backend.snapshots()]
    root = backend.keys.require(keyrings[0].root)
    signer = backend.keys.create(keyrings[0].ledger, role)
    sequence = max(keyring.sequence for keyring in keyrings) + 1
    control = Control("key", sequence, {"role": role, "key": str(signer.verifier)})
    if not all(_seal(backend, control, root, partition) for partition in range(len(keyrings))):
        raise LogUnavailable("another key was being rotated at the same time; try again")
    return signer


def upgrade(backend: Backend) -> bool:
    """Seal a root record in each partition that is still in format 1. Returns whether any was."""
    _refuse_from_a_branch(backend)
    keyrings = [snapshot.tip.keyring for snapshot in backend.snapshots()]
    if not (old := [partition for partition, keyring in enumerate(keyrings) if keyring.format() < FORMAT]):
        return False
    root = backend.keys.require(keyrings[0].root)
    backend.removal.prepare()
    control = Control("upgrade", max(keyring.sequence for keyring in keyrings) + 1, {"format": FORMAT})
    try:
        if all(_seal(backend, control, root, partition) for partition in old):
            return True
    except IntegrityError:
        raise ConfigurationError("a worker of version 0.1 is running: replace it, and upgrade again") from None
    raise LogUnavailable("a key was being rotated at the same time; try again")


def copy(backend: Backend, control: Control, snapshot: Snapshot) -> None:
    """Seal an admin record, which has its number in partition 0, in the snapshot's partition too."""
    _seal(backend, control, backend.keys.require(snapshot.tip.keyring.key("admin")), snapshot.partition)


def _refuse_from_a_branch(backend: Backend) -> None:
    if branch_in_use(backend):
        raise InvalidInput("main's keys and grants can't be changed on a branch; leave the `use` block first")


def _seal(backend: Backend, control: Control, signer: Signer, partition: int) -> bool:
    body = control.sign(signer, backend.log.keyring().ledger)
    check_size(body)
    (receipt,) = backend.publisher.publish([Outgoing(CONTROL_SESSION, control.step_id, body)], partition)
    if receipt.wait() == "rejected":
        raise IntegrityError(f"the {control.type} record was rejected: {receipt.reason}")
    return receipt.wait() == "sealed"
