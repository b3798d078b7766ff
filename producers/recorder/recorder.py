"""What the sessions of one ledger share: its redaction, a thread for async calls, and failures not yet raised."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from stepseal.core.errors import LogUnavailable, StepsealError
from stepseal.core.redaction import Redact

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_RERUNS = 10_000


@dataclass
class RerunPeriod:
    """When a session's block was open in a re-run or a fork."""

    session_id: str
    start_s: float = field(default_factory=time.time)
    end_s: float = math.inf

    def end(self) -> None:
        self.end_s = time.time()


class Recorder:
    def __init__(self, redact: Redact | None) -> None:
        self.redact = redact
        self.watchers: list[Callable[[dict[str, Any], str], None]] = []
        """Each is told the fields and the id of every step that a session writes to the ledger."""
        self.reruns: deque[RerunPeriod] = deque(maxlen=_MAX_RERUNS)
        """Spans are exported later and from another thread, so only their times tell that they are a re-run's."""
        self._threads: dict[int, ThreadPoolExecutor] = {}  # By process: a child has none of its parent's threads.
        self._failures: dict[int, tuple[int, str, Exception]] = {}

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        """One thread does it all in turn, or identical calls could swap places."""
        from concurrent.futures import ThreadPoolExecutor  # A synchronous agent need not pay for this import.

        pid = os.getpid()
        thread = self._threads.get(pid) or self._threads.setdefault(pid, ThreadPoolExecutor(1, "stepseal-recorder"))
        return thread.submit(work)

    def failed(self, what: str, error: Exception) -> None:
        """The call has had its effects, so its caller can't be the one to hear of this."""
        logger.error("%s was not recorded: %s", what, error)
        count, what, error = self._failures.get(os.getpid(), (0, what, error))
        self._failures[os.getpid()] = count + 1, what, error

    def flush(self) -> None:
        """Wait for what was submitted. Raises, once, if any step has been lost."""
        if os.getpid() in self._threads:
            with suppress(RuntimeError):  # At exit the thread has been joined already.
                self.submit(lambda: None).result()
        if failure := self._failures.pop(os.getpid(), None):
            count, what, error = failure
            kind = type(error) if isinstance(error, StepsealError) else LogUnavailable
            others = f", nor were {count - 1:,} later steps" if count > 1 else ""
            raise kind(f"{what} was not recorded{others}: {error}") from error
