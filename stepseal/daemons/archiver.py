"""The archiver's process."""

import logging

from stepseal.core.errors import LogUnavailable, NotFound
from stepseal.daemons.process import log_with_times, until_interrupted
from stepseal.retention.archiving import Archiver

logger = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


def run_archiver(archiver: Archiver, every_s: float) -> None:
    """Until SIGTERM or SIGINT. It waits out an outage of the log or the archive."""
    log_with_times()
    logger.info("archiving to %s", archiver.archive.location)
    with until_interrupted() as stop:

        def progress(_: int) -> None:
            if stop.is_set():
                raise _Stopped

        while not stop.is_set():
            try:
                if any(done := archiver.round(progress)):
                    logger.info("archived %d entries, and trimmed %d", *done)
            except (LogUnavailable, NotFound) as error:  # Either, from a broker that is starting.
                logger.warning("%s; trying again", error)
            except _Stopped:
                return
            stop.wait(every_s)
