"""Holds spans on disk until their trace is whole, since children arrive before their parents."""

import logging
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

import msgspec

from stepseal.core.errors import InvalidInput, LogUnavailable, StepsealError
from stepseal.core.redaction import Redact
from stepseal.core.values import dumps
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.otlp.history import History
from stepseal.producers.otlp.mapping import Recall, TraceMemory, trace_steps, unread_steps
from stepseal.producers.otlp.redacting import redacted
from stepseal.producers.otlp.spans import Span
from stepseal.producers.publishers.outgoing import prepare

logger = logging.getLogger(__name__)

MEMORY = ":memory:"

_DEADLINE_TIMEOUTS = 10  # A trace that never goes quiet is released after this many timeouts.
_MAX_REMEMBERED = 200_000
_BATCH_TRACES = 100
_BATCH_BYTES = 64 * 2**20
_RECORDS_WAIT_S = 10  # Exporters send spans and log records apart, each every few seconds.
_STAGE_TRACE = """INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (writer, trace_id) DO UPDATE
    SET start_ns = min(start_ns, excluded.start_ns), rooted = max(rooted, excluded.rooted),
        due = min(excluded.due, CASE WHEN rooted THEN due ELSE deadline END)"""
Write = Callable[[str, list[Draft]], object]
"""Writes a writer's steps: all of them or, if it raises `InvalidInput`, none."""
_State = TypeVar("_State", TraceMemory, History)


class Staging:
    """Safe to share between threads. `path` None is a temporary file with no limit, for imports; or it is `MEMORY`.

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
        has_erased: Callable[[str], bool] = lambda _: False,
        redact: Redact | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._timeout_s, self._recall, self._clock = timeout_s, recall, clock
        self._redact, self._has_erased = redact, has_erased
        self._max_bytes = max_bytes if path else None
        self._lock, self._releasing = threading.Lock(), threading.Lock()
        if path and path != MEMORY:
            Path(path).touch(0o600)  # It holds prompts.
        self._db = sqlite3.connect(path or "", timeout=30, isolation_level=None, check_same_thread=False)
        self._db.executescript(_script("staging"))
        self._db.execute("PRAGMA synchronous = FULL" if path else "PRAGMA synchronous = OFF")

    def close(self) -> None:
        with self._releasing, self._lock:
            self._db.close()

    def adopt(self, path: Path) -> None:
        """Move here what version 0.1.0 staged. Its file stays, empty, since that version may still be running."""
        with self._lock, closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as old:
            old.executescript("PRAGMA secure_delete = ON; BEGIN IMMEDIATE")  # Nothing is added meanwhile.
            self._db.execute("ATTACH ? AS old", (str(path),))
            self._db.executescript(_script("adopt") + "DETACH old;")
            for table in ("spans", "traces", "outbox", "memory"):
                old.execute(f"DELETE FROM {table}")
            old.commit()
            self._db.execute("PRAGMA user_version = 0")  # What came may be older than an erasure.

    def add(self, spans: Iterable[Span], writer: str = "") -> None:
        """Durable on return. If it raises `LogUnavailable`, no span was taken: have the sender retry."""
        traces = defaultdict(list)
        for span in spans:
            traces[span.trace_id].append(redacted(span, self._redact))
        now = self._clock()
        deadline = now + _DEADLINE_TIMEOUTS * self._timeout_s
        with self._transaction() as db:
            if self._max_bytes and db.execute("SELECT bytes FROM held").fetchone()[0] >= self._max_bytes:
                raise LogUnavailable("too many spans are waiting to be written; try again later")
            if any(span.kind == "record" for members in traces.values() for span in members):
                db.execute("INSERT OR IGNORE INTO loggers VALUES (?)", (writer,))
            is_logger = db.execute("SELECT 1 FROM loggers WHERE writer = ?", (writer,)).fetchone()
            once_whole = now + min(_RECORDS_WAIT_S, self._timeout_s) if is_logger else 0
            for trace_id, members in traces.items():
                rows = [(writer, trace_id, span.span_id, dumps(span)) for span in members]
                db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?)", rows)
                whole = any(span.parent_id is None for span in members)
                whole = whole or self._remembered(writer, trace_id, TraceMemory).has_root
                due = once_whole if whole else now + self._timeout_s
                start_ns = min(span.start_ns for span in members)
                db.execute(_STAGE_TRACE, (writer, trace_id, start_ns, due, deadline, whole, now))

    def release(self, write: Write, *, everything: bool = False) -> int:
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
            with self._transaction() as db:
                db.executemany(
                    "REPLACE INTO failures VALUES (?, ?)", [(who, str(why)) for who, why in failures.items()]
                )
            if count:  # Or the write-ahead log would keep their text.
                with self._lock:
                    self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        for failure in failures.values():
            raise failure
        return count

    def drop_partial(self, trace_ids: Iterable[str]) -> int:
        """Forget these traces and those that have no root, and return how many they were."""
        with self._transaction() as db:
            count = db.execute("DELETE FROM traces WHERE NOT rooted").rowcount
            named = [(trace_id,) for trace_id in trace_ids]
            return count + db.executemany("DELETE FROM traces WHERE writer = '' AND trace_id = ?", named).rowcount

    def drain(self) -> Iterator[Draft]:
        """The steps of every trace, due or not, for a reader that can start again if it fails."""
        with self._transaction() as db:
            db.execute("UPDATE traces SET due = 0")  # So that they go in start order.
        while self._map_due(float("inf")):
            with self._transaction() as db:
                batches = db.execute("SELECT steps FROM outbox ORDER BY id").fetchall()
                db.execute("DELETE FROM outbox")
            for (steps,) in batches:
                yield from map(_acceptable, msgspec.json.decode(steps))

    def _hand_over(self, number: int, writer: str, write: Write) -> int:
        with self._transaction() as db:
            row = db.execute("SELECT steps FROM outbox WHERE id = ?", (number,)).fetchone()
        steps = msgspec.json.decode(row[0]) if row else []  # Another process may have been quicker.
        if steps:
            _write_each(write, writer, steps)
        with self._transaction() as db:
            db.execute("DELETE FROM failures WHERE writer = ?", (writer,))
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
                rows = db.execute("SELECT span FROM spans WHERE writer = ? AND trace_id = ?", key).fetchall()
                db.execute("DELETE FROM spans WHERE writer = ? AND trace_id = ?", key)
                db.execute("DELETE FROM traces WHERE writer = ? AND trace_id = ?", key)
                size += sum(len(span) for (span,) in rows)
                steps[writer] += self._map(writer, [msgspec.json.decode(span, type=Span) for (span,) in rows])
            batches = [(writer, self._clock(), dumps(each)) for writer, each in steps.items() if each]
            db.executemany("INSERT INTO outbox (writer, since, steps) VALUES (?, ?, ?)", batches)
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
        try:
            steps = trace_steps(spans, memory, history, self._recall)
        except StepsealError:  # From `recall`.
            raise
        except Exception as error:  # A fault of ours, which would otherwise stop every writer at this trace.
            logger.exception("the trace %s could not be read", trace_id)
            return unread_steps(spans, error)
        if not any(node.kind != "other" or node.session or node.labels for node in memory.nodes.values()):
            memory.nodes.clear()  # Ordinary traffic: only whether its root has come is worth keeping.
        memory.sessions.update(histories)
        if erased := set(filter(self._has_erased, memory.sessions)):  # Its history may repeat what was erased.
            memory.forget()
        states = [(writer, TraceMemory.__name__, trace_id, dumps(memory))]
        for session_id, each in histories.items():
            each.trim()
            if each.counts and session_id not in erased:
                states.append((writer, History.__name__, session_id, dumps(each)))
        self._db.executemany("REPLACE INTO memory (writer, kind, name, state) VALUES (?, ?, ?, ?)", states)
        return steps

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
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:  # The second once it is closed.
            raise LogUnavailable(f"spans can't be staged: {error}") from error


def _script(name: str) -> str:
    return files(__package__).joinpath(f"sql/{name}.sql").read_text("utf-8")


def _write_each(write: Write, writer: str, steps: list[Draft]) -> None:
    """A step that the ledger refuses would block its writer for good. Find it, and record that it was left out."""
    try:
        write(writer, steps)
    except InvalidInput as error:
        if len(steps) == 1:
            write(writer, [_left_out(steps[0], error)])
        else:
            _write_each(write, writer, steps[: len(steps) // 2])
            _write_each(write, writer, steps[len(steps) // 2 :])


def _acceptable(step: Draft) -> Draft:
    try:
        prepare(step)
    except InvalidInput as error:
        return _left_out(step, error)
    return step


def _left_out(step: Draft, error: InvalidInput) -> Draft:
    reason = f"a {step['step_type']} step could not be recorded: {error}"
    kept = {name: step[name] for name in ("session_id", "agent_id", "created_at", "idempotency_key")}
    ids = {name: step["metadata"][name] for name in ("trace_id", "span_id", "mapping") if name in step["metadata"]}
    return kept | {"step_type": "error", "content": reason, "error": reason, "metadata": ids}
