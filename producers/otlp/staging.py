"""Holds spans on disk until their trace is whole, since children arrive before their parents."""

import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

import msgspec

from stepseal.core.errors import InvalidInput, LogUnavailable
from stepseal.core.values import dumps
from stepseal.producers.importers.messages import Draft
from stepseal.producers.otlp.history import History
from stepseal.producers.otlp.mapping import Recall, TraceMemory, trace_steps
from stepseal.producers.otlp.spans import Span
from stepseal.producers.publishers.outgoing import prepare

_DEADLINE_TIMEOUTS = 10  # A trace that never goes quiet is released after this many timeouts.
_MAX_REMEMBERED = 200_000
_BATCH_TRACES = 100
_BATCH_BYTES = 64 * 2**20
_STAGE_TRACE = """INSERT INTO traces VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET start_ns = min(start_ns, excluded.start_ns), due = iif(due = 0, 0, min(excluded.due, deadline))"""
_State = TypeVar("_State", TraceMemory, History)


class Staging:
    """Safe to share between threads. `path` None is a temporary file with no limit, for imports.

    A trace is due when its root has arrived, or `timeout_s` after its latest span. Spans of different
    writers never affect each other, whatever ids they claim.
    """

    def __init__(
        self,
        path: str | Path | None,
        *,
        timeout_s: float = 120,
        max_bytes: int = 2**30,
        recall: Recall | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._timeout_s, self._recall, self._clock = timeout_s, recall, clock
        self._max_bytes = max_bytes if path else None
        self._lock, self._releasing = threading.Lock(), threading.Lock()
        if path:
            Path(path).touch(0o600)  # It holds prompts.
        self._db = sqlite3.connect(path or "", timeout=30, isolation_level=None, check_same_thread=False)
        self._db.executescript(files(__package__).joinpath("sql/staging.sql").read_text("utf-8"))
        self._db.execute("PRAGMA synchronous = FULL" if path else "PRAGMA synchronous = OFF")

    def close(self) -> None:
        with self._releasing, self._lock:
            self._db.close()

    def add(self, spans: Iterable[Span], writer: str = "") -> None:
        """Durable on return. If it raises `LogUnavailable`, no span was taken: have the sender retry."""
        traces = defaultdict(list)
        for span in spans:
            traces[span.trace_id].append(span)
        now = self._clock()
        deadline = now + _DEADLINE_TIMEOUTS * self._timeout_s
        with self._transaction() as db:
            if self._max_bytes and db.execute("SELECT bytes FROM held").fetchone()[0] >= self._max_bytes:
                raise LogUnavailable("too many spans are waiting to be written; try again later")
            for trace_id, members in traces.items():
                rows = [(writer, trace_id, span.span_id, dumps(span)) for span in members]
                db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?)", rows)
                whole = any(span.parent_id is None for span in members)
                whole = whole or self._remembered(writer, trace_id, TraceMemory).has_root
                due = 0 if whole else now + self._timeout_s
                db.execute(_STAGE_TRACE, (writer, trace_id, min(span.start_ns for span in members), due, deadline))

    def release(self, write: Callable[[str, list[Draft]], object], *, everything: bool = False) -> int:
        """Hand each writer's steps of the traces that are due to `write`, and return how many they were.

        Steps are forgotten only when `write` has returned. If it raises, that writer's steps stay, in
        order; the other writers are served, and then the error is raised.
        """
        failures: dict[str, Exception] = {}
        count = 0
        with self._releasing:
            until = float("inf") if everything else self._clock()
            more = True
            while more:
                more = self._map_due(until)
                with self._transaction() as db:
                    waiting = db.execute("SELECT id, writer FROM outbox ORDER BY id").fetchall()
                for number, writer in waiting:
                    if writer not in failures:
                        try:
                            count += self._hand_over(number, writer, write)
                        except Exception as error:
                            failures[writer] = error
        for failure in failures.values():
            raise failure
        return count

    def drop_partial(self, trace_ids: Iterable[str]) -> int:
        """Forget these traces and those that have no root, and return how many they were."""
        with self._transaction() as db:
            count = db.execute("DELETE FROM traces WHERE due > 0").rowcount
            named = [(trace_id,) for trace_id in trace_ids]
            return count + db.executemany("DELETE FROM traces WHERE writer = '' AND trace_id = ?", named).rowcount

    def drain(self) -> Iterator[Draft]:
        """The steps of every trace, due or not, for a reader that can start again if it fails."""
        with self._transaction() as db:
            db.execute("UPDATE traces SET due = 0")  # So that they go in start order.
        while self._map_due(float("inf")):
            with self._transaction() as db:
                batches = db.execute("DELETE FROM outbox RETURNING steps").fetchall()
            for (steps,) in batches:
                yield from msgspec.json.decode(steps)

    def _hand_over(self, number: int, writer: str, write: Callable[[str, list[Draft]], object]) -> int:
        with self._transaction() as db:
            row = db.execute("SELECT steps FROM outbox WHERE id = ?", (number,)).fetchone()
        steps = msgspec.json.decode(row[0]) if row else []  # Another process may have been quicker.
        if steps:
            write(writer, steps)
        with self._transaction() as db:
            db.execute("DELETE FROM outbox WHERE id = ?", (number,))
        return len(steps)

    def _map_due(self, until: float) -> bool:
        """Move some due traces to the outbox, and say whether there were any."""
        steps: dict[str, list[Draft]] = defaultdict(list)
        with self._transaction() as db:
            if self._max_bytes and db.execute("SELECT bytes FROM held").fetchone()[0] >= self._max_bytes:
                until = float("inf")  # Full: the roots that would free it can't get in.
            select = "SELECT writer, trace_id FROM traces WHERE due <= ? ORDER BY due, start_ns LIMIT ?"
            due = db.execute(select, (until, _BATCH_TRACES)).fetchall()
            size = 0
            for writer, trace_id in due:
                if size >= _BATCH_BYTES:
                    break
                key = (writer, trace_id)
                rows = db.execute("DELETE FROM spans WHERE writer = ? AND trace_id = ? RETURNING span", key).fetchall()
                db.execute("DELETE FROM traces WHERE writer = ? AND trace_id = ?", key)
                size += sum(len(span) for (span,) in rows)
                steps[writer] += self._map(writer, [msgspec.json.decode(span, type=Span) for (span,) in rows])
            batches = [(writer, dumps(each)) for writer, each in steps.items() if each]
            db.executemany("INSERT INTO outbox (writer, steps) VALUES (?, ?)", batches)
            db.execute("DELETE FROM memory WHERE id <= (SELECT max(id) FROM memory) - ?", (_MAX_REMEMBERED,))
        return bool(due)

    def _map(self, writer: str, spans: list[Span]) -> list[Draft]:
        histories: dict[str, History] = {}

        def history(session_id: str) -> History:
            if session_id not in histories:
                histories[session_id] = self._remembered(writer, session_id, History)
            return histories[session_id]

        trace_id = spans[0].trace_id
        memory = self._remembered(writer, trace_id, TraceMemory)
        steps = trace_steps(spans, memory, history, self._recall)
        if not any(node.kind != "other" or node.session or node.labels for node in memory.nodes.values()):
            memory.nodes.clear()  # Ordinary traffic: only whether its root has come is worth keeping.
        states = [(writer, TraceMemory.__name__, trace_id, dumps(memory))]
        for session_id, each in histories.items():
            each.trim()
            if each.counts:
                states.append((writer, History.__name__, session_id, dumps(each)))
        self._db.executemany("REPLACE INTO memory (writer, kind, name, state) VALUES (?, ?, ?, ?)", states)
        return [_acceptable(step) for step in steps]

    def _remembered(self, writer: str, name: str, kind: type[_State]) -> _State:
        select = "SELECT state FROM memory WHERE writer = ? AND kind = ? AND name = ?"
        row = self._db.execute(select, (writer, kind.__name__, name)).fetchone()
        return msgspec.json.decode(row[0], type=kind) if row else kind()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield self._db
        except sqlite3.OperationalError as error:
            raise LogUnavailable(f"spans can't be staged: {error}") from error


def _acceptable(step: Draft) -> Draft:
    """A step that the ledger would refuse would block its writer for good. Record that it was left out."""
    try:
        prepare(step)
    except InvalidInput as error:
        reason = f"a {step['step_type']} step could not be recorded: {error}"
        kept = {name: step[name] for name in ("session_id", "agent_id", "created_at", "idempotency_key")}
        ids = {name: step["metadata"][name] for name in ("trace_id", "span_id")}
        return kept | {"step_type": "error", "content": reason, "error": reason, "metadata": ids}
    return step
