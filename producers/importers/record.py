"""What every reader yields, and the JSON that they all parse."""

from typing import Any, NamedTuple

from stepseal.core.values import MAX_DEPTH

TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep"


class Record(NamedTuple):
    """A JSON value or a table's row. `line` is where it starts; in Parquet, the row's number."""

    line: int
    value: Any


class Problem(NamedTuple):
    """Something that was left out. Without a line, it concerns the whole file."""

    line: int | None
    reason: str

    def describe(self, file: str) -> str:
        return f"{file}: {self.reason}" if self.line is None else f"{file}:{self.line}: {self.reason}"


class BadLine(Problem):
    """A line that could not be parsed. Its text may still show what it belongs to."""

    text: str


class Cells(dict[str, Any]):
    """A row of a CSV file. Every value is text, as it was typed."""

    separator = ","


class Columns(dict[str, Any]):
    """A row of a Parquet file."""


def undecodable(text: str) -> bool:
    """Whether text read with `surrogateescape` had bytes that the encoding lacks."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


NOT_TEXT = "the text is not UTF-8: save the file as UTF-8, or name its encoding with --encoding"
