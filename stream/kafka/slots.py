"""What a worker's partitions take turns at, so that its memory and open files don't grow with their number."""

import sys
import threading
from collections import deque

from stepseal.core.errors import ConfigurationError

# A process's own files; a state's database, two side files and a lock; a client's socket and pipe for a connection.
_BASE_FILES, _STATE_FILES, _CONNECTION_FILES = 160, 4, 3


class Slots:
    """A semaphore that serves in order, and tells a holder when others are waiting."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: set[object] = set()
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @property
    def wanted(self) -> bool:
        return bool(self._waiting)

    def take(self, owner: object) -> None:
        """Does nothing for an owner that has one."""
        with self._changed:
            if owner not in self._holders:
                self._waiting.append(owner)
                self._changed.wait_for(lambda: self._waiting[0] is owner and len(self._holders) < self.count)
                self._holders.add(self._waiting.popleft())
                self._changed.notify_all()

    def give(self, owner: object) -> None:
        with self._changed:
            if owner in self._holders:
                self._holders.remove(owner)
                self._changed.notify_all()


def writers_allowed(partitions: int, brokers: int) -> int:
    """How many partitions can have a Kafka writer at once. First raises the limit on open files as far as it may."""
    if sys.platform == "win32":
        return partitions
    import resource

    # A producer, and the consumer with which it recovers, also hold connections for their coordinators and themselves.
    each, fixed = 2 * _CONNECTION_FILES * (brokers + 2), _BASE_FILES + _STATE_FILES * partitions
    soft, hard = (sys.maxsize if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < (wanted := min(fixed + each * partitions, hard)):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
            soft = wanted
        except (ValueError, OSError):  # macOS has a ceiling below its hard limit.
            pass
    if soft < fixed + each:
        raise ConfigurationError(
            f"{partitions} partitions need at least {fixed + each:,} open files, and this process may have {soft:,}: "
            "raise `ulimit -n`, or start more workers"
        )
    return (soft - fixed) // each
