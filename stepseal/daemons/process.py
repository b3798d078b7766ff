"""What a long-running process needs: a clean stop, and a log with times."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_S = 10


@contextmanager
def until_interrupted() -> Iterator[threading.Event]:
    """The first signal asks for a clean stop. A second has its usual effect."""
    stop, before = threading.Event(), {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def interrupted(*_: object) -> None:
        restore()
        threading.Thread(target=stop.set).start()  # The handler may interrupt code that holds the event's lock.

    for number in before:
        signal.signal(number, interrupted)
    try:
        yield stop
    finally:
        restore()


def log_with_times() -> None:
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    shown_at: dict[tuple[str, int], float] = {}

    def is_news(record: logging.LogRecord) -> bool:
        """In an outage, Faust's client logs the same few lines dozens of times a second."""
        source = record.pathname, record.lineno
        if record.name.startswith("aiokafka"):
            if record.created - shown_at.get(source, 0) < _REPEAT_S:
                return False
            shown_at[source] = record.created
        return True

    for handler in logging.getLogger().handlers:
        handler.setFormatter(formatter)
        handler.addFilter(is_news)
    logging.getLogger("stepseal").setLevel(logging.INFO)
