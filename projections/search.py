"""Search by words: the index ranks steps, and each is then read through the `steps` view and checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from stepseal.projections import words
from stepseal.projections.filters import Filters, statement
from stepseal.projections.postings import Postings, listed_as
from stepseal.projections.query import fetch
from stepseal.projections.word_index import PARTITION_SHIFT, Piece

KEY = f"(partition::BIGINT << {PARTITION_SHIFT}) + entry_index"

_SHOWN = "session_id, step_number, agent_id, step_type, stage, created_at, audit_id, content"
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
    files = [Postings(path) for path in paths]
    if not (postings := _postings(files, clauses)):
        return []
    steps, total, scope = sum(each.steps for each in pieces), sum(each.words for each in pieces), "true"
    # A reader who is shown only some entries gets scores from those alone, or a score would tell of the rest.
    if filters or db.execute("SELECT count(*) FROM entries").fetchall()[0][0] != sum(each.entries for each in pieces):
        where, values = filters.where(db)
        db.execute(f"CREATE TEMP TABLE scope AS SELECT {KEY} AS key FROM steps WHERE {where}", values)
        scope = "key IN (FROM scope)"
        db.register("indexed", pa.concat_tables(file.steps.select(["key", "length"]) for file in files))
        steps, total = db.execute(f"SELECT count(*), sum(length) FROM indexed WHERE {scope}").fetchall()[0]
    if not total:
        return []

    db.register("postings", pa.concat_tables(postings))
    required = [number for number, clause in enumerate(clauses) if clause.required]
    values = {"required": required, "steps": steps, "average_words": total / steps}
    needed, seen = page["offset"] + page["limit"], 0
    found: list[dict[str, Any]] = []
    ranked: list[tuple[int, int, float]] = []
    more = True
    while len(found) < needed:
        if more and not ranked:
            count = min(needed + _SPARE + 8 * seen, 2**53)
            ranked = db.execute(statement("ranking", scope), values | {"limit": count, "offset": seen}).fetchall()
            more = len(ranked) == count
        if not ranked:
            break
        count = min(_MAX_READ, needed - len(found) + 2 * (seen - len(found)))
        batch, ranked, seen = ranked[:count], ranked[count:], seen + len(ranked[:count])
        found += read_hits(db, [_hit(files, *each) for each in batch], clauses)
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


def _postings(files: Sequence[Postings], clauses: Sequence[words.Clause]) -> list[pa.Table]:
    """The steps that hold each word of each clause. A step's `place` is its file's number, and its row there."""
    tables = []
    for number, file in enumerate(files):
        found = dict(file.find({listed_as(word) for clause in clauses for word in clause.words}))
        for clause_number, clause in enumerate(clauses):
            listed = [listed_as(word) for word in clause.words]
            for at, word in enumerate(listed if found.keys() >= set(listed) else ()):
                rows = found[word].append_column("place", pc.add(found[word]["step"], pa.scalar(number << 32)))
                for name, value in {"clause": clause_number, "size": len(listed), "shift": at % 32}.items():
                    rows = rows.append_column(name, pa.repeat(pa.scalar(value, pa.int8()), len(rows)))
                tables.append(rows)
    return tables


def _hit(files: Sequence[Postings], key: int, place: int, score: float) -> Hit:
    """Segments are sorted by session, so knowing it saves reading nearly all of them."""
    number, row = divmod(place, 2**32)
    return Hit(key, files[number].steps["session_id"][row].as_py(), score)


def _marks(values: Sequence[Any]) -> str:
    return ", ".join("?" * len(values))
