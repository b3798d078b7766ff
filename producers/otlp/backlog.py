"""Where a server's acknowledged spans wait, and how many do. Needs no running server."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path, user_data_path

from stepseal.core.errors import LogUnavailable
from stepseal.settings import Settings

_BACKLOG = """SELECT (SELECT count(*) FROM spans), (SELECT bytes FROM held),
    (SELECT min(since) FROM outbox), (SELECT min(reason) FROM failures)"""


class Backlog(NamedTuple):
    spans: int = 0
    """Those that wait for the rest of their trace."""
    bytes: int = 0
    stuck_s: float = 0
    """How long the oldest steps that are ready have waited to be written."""
    reason: str | None = None
    """Why they could not be, if a write has failed."""


def staging_file(settings: Settings, embedded: Path | None, ledger_id: str) -> Path:
    """`embedded` is the folder of an embedded ledger."""
    folder = settings.staging or (embedded or user_data_path("stepseal") / ledger_id) / "spans"
    return folder / f"staged-{ledger_id[:8]}.sqlite"


def earlier_files(settings: Settings, embedded: Path | None, ledger_id: str) -> list[Path]:
    """Those of version 0.1.0, which kept them with state that can be deleted."""
    folders = {settings.state, (embedded or user_cache_path("stepseal") / ledger_id) / "state"}
    return [path for folder in folders if folder and (path := folder / f"otlp-{ledger_id[:8]}.sqlite").exists()]


def backlog(path: Path) -> Backlog | None:
    """None if no server has used this file."""
    if not path.exists():
        return None
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=5)) as db:
            spans, size, since, reason = db.execute(_BACKLOG).fetchone()
    except sqlite3.Error as error:
        raise LogUnavailable(f"can't read the staged spans in {path}: {error}") from error
    return Backlog(spans, size, max(time.time() - since, 0) if since else 0, reason)
