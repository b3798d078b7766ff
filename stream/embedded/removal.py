"""Removing erased bodies from the embedded log's file."""

import sqlite3
from collections.abc import Sequence

from stepseal.core.entry import parse_header
from stepseal.core.erasure import Erasures
from stepseal.core.errors import LogUnavailable
from stepseal.stream.embedded.log import EmbeddedLog
from stepseal.stream.removal import Pending, scrub, scrubbed

_BATCH_ENTRIES = 4096  # Writers wait for one batch at most.
_STORED = "SELECT entry_index, CAST(header AS BLOB) FROM entries WHERE entry_index BETWEEN ? AND ? AND length(body) > 0"
_GUARD = "SELECT name, sql FROM sqlite_master WHERE name = 'entries_refuse_delete'"


class EmbeddedRemoval:
    def __init__(self, log: EmbeddedLog) -> None:
        self._log = log

    def prepare(self) -> None:
        """Format 1 may have left copies of rows in the file's unused space. An old writer halts by itself."""
        with self._log.connection() as db:
            db.executescript("PRAGMA secure_delete = ON; PRAGMA auto_vacuum = INCREMENTAL; VACUUM")

    def remove(self, erasures: Sequence[Erasures]) -> Pending:
        with self._log.connection() as db:
            if not (due := erasures[0].since(scrubbed(db))).records:
                return {}
            db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = FULL")
            rows: list[tuple[int, bytes]] = []
            for start, end in due.ranges:
                for first in range(start, end, _BATCH_ENTRIES):
                    found = db.execute(_STORED, (first, min(first + _BATCH_ENTRIES, end) - 1)).fetchall()
                    rows += [row for row in found if due.covering(parse_header(row[1]))]
                    if len(rows) >= _BATCH_ENTRIES:
                        _blank(db, rows)
                        rows = []
            _blank(db, rows)
            try:
                scrub(db, len(erasures[0].records), rewrite=False)
            except LogUnavailable as error:
                return {each.number: str(error) for each in due.records}
        return {}


def _blank(db: sqlite3.Connection, rows: list[tuple[int, bytes]]) -> None:
    """Rows are deleted and put back, since updating them would leave their pages nearly empty but in use."""
    db.execute("BEGIN IMMEDIATE")
    guards = db.execute(_GUARD).fetchall()
    for name, _ in guards:
        db.execute(f"DROP TRIGGER {name}")
    db.executemany("DELETE FROM entries WHERE entry_index = ?", [row[:1] for row in rows])
    db.executemany("INSERT INTO entries VALUES (?, ?, x'')", rows)
    for _, sql in guards:
        db.execute(sql)
    db.execute("COMMIT")
    db.executescript("PRAGMA incremental_vacuum")
