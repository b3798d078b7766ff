"""Search by words: the index ranks steps, and each is then read through the `steps` view and checked."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection

from stepseal.core.errors import ProjectionAltered
from stepseal.projections import words
from stepseal.projections.filters import Filters, statement
from stepseal.projections.query import fetch
from stepseal.projections.word_index import PARTITION_SHIFT, Piece

KEY = f"(partition::BIGINT << {PARTITION_SHIFT}) + entry_index"

_SHOWN = "session_id, step_number, agent_id, step_type, stage, created_at, audit_id, content"
_INDEX = "read_parquet($files, hive_partitioning = false)"
_SPARE = 200  # Candidates ranked beyond those needed, in case the check refuses some.
_MAX_READ = 2000


class Hit(NamedTuple):
    key: int
    session_id: str
    score: float


def search(
    db: DuckDBPyConnection,
    paths: Sequence[Path],
    pieces: Sequence[Piece],
    clauses: Sequence[words.Clause],
    filters: Filters,
    page: dict[str, int],
) -> list[dict[str, Any]]:
    if not paths:
        return []
    files = [glob.escape(str(path)) for path in paths]
    steps, total, scope = sum(each.steps for each in pieces), sum(each.words for each in pieces), "true"
    # A reader who is shown only some entries gets scores from those alone, or a score would tell of the rest.
    (entries,) = db.execute("SELECT count(*) FROM entries").fetchall()[0]
    if filters or entries != _entries(pieces):
        where, values = filters.where(db)
        db.execute(f"CREATE TEMP TABLE scope AS SELECT {KEY} AS key FROM steps WHERE {where}", values)
        scope = "key IN (FROM scope)"
        with _index_errors():
            sizes = f"SELECT count(*), sum(length) FROM {_INDEX} WHERE word = '' AND {scope}"
            steps, total = db.execute(sizes, {"files": files}).fetchall()[0]
    if not total:
        return []

    terms = [
        {"clause": number, "word": word, "shift": at % 32, "size": len(clause.words)}
        for number, clause in enumerate(clauses)
        for at, word in enumerate(clause.words)
    ]
    required = [number for number, clause in enumerate(clauses) if clause.required]
    values = {"files": files, "terms": terms, "required": required, "steps": steps, "average_words": total / steps}
    needed, seen = page["offset"] + page["limit"], 0
    found: list[dict[str, Any]] = []
    ranked: list[tuple[int, float]] = []
    more = True
    while len(found) < needed:
        if more and not ranked:
            count = min(needed + _SPARE + 8 * seen, 2**53)
            with _index_errors():
                ranked = db.execute(statement("ranking", scope), values | {"limit": count, "offset": seen}).fetchall()
            more = len(ranked) == count
        if not ranked:
            break
        count = min(_MAX_READ, needed - len(found) + 2 * (seen - len(found)))
        batch, ranked, seen = ranked[:count], ranked[count:], seen + len(ranked[:count])
        found += read_hits(db, _located(db, files, batch), clauses)
    return found[page["offset"] : needed]


def read_hits(
    db: DuckDBPyConnection, hits: Sequence[Hit], clauses: Sequence[words.Clause] = ()
) -> list[dict[str, Any]]:
    """The hits that the view shows and whose text does answer the query, in the order given."""
    if not hits:
        return []
    sessions = list({hit.session_id for hit in hits})
    indexes = [hit.key % (1 << PARTITION_SHIFT) for hit in hits]
    result = db.execute(
        f"SELECT {_SHOWN}, content_is_json, reasoning, {KEY} AS key FROM steps "
        f"WHERE session_id IN ({_marks(sessions)}) AND entry_index IN ({_marks(indexes)})",
        [*sessions, *indexes],
    )
    rows = {row.pop("key"): row for row in fetch(result)}
    found = []
    for hit in hits:
        if row := rows.pop(hit.key, None):
            text = words.searched_text(row["content"], row.pop("content_is_json"), row.pop("reasoning"))
            if shown := words.snippet(text, clauses):
                found.append(row | {"score": hit.score} | shown)
    return found


def _located(db: DuckDBPyConnection, files: list[str], ranked: list[tuple[int, float]]) -> list[Hit]:
    """Segments are sorted by session, so knowing it saves reading nearly all of them."""
    keys = [key for key, _ in ranked]
    sql = f"SELECT key, session_id FROM {_INDEX.replace('$files', '?')} WHERE word = '' AND key IN ({_marks(keys)})"
    with _index_errors():
        sessions = dict(db.execute(sql, [files, *keys]).fetchall())
    return [Hit(key, sessions.get(key, ""), score) for key, score in ranked]


def _entries(pieces: Sequence[Piece]) -> int:
    return sum(piece.entries for piece in pieces)


def _marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))


@contextmanager
def _index_errors() -> Iterator[None]:
    try:
        yield
    except (duckdb.InterruptException, duckdb.OutOfMemoryException):
        raise
    except duckdb.Error as error:
        raise ProjectionAltered(f"the word index can't be read ({str(error).splitlines()[0]})") from None
