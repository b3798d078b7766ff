"""Finishing erasures. The log says what is to be done and each store how far it has got, so a kill loses nothing."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from stepseal.backend import controls
from stepseal.backend.parts import Backend
from stepseal.core.erasure import Erasure
from stepseal.core.errors import StepsealError
from stepseal.core.results.retention import ErasureRow
from stepseal.projections.store.manifest import erasure_count
from stepseal.retention.orders import lacking_copies
from stepseal.retention.stores import STORES
from stepseal.stream.removal import Pending

logger = logging.getLogger(__name__)

_LOOK_S, _RETRY_LOOKS = 5, 12


def finish(backend: Backend) -> list[ErasureRow]:
    """Do whatever this machine can do now, and say where each erasure stands. Oldest first."""
    snapshots, uncopied = backend.snapshots(), Pending()
    for control, snapshot in (lacking := list(lacking_copies(snapshots))):
        try:
            controls.copy(backend, control, snapshot)
        except StepsealError as error:
            uncopied[control.sequence] = f"it has not reached partition {snapshot.partition}: {error}"
    if lacking:
        snapshots = backend.snapshots()
    if not (records := snapshots[0].erasures.records):
        return []
    pending = {}
    for store in STORES:
        try:
            pending[store.name] = (store.clean(backend, snapshots) or {}) | uncopied
        except (StepsealError, OSError, sqlite3.Error) as error:  # One store must not hold up the others.
            pending[store.name] = {each.number: str(error) for each in records}
    return [_row(each, pending) for each in records]


def _row(erasure: Erasure, pending: dict[str, Pending]) -> ErasureRow:
    waiting = {name: reasons[erasure.number] for name, reasons in pending.items() if erasure.number in reasons}
    return {
        "erasure": erasure.number,
        "erased_at": erasure.erased_at,
        "erased_by": erasure.order.by,
        "reason": erasure.order.reason,
        "retention": erasure.order.retention,
        "entries": erasure.order.entries,
        "status": "pending" if waiting else "done",
        "stores": {name: "pending" if name in waiting else "done" for name in pending},
        "pending": waiting,
        "record": erasure.entry.body.decode(),
    }


def keep_finishing(backend: Backend, stop: threading.Event) -> None:
    """For a projector or a server: carry out on its machine the erasures that were ordered anywhere."""
    done = tried = looks = 0
    while not stop.wait(_LOOK_S):
        try:
            backend.records.policy()  # Projects partition 0 if a control record has come.
            count, looks = erasure_count(backend.projection.snapshots()), looks + 1
            if count != tried or (count != done and looks >= _RETRY_LOOKS):
                tried, looks = count, 0
                if all(row["status"] == "done" for row in finish(backend)):
                    done = count
        except StepsealError as error:
            logger.warning("erasures could not be carried out: %s", error)
            stop.wait(_LOOK_S * _RETRY_LOOKS)


@contextmanager
def finishing(backend: Backend) -> Iterator[None]:
    """`keep_finishing` in a thread. The block's end doesn't wait for it long: the next start takes up the job."""
    stop = threading.Event()
    (thread := threading.Thread(target=keep_finishing, args=(backend, stop), name="erasures", daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_LOOK_S)
