"""What an erasure needs of a log. The embedded log and Kafka both keep this contract."""

import sqlite3
from collections.abc import Sequence
from typing import Protocol

from stepseal.core.erasure import Erasures
from stepseal.core.errors import LogUnavailable

Pending = dict[int, str]
"""By an erasure's number, why its content is still in a store. One that is not listed is done."""


def scrubbed(db: sqlite3.Connection) -> int:
    """The mark of the last `scrub`."""
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def scrub(db: sqlite3.Connection, mark: int, rewrite: bool = True) -> None:
    """Get deleted rows out of an SQLite file, and keep `mark` to say how far that reaches.

    A file that has always been written with `secure_delete` needs no `rewrite`.
    """
    if rewrite:
        db.execute("VACUUM")
    if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise LogUnavailable("a reader is holding back the write-ahead log; try again")
    db.execute(f"PRAGMA user_version = {mark}")


class Removal(Protocol):
    def prepare(self) -> None:
        """Before an upgrade to format 2. Raises while a writer runs that knows only format 1."""

    def remove(self, erasures: Sequence[Erasures]) -> Pending:
        """Remove what can be removed now, given each partition's erasures that are under a checkpoint."""
