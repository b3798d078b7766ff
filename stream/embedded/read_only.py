"""An embedded log in a folder that this user can't write, such as an auditor's copy."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepseal.core.errors import LogUnavailable
from stepseal.stream.embedded.log import EmbeddedLog
from stepseal.stream.log import Run


class ReadOnlyLog(EmbeddedLog):
    """SQLite can't make its write-ahead log here. While there is none, the file is whole, and is read unlocked."""

    def read(self, partition: int, position: int = 0) -> Iterator[Run]:
        before = self._version()
        for run in super().read(partition, position):
            self._check_unchanged(before)
            yield run

    def _connect(self, access: str = "mode=ro") -> sqlite3.Connection:
        return super()._connect(access if self._version() is None else "immutable=1")

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        before = self._version()
        try:
            with super().connection() as db:
                yield db
        except Exception:
            self._check_unchanged(before)
            raise
        self._check_unchanged(before)

    def _version(self) -> int | None:
        """None while there is a write-ahead log, when SQLite's own locks keep a read consistent."""
        return None if Path(f"{self._file}-wal").exists() else self._file.stat().st_mtime_ns

    def _check_unchanged(self, before: int | None) -> None:
        """An unlocked read of a changing file may be torn, which must not be taken for tampering."""
        if before not in (None, self._file.stat().st_mtime_ns):
            raise LogUnavailable(f"{self._file} was written during a read without write access; try again")
