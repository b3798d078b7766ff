"""Noticing a Kafka client call that has outlasted its own timeout."""

import sys
import traceback
from collections.abc import Iterable

from stepseal.stream.kafka import log, transport
from stepseal.stream.kafka.partition import PartitionThread

_CLIENT_FILES = {log.__file__, transport.__file__}


class Watchdog:
    """Counts looks and not seconds, so a process that was frozen finds nothing stuck when it wakes."""

    def __init__(self, patience_looks: float) -> None:
        self._patience_looks = patience_looks
        self._seen: dict[PartitionThread, tuple[object, int]] = {}

    def look(self, threads: Iterable[PartitionThread]) -> dict[PartitionThread, str]:
        """The threads that have stayed in one call for too long, and where. Long work moves, so it is left alone."""
        before, stuck = self._seen, {}
        self._seen = {}
        for thread in threads:
            # Keeping every frame would keep this one too: a cycle that holds each thread's batch in memory.
            frame = sys._current_frames().get(thread.ident or 0)
            stack = traceback.extract_stack(frame) if frame else traceback.StackSummary()
            if not any(each.filename in _CLIENT_FILES for each in stack):
                continue
            place = thread.heard_at, thread.recoveries, stack
            last_place, looks = before.get(thread, (None, 0))
            looks = looks + 1 if place == last_place else 0
            self._seen[thread] = place, looks
            if looks >= self._patience_looks:
                stuck[thread] = "".join(stack.format()[-4:])
        return stuck
