"""Where the text of the chosen entries also stands: in other steps, and in queries that the access log recorded."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import jiter
from duckdb import DuckDBPyConnection

from stepseal.core.ids import audit_id
from stepseal.core.results.retention import Repeat

MAX_LISTED = 100
_MAX_TEXTS = 200  # Looked for in one pass over the ledger.
_MAX_READ_CHARS = 2**24
_CONTENT = ("content", "input", "output", "context", "error", "reasoning", "facts")
# Without what JSON escapes, so that it reads the same in a text column and in a JSON one.
_PHRASE = re.compile(r'[^"\\\x00-\x1f]{12,200}')
_WORD = re.compile(r"\w[\w@.+-]{4,198}\w")
_DISTINCTIVE = re.compile(r"[\d@]")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_BODIES = (
    "SELECT body FROM entries SEMI JOIN chosen USING (partition, entry_index) "
    "WHERE session_id IN (SELECT session_id FROM chosen)"
)
_STAYING = (
    "FROM texts ANTI JOIN chosen USING (partition, entry_index) "
    "WHERE NOT starts_with(session_id, 'stepseal:access:') AND regexp_matches(text, $pattern)"
)
_QUERIES = (
    "SELECT partition, entry_index, metadata ->> '$.target' FROM erasable "
    "WHERE kind = 'step' AND starts_with(session_id, 'stepseal:access:') AND name = 'sql'"
)


class Traces:
    """`ids` stay in the ledger anyway, so finding them tells nothing."""

    def __init__(self, db: DuckDBPyConnection, ids: Collection[str]) -> None:
        self._db, self._ids = db, {each.lower() for each in ids}
        self._texts: dict[str, None] = {}
        self._metadata_words: dict[str, None] = {}
        self.unsalted = read = 0
        db.execute(_BODIES)
        for batch in iter(lambda: db.fetchmany(64), []):
            for (body,) in batch:
                self.unsalted += b'"salt"' not in body
                if (read := read + len(body)) - len(body) < _MAX_READ_CHARS:
                    content, metadata = _parts_of(body)
                    self._texts |= dict.fromkeys(_leaves(content))
                    self._metadata_words |= dict.fromkeys(_WORD.findall(" ".join(_leaves(metadata))))

    def repeats(self) -> tuple[int, list[Repeat]]:
        """The steps that stay, and share a sentence, a number or an address with one that goes."""
        words = [word for text in self._texts for word in _WORD.findall(text) if _DISTINCTIVE.search(word)]
        words += [word for word in self._metadata_words if "@" in word]  # Most of the rest, every step repeats.
        phrases = [phrase.strip() for text in self._texts for phrase in _PHRASE.findall(text)]
        wanted = [each for each in dict.fromkeys(words + phrases) if len(each) > 5 and each.lower() not in self._ids]
        if not wanted:
            return 0, []
        rows = self._db.execute(
            f"SELECT count(*) OVER (), session_id, step_id, step_number {_STAYING} AND kind = 'step' "
            f"ORDER BY session_id, step_number LIMIT {MAX_LISTED}",
            {"pattern": _any_of(wanted[:_MAX_TEXTS])},
        ).fetchall()
        found: list[Repeat] = [
            {"audit_id": audit_id(session_id, step_id), "session_id": session_id, "step_number": number}
            for _, session_id, step_id, number in rows
        ]
        return rows[0][0] if rows else 0, found

    def queries(self) -> list[tuple[int, int]]:
        """Recorded SQL that quotes a word which only the chosen entries hold."""
        texts = (*self._texts, *self._metadata_words)
        erased = {word for text in texts for word in _WORD.findall(text.lower())} - self._ids
        quoting = {
            (partition, index): words
            for partition, index, sql in self._db.execute(_QUERIES).fetchall()
            if (
                words := erased
                & {w for pair in _QUOTED.findall(sql or "") for w in _WORD.findall(" ".join(pair).lower())}
            )
        }
        if not quoting:
            return []
        pattern = "(?i)" + _any_of(sorted(set().union(*quoting.values()), key=len, reverse=True))
        query = f"SELECT DISTINCT lower(unnest(regexp_extract_all(text, $pattern))) {_STAYING}"
        common = {word for (word,) in self._db.execute(query, {"pattern": pattern}).fetchall()}
        return [place for place, words in quoting.items() if words - common]


def _parts_of(body: bytes) -> tuple[Any, Any]:
    """Its content, and its metadata."""
    try:
        fields = jiter.from_json(body)
    except ValueError:
        fields = body.decode(errors="replace")
    if not isinstance(fields, dict):
        return fields, None
    return [fields.get(name) for name in _CONTENT], fields.get("metadata")


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)


def _any_of(texts: list[str]) -> str:
    return "|".join(rf"\Q{text}\E" for text in texts)  # None holds a backslash.
