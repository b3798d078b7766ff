"""A thread that writes staged traces as they fall due."""

import logging
import threading

from stepseal.producers.otlp.staging import Staging, Write

logger = logging.getLogger(__name__)

_INTERVAL_S = 1


class Releaser:
    def __init__(self, staging: Staging, write: Write) -> None:
        self._staging, self._write = staging, write
        self._wake, self._closing = threading.Event(), False
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="otlp", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def release(self, *, everything: bool = False) -> bool:
        """In the caller's thread. Says whether all that was due is written."""
        try:
            self._staging.release(self._write, everything=everything)
        except Exception as error:  # The steps stay staged, and the thread must outlive any outage.
            if str(error) != self._failure:
                logger.warning("spans are waiting to be written: %s", error)
            self._failure = str(error)
            return False
        self._failure = None
        return True

    def close(self) -> None:
        """After one more release."""
        self._closing = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        last = False
        while not last:
            self._wake.wait(_INTERVAL_S)
            self._wake.clear()
            last = self._closing
            self.release()
