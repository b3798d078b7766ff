"""One file of the word index: which steps hold each word. A second file beside it lists those steps."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from stepseal.core.errors import ProjectionAltered
from stepseal.projections.filters import statement
from stepseal.stream.keys import sync

STEPS_SUFFIX = ".arrow"

_GROUP_ROWS = 16_384  # Looking a word up decodes at least one group of each file.
_MAX_WORD_CHARS = 64  # Longer words are listed by their start, and told apart when a step is read.


def write(db: DuckDBPyConnection, path: Path, texts: pa.Table) -> int:
    """`texts` has each step's key, session_id and list of words. Returns the number of words."""
    lists = texts["words"].combine_chunks()
    coded = pc.dictionary_encode(pc.utf8_slice_codeunits(lists.flatten(), 0, _MAX_WORD_CHARS))
    order = pc.sort_indices(coded.dictionary)
    occurrences = {
        "word": pc.sort_indices(order).cast(pa.int32()).take(coded.indices),  # Numbered in alphabetical order.
        "step": pc.list_parent_indices(lists).cast(pa.int32()),
        "position": pc.cumulative_sum(pa.repeat(1, len(coded))),
    }
    db.register(
        "occurrences", pa.Table.from_batches(pa.table(occurrences).to_batches(2**17), pa.table(occurrences).schema)
    )
    postings = db.sql(statement("postings")).to_arrow_table()
    pq.write_table(
        postings.set_column(0, "word", coded.dictionary.take(order).take(postings["word"])),
        path,
        _GROUP_ROWS,
        compression="zstd",
        use_dictionary=["word", "times"],
        column_encoding={"step": "DELTA_BINARY_PACKED"},
        write_statistics=["word"],
    )
    sessions = pc.dictionary_encode(texts["session_id"].combine_chunks())
    steps = pa.table({"key": texts["key"], "session_id": sessions, "length": lists.value_lengths()}).combine_chunks()
    with pa.ipc.new_file(str(path.with_suffix(STEPS_SUFFIX)), steps.schema) as file:
        file.write_table(steps)
    sync(path)
    sync(path.with_suffix(STEPS_SUFFIX))
    return len(coded)


def listed_as(word: str) -> str:
    return word[:_MAX_WORD_CHARS]


class Postings:
    """An open file. It is mapped into memory, so it outlives its deletion."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors():
            status = path.stat()
            metadata, self._firsts, self._lasts = _footer(path, status.st_ctime_ns, status.st_size)
            self._file = pq.ParquetFile(path, metadata=metadata, memory_map=True, read_dictionary=["word"])
            self.steps = pa.ipc.open_file(pa.memory_map(str(path.with_suffix(STEPS_SUFFIX)))).read_all()
            self.steps.validate(full=True)

    def find(self, words: Collection[str]) -> Iterator[tuple[str, pa.Table]]:
        """For each word that is here: step (a row of `steps`), times, places, key and length."""
        for word in words:
            with self._errors():
                groups = range(bisect_left(self._lasts, word), bisect_right(self._firsts, word))
                rows = self._file.read_row_groups(groups, use_threads=False)
                rows = rows.filter(_is(rows["word"], word)).drop_columns("word")
                for name in ("key", "length"):
                    rows = rows.append_column(name, self.steps[name].take(rows["step"]))
            if len(rows):
                yield word, rows

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, KeyError, ValueError, AttributeError) as error:
            raise ProjectionAltered(f"the word index {self._path} can't be read ({error})") from None


def _is(column: pa.ChunkedArray, word: str) -> pa.ChunkedArray:
    """Compares codes, not texts."""
    return pa.chunked_array([pc.equal(each.dictionary, word).take(each.indices) for each in column.chunks], pa.bool_())


@lru_cache(maxsize=256)
def _footer(path: Path, _changed_ns: int, _size_bytes: int) -> tuple[Any, list[str], list[str]]:
    metadata = pq.read_metadata(path)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    bounds = [group.column(0).statistics for group in groups if group.num_rows]
    return metadata, [each.min for each in bounds], [each.max for each in bounds]
