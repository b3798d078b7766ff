"""Kafka clients don't survive a fork: their threads are gone, so even destroying one in the child hangs."""

from typing import Any, Protocol
from weakref import WeakSet

from stepseal.files import at_fork


class Owner(Protocol):
    def leave_clients(self) -> Any:
        """Start again with no clients, and return the old ones."""


owners: WeakSet[Owner] = WeakSet()


def _after_fork() -> None:
    for owner in list(owners):
        import ctypes

        # A reference that is never given back outlives even the interpreter's shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner.leave_clients()))


at_fork(after_in_child=_after_fork)
