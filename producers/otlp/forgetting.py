"""Removing from a server's staging file what erased steps left in it."""

import sqlite3
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

import msgspec

from stepseal.core.ids import keyed_step_id
from stepseal.core.values import dumps
from stepseal.producers.otlp.history import History
from stepseal.producers.otlp.narrator import TraceMemory
from stepseal.stream.removal import scrub, scrubbed

ErasedIds = Callable[[Collection[str]], dict[str, set[str]]]
"""Those of some sessions that have erased steps, each with the ids of those steps."""

_OLDEST = "SELECT min(since) FROM (SELECT since FROM traces UNION ALL SELECT since FROM outbox)"


def forget_spans(path: Path, erasures: int, erased_ids: ErasedIds) -> None:
    """For a file of this version or of 0.1.0. A server may be using it."""
    with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
        if scrubbed(db) >= erasures:
            return
        db.execute("BEGIN IMMEDIATE")
        rows = db.execute("SELECT id, kind, name, state FROM memory").fetchall()
        histories = {number: name for number, kind, name, _ in rows if kind == History.__name__}
        traces = {
            number: (name, msgspec.json.decode(state, type=TraceMemory))
            for number, _, name, state in rows
            if number not in histories
        }
        batches = {number: msgspec.json.decode(steps) for number, steps in db.execute("SELECT id, steps FROM outbox")}
        erased = erased_ids(
            {*histories.values(), *(step["session_id"] for steps in batches.values() for step in steps)}.union(
                *(memory.sessions for _, memory in traces.values())
            )
        )
        db.executemany("DELETE FROM memory WHERE id = ?", [(n,) for n, name in histories.items() if name in erased])
        for number, (_, memory) in traces.items():
            # Version 0.1.0 did not note a trace's sessions.
            if (erased.keys() & memory.sessions or not memory.sessions) and memory.forget():
                db.execute("UPDATE memory SET state = ? WHERE id = ?", (dumps(memory), number))
        for number, steps in batches.items():  # A server may have died after it wrote them.
            kept = [
                step
                for step in steps
                if (session := step["session_id"]) not in erased
                or not (
                    step["metadata"].get("resent") or keyed_step_id(session, step["idempotency_key"]) in erased[session]
                )
            ]
            if len(kept) < len(steps):  # Deleted and put back, for the triggers that count the bytes.
                row = db.execute("SELECT * FROM outbox WHERE id = ?", (number,)).fetchone()
                db.execute("DELETE FROM outbox WHERE id = ?", (number,))
                if kept:
                    db.execute(f"INSERT INTO outbox VALUES (?{', ?' * (len(row) - 1)})", (*row[:-1], dumps(kept)))
        db.execute("COMMIT")
        scrub(db, erasures)


def waiting_since(path: Path, is_earlier: bool) -> float | None:
    """When the oldest of what is not yet in the ledger came. Version 0.1.0 did not note that."""
    with closing(sqlite3.connect(path, timeout=60)) as db:
        query = "SELECT 0 FROM traces UNION SELECT 0 FROM outbox" if is_earlier else _OLDEST
        return next((since for (since,) in db.execute(query)), None)
