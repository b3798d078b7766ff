"""What differs between operating systems: syncing, replacing and locking files, and forks."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from stepseal.retries import retry

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

BINARY = getattr(os, "O_BINARY", 0)  # Or Windows rewrites line ends.


def sync(*paths: Path) -> None:
    """Make files, and the names in folders, durable."""
    for path in paths:
        if sys.platform == "win32" and path.is_dir():  # It can't be opened, and NTFS journals names.
            continue
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            else:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace(draft: Path, path: Path) -> None:
    """Atomically. Windows refuses while a reader has the old file open, so there this waits."""
    if sys.platform == "win32":
        retry(lambda: draft.replace(path), PermissionError, timeout_s=10, pause_s=0.01)
    else:
        draft.replace(path)


def publish(draft: Path, path: Path) -> None:
    """Atomically and durably."""
    sync(draft)
    replace(draft, path)
    sync(path.parent)


def lock(path: Path, timeout_s: float = -1) -> FileLock:
    """Between threads and processes. By default it waits for ever."""
    return FileLock(path, timeout_s, poll_interval=0.005)


def claim(folder: Path) -> int:
    """Lock a folder until the descriptor is closed. Raises BlockingIOError if another has it."""
    if sys.platform == "win32":
        descriptor = os.open(folder.with_suffix(".claim"), os.O_RDWR | os.O_CREAT)
    else:
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        raise BlockingIOError(*error.args) if isinstance(error, PermissionError) else error from None
    return descriptor


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
