"""What is going on in one partition of a log, for `stepseal status`."""

from bisect import bisect_left
from typing import NamedTuple

from stepseal.core.entry import parse_header
from stepseal.stream.embedded.log import EmbeddedLog


class Activity(NamedTuple):
    entries: int  # Under the last checkpoint.
    signed_ms: int | None
    recent_steps: int
    waiting_steps: int = 0
    oldest_waiting_ms: int | None = None


def embedded_activity(log: EmbeddedLog, since_ms: int) -> Activity:
    def received_ms(index: int) -> int:
        (entry,) = log.stored([index])
        return parse_header(entry.header).received_ms if entry else 0

    (size,) = log.ends()
    earlier = bisect_left(range(size), since_ms, lo=min(1, size), key=received_ms)
    return Activity(size, received_ms(size - 1), size - earlier)
