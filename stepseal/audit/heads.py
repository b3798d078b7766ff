"""Session heads for a verification, in bounded memory."""

import sqlite3

_IN_MEMORY = 250_000


class Heads:
    """A session's length and last hash. Spills to a temporary database, which SQLite removes."""

    def __init__(self) -> None:
        self.recent: dict[str, tuple[int, str]] = {}
        self._db: sqlite3.Connection | None = None

    def older(self, session_id: str) -> tuple[int, str] | None:
        """For a session that is not in `recent`."""
        if self._db is None:
            return None
        query = "SELECT length, hash FROM heads WHERE session = ?"
        row: tuple[int, str] | None = self._db.execute(query, (session_id.encode(),)).fetchone()
        return row

    def spill_if_full(self) -> None:
        if len(self.recent) < _IN_MEMORY:
            return
        if self._db is None:
            self._db = sqlite3.connect("")
            self._db.execute("PRAGMA cache_size = -65536")
            self._db.execute("CREATE TABLE heads (session BLOB PRIMARY KEY, length, hash) WITHOUT ROWID")
        rows = ((session_id.encode(), *head) for session_id, head in sorted(self.recent.items()))
        self._db.executemany("REPLACE INTO heads VALUES (?, ?, ?)", rows)
        self._db.commit()
        self.recent.clear()

    def close(self) -> None:
        if self._db:
            self._db.close()
