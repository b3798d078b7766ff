"""The sequencer's memory on disk: session heads, seen ids and the tip. A cache of the ledger."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any
from zlib import crc32

import msgspec

from stepseal.core.control import Keyring
from stepseal.core.errors import IntegrityError
from stepseal.core.merkle import Frontier
from stepseal.stream.log import Run
from stepseal.stream.sequencer import Changes, Head, SeenKey, recall
from stepseal.stream.tip import Tip, follow

_TABLES = {
    "cached_tip": "(id INTEGER PRIMARY KEY, saved BLOB, crc INTEGER)",
    "cached_heads": "(first INTEGER PRIMARY KEY, session BLOB UNIQUE, length INTEGER, hash TEXT, crc INTEGER)",
    "cached_ids": "(first INTEGER, id INTEGER, fingerprint INTEGER, PRIMARY KEY (first, id)) WITHOUT ROWID",
}
# Each statement handles many rows and returns one, because the sqlite3 module gives up the GIL
# for every row, and getting it back from a busy thread takes milliseconds.
_FIND_HEADS = """SELECT json_group_array(json_array(v.column1, json_array(h.first, h.length, h.hash)))
    FROM (VALUES {}) v CROSS JOIN cached_heads h ON h.session = v.column2"""
_FIND_IDS = """SELECT json_group_array(json_array(s.first, s.id, s.fingerprint))
    FROM (VALUES {}) v CROSS JOIN cached_ids s ON s.first = v.column1 AND s.id = v.column2"""
_PUT_HEADS = """INSERT INTO cached_heads VALUES {} ON CONFLICT (first)
    DO UPDATE SET length = excluded.length, hash = excluded.hash, crc = excluded.crc"""
_PUT_IDS = "INSERT OR REPLACE INTO cached_ids VALUES {}"
_PRIME = 2**31 - 1

_decode_heads = msgspec.json.Decoder(list[tuple[int, Head]]).decode


class Saved(msgspec.Struct):
    """The tip as of a checkpoint, with totals that the other tables must add up to."""

    position: int = 0
    note: str = ""
    size: int = 0
    peaks: list[bytes] = []
    records: list[tuple[int, bytes]] = []
    next_offset: int = 0
    steps: int = 0
    id_sum: int = 0


class SequencerState:
    """The caller owns the connection and its transactions."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.saved = Saved()

    def load(self, partition: int, genesis: Keyring) -> Tip:
        """The saved tip; an empty one if nothing usable is saved."""
        for name, columns in _TABLES.items():
            self._db.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
        row = self._db.execute("SELECT CAST(saved AS BLOB), crc FROM cached_tip").fetchone()
        if row and crc32(row[0]) == row[1]:
            try:
                saved = self.saved = msgspec.msgpack.decode(row[0], type=Saved)
                keyring = Keyring.from_records(saved.records)
                tip = Tip(partition, keyring, Frontier(saved.size, saved.peaks), saved.next_offset)
                tip.check(saved.note)  # Or whoever can edit this cache could get a forged tree signed.
                if keyring.ledger == genesis.ledger:
                    return tip
            except (msgspec.DecodeError, IntegrityError):
                pass
        self.clear()
        return Tip(partition, genesis, Frontier())

    def clear(self) -> None:
        for name, columns in _TABLES.items():
            self._db.execute(f"DROP TABLE IF EXISTS {name}")
            self._db.execute(f"CREATE TABLE {name} {columns}")
        self.saved = Saved()

    def is_sound(self) -> bool:
        """Whether every row is as written. A wrong head would fork a chain, and a lost id double a step."""
        self._db.create_function("head_crc", 4, _head_crc)
        heads = self._db.execute(
            "SELECT total(length), total(crc IS NOT head_crc(first, session, length, hash)) FROM cached_heads"
        ).fetchone()
        (id_sum,) = self._db.execute(
            "SELECT coalesce(sum(first % ?1 + id % ?1 + fingerprint % ?1), 0) % ?1 FROM cached_ids", [_PRIME]
        ).fetchone()
        (pages,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
        return bool(pages == "ok" and heads == (self.saved.steps, 0) and id_sum == self.saved.id_sum)

    def heads(self, session_ids: Collection[str]) -> dict[str, Head]:
        ids = list(session_ids)
        values = [value for number, each in enumerate(ids) for value in (number, each.encode())]
        found = self._in_bulk(_FIND_HEADS, 2, values)
        return {ids[number]: head for (text,) in found for number, head in _decode_heads(text)}

    def fingerprints(self, keys: Collection[SeenKey]) -> dict[SeenKey, int]:
        found = self._in_bulk(_FIND_IDS, 2, [value for key in keys for value in key])
        return {(first, id): each for (text,) in found for first, id, each in msgspec.json.decode(text)}

    def apply(self, changes: Changes) -> None:
        heads: list[Any] = []
        for session_id, head in changes.heads.items():
            row = (head.first, session_id.encode(), head.length, head.hash)
            heads += (*row, _head_crc(*row))
        ids = [value for (first, id), each in changes.seen.items() for value in (first, id, each)]
        self._in_bulk(_PUT_HEADS, 5, heads)
        self._in_bulk(_PUT_IDS, 3, ids)
        self.saved.steps += changes.steps
        self.saved.id_sum = (self.saved.id_sum + sum(ids)) % _PRIME

    def save(self, tip: Tip, note: str, position: int) -> None:
        """Record that everything applied so far is what `note` signs."""
        saved = self.saved
        saved.position, saved.note, saved.next_offset = position, note, tip.next_offset
        saved.size, saved.peaks, saved.records = tip.size, tip.frontier.peaks, list(tip.keyring.records)
        data = msgspec.msgpack.encode(saved)
        self._db.execute("REPLACE INTO cached_tip VALUES (0, ?, ?)", (data, crc32(data)))

    def absorb(self, tip: Tip, run: Run) -> Tip:
        """Learn a signed run of the ledger."""
        assert run.note is not None
        followed = follow(tip, run.entries)
        followed.tip.check(run.note)
        self.apply(recall(followed, run.entries, self))
        self.save(followed.tip, run.note, run.position)
        return followed.tip

    def _in_bulk(self, sql: str, width: int, values: Sequence[Any]) -> list[Any]:
        return [self._db.execute(*chunk).fetchone() for chunk in chunked(sql, width, values)]


def chunked(sql: str, width: int, values: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    """Statements that cover rows of `width` values. Few distinct lengths, so that they stay compiled."""
    start = 0
    for rows in (256, 32, 4, 1):
        while len(values) - start >= rows * width:
            yield _with_rows(sql, width, rows), values[start : start + rows * width]
            start += rows * width


@cache
def _with_rows(sql: str, width: int, rows: int) -> str:
    return sql.format(",".join(["(" + ",".join("?" * width) + ")"] * rows))


def _head_crc(first: int, session: bytes, length: int, hash: str) -> int:
    return crc32(session, crc32(f"{first}/{length}/{hash}".encode()))
