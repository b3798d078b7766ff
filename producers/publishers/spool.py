"""Steps on disk, waiting for Kafka or a server. Each writer has a folder, locked while it lives, of numbered files."""

import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import msgspec

from stepseal.files import BINARY, at_fork, claim, sync
from stepseal.producers.publishers.outgoing import Outgoing

logger = logging.getLogger(__name__)

_FILE_BYTES = 2**20  # A file is delivered whole, so this bounds memory, and what is sent twice after a kill.
_decode = msgspec.json.Decoder(tuple[str, str, str]).decode
_held: set[int] = set()


@dataclass
class SpoolFile:
    path: Path
    first: int  # How many steps this writer had spooled before it.
    count: int = 0
    size_bytes: int = 0


class SpoolWriter:
    """The caller keeps threads apart."""

    def __init__(self, root: Path) -> None:
        self.files: deque[SpoolFile] = deque()
        self.count = 0
        self._open: int | None = None
        self._folder = root / f"{time.time_ns():020}-{secrets.token_hex(4)}.writer"
        draft = self._folder.with_suffix(".new")  # So that nobody finds it unlocked.
        draft.mkdir(mode=0o700, parents=True)
        self._lock = _lock(draft)
        draft.rename(self._folder)

    def append(self, steps: Sequence[Outgoing]) -> None:
        """All of the steps or none. They survive this process once it returns."""
        data = memoryview(b"".join(map(_line, steps)))
        if self._open is None or self.files[-1].size_bytes >= _FILE_BYTES:
            self._finish_file()
            file = SpoolFile(self._folder / f"{self.count:016}-{secrets.token_hex(2)}.steps", self.count)
            descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | BINARY, 0o600)
            self.files.append(file)
            self._open = descriptor
        file, written = self.files[-1], 0
        size_bytes, count = file.size_bytes, file.count
        try:
            while written < len(data):
                written += os.write(self._open, data[written:])
            file.size_bytes, file.count = size_bytes + written, count + len(steps)
            self.count = file.first + file.count
        except BaseException:  # A full disk, or a signal handler that raised.
            os.ftruncate(self._open, size_bytes)
            file.size_bytes, file.count, self.count = size_bytes, count, file.first + count
            raise

    def oldest(self) -> SpoolFile:
        """Nothing more is added to it."""
        if len(self.files) == 1:
            self._finish_file()
        return self.files[0]

    def sync(self) -> None:
        """Make what is waiting survive a power cut too."""
        for file in self.files:
            with suppress(FileNotFoundError):
                sync(file.path)
        sync(self._folder, self._folder.parent, self._folder.parent.parent)

    def close(self) -> None:
        self._finish_file()
        with suppress(OSError):  # It stays if it is not empty.
            self._folder.rmdir()
        _unlock(self._lock)

    def _finish_file(self) -> None:
        descriptor, self._open = self._open, None
        if descriptor is not None:
            os.close(descriptor)


def read_steps(path: Path) -> list[Outgoing | None]:
    """None stands for a damaged line. One that a kill cut short was never acknowledged, and is left out."""
    steps: list[Outgoing | None] = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        step = None
        if line[:9] == b"%08x " % crc32(line[9:]):
            with suppress(ValueError):
                session_id, step_id, body = _decode(line[9:])
                step = Outgoing(session_id, step_id, body.encode())
        steps.append(step)
    return steps


def discard(path: Path, steps: Sequence[Outgoing | None]) -> None:
    """Once its steps are delivered."""
    if damaged := steps.count(None):
        kept = path.rename(path.parent.with_suffix(f".{path.stem}.damaged"))
        logger.error("%d damaged lines of the spool could not be delivered; their file is kept as %s", damaged, kept)
    else:
        path.unlink()


def set_aside(path: Path, refused: Sequence[Outgoing]) -> Path:
    """Keep the steps of a file that the ledger will not take, as JSON lines."""
    kept = path.parent.with_suffix(f".{path.stem}.refused")
    with open(kept, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(step.body + b"\n" for step in refused)
    sync(kept, kept.parent)
    return kept


def orphans(root: Path) -> Iterator[Path]:
    """The files of writers that have ended, oldest first. Discard each before asking for the next.

    Raises BlockingIOError while another process is at it, since later steps must not overtake these.
    """
    if not root.is_dir():
        return
    with _locked(root):
        for folder in sorted(root.glob("*.writer")):
            with suppress(BlockingIOError, FileNotFoundError), _locked(folder):
                yield from sorted(folder.glob("*.steps"))
                with suppress(OSError):
                    folder.rmdir()


def _line(step: Outgoing) -> bytes:
    text = msgspec.json.encode((step.session_id, step.step_id, step.body.decode()))
    return b"%08x %b\n" % (crc32(text), text)


def _lock(folder: Path) -> int:
    _held.add(descriptor := claim(folder))
    return descriptor


def _unlock(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor, pid = _lock(folder), os.getpid()
    try:
        yield
    finally:
        if pid == os.getpid():
            _unlock(descriptor)


def _drop_parents_locks() -> None:
    """Or a child would keep its dead parent's steps from being delivered."""
    for descriptor in list(_held):
        _unlock(descriptor)


at_fork(after_in_child=_drop_parents_locks)
