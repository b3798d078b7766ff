"""Opens a file and yields its records, telling gzip, Parquet, JSON and CSV from the content."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

from stepseal.core.errors import InvalidInput
from stepseal.producers.dialects.fields import DECODER
from stepseal.producers.importers.delimited import csv_records
from stepseal.producers.importers.record import NOT_TEXT, TOO_DEEP, BadLine, Columns, Problem, Record, undecodable

MAX_DOCUMENT_CHARS = 256 * 2**20
_TOO_LONG = "a line or JSON document is over 256 MiB: split it, or save it as JSON Lines"
_HEAD_LINES = 50
_HEAD_CHARS = 2**20
_DECORATION = re.compile(r"\s*(```|//|$)")  # Code fences, comments and blank lines.
_DECORATED_LINE = re.compile(r"\n[ \t]*+(?:```|//).*")
_JSON_START = re.compile(r'\s*(\{|\[\s*([\[\]{"\d]|$))')
_SPACE = re.compile(r"\s*")


def read_records(path: str | Path, encoding: str | None = None) -> Iterator[Record | Problem]:
    """`-` is standard input."""
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise InvalidInput(f"{encoding!r:.40} is not a text encoding: give one such as utf-16 or cp1252") from None
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(Path(path).open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            if file.peek(4).startswith(b"PK\x03\x04"):
                raise InvalidInput(
                    "this is a workbook or a zip archive: save the sheet as CSV UTF-8, or unzip it. "
                    "For an Inspect log, run `inspect log convert --to json`"
                )
            if file.peek(4).startswith(b"PAR1"):
                yield from _parquet_records(io.BytesIO(file.read()) if str(path) == "-" else file)
            else:  # Bytes that are not text are kept apart, so that they spoil only their own line.
                text = io.TextIOWrapper(file, encoding or "utf-8-sig", "surrogateescape", newline="")
                stack.callback(text.detach)
                yield from _text_records(_lines(text))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield Problem(None, "the gzip data is damaged or cut off; what follows the damage was not read")
    except OSError as error:
        yield Problem(None, f"can't be read: {error.strerror or error}")
    except UnicodeError:
        yield Problem(None, f"the text is not {encoding}")
    except InvalidInput as error:
        yield Problem(None, str(error))


def _parquet_records(file: IO[bytes]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1000)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Record(number, Columns(row))
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise InvalidInput(f"not readable as Parquet: {error}") from None


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_DOCUMENT_CHARS + 1):
        if len(line) > MAX_DOCUMENT_CHARS:
            raise InvalidInput(_TOO_LONG)
        yield line


def _text_records(lines: Iterator[str]) -> Iterator[Record | Problem]:
    head: list[str] = []
    filled: list[str] = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if not _DECORATION.match(line):
            filled.append(line)
        if len(filled) >= _HEAD_LINES or (size > _HEAD_CHARS and (len(filled) > 2 or len(head) > 10_000)):
            break
    if filled and "\0" in filled[0][:8]:
        raise InvalidInput(f"not JSON, CSV or Parquet, or {NOT_TEXT}")
    everything = chain(head, lines)
    if not filled or _is_json_lines(filled):
        return _json_lines(everything)
    if _JSON_START.match(filled[0]):
        return _json_document(everything)
    return csv_records(head, lines)


def _is_json_lines(head: list[str]) -> bool:
    """True even if the first lines are damaged, which must not cost the others."""
    if len(head) == 1:
        return False
    text = "".join(head).strip()
    try:
        value, end = DECODER.raw_decode(text)
        if isinstance(value, dict | list):  # A CSV file's first cell may be JSON too.
            return end <= len(head[0])
    except json.JSONDecodeError as error:
        if error.pos >= len(text) or head[0].strip() in ("[", "{"):
            return False  # The start of one long value.
    except (ValueError, RecursionError):
        pass
    whole = sum(line.startswith("{") and isinstance(_json_line(0, line), Record) for line in head)
    return whole > 0 and (bool(_JSON_START.match(head[0])) or 2 * whole >= len(head))


def _json_lines(lines: Iterable[str]) -> Iterator[Record | Problem]:
    for number, line in enumerate(lines, 1):
        if not _DECORATION.match(line):
            yield _json_line(number, line)


def _json_line(number: int, line: str) -> Record | Problem:
    try:
        if undecodable(line):
            raise InvalidInput(NOT_TEXT)
        # Files joined end to end have byte-order marks inside, and lines cut from an array end in commas.
        return Record(number, DECODER.decode(line.lstrip("\ufeff").rstrip().removesuffix(",")))
    except (ValueError, RecursionError) as error:
        bad = BadLine(number, _why(error))
        bad.text = line
        return bad


def _why(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        if error.doc[: error.pos].rstrip().endswith(",") and error.doc[error.pos :][:1] in ("]", "}"):
            return f"not JSON: a comma after the last item, before column {error.colno}"
        return f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _json_document(lines: Iterable[str]) -> Iterator[Record | Problem]:
    """Values that span lines. The items of an outermost array are the records."""
    buffer = io.StringIO(newline=None)  # Turns every line ending into \n.
    size = buffer.write("\n")
    for number, line in enumerate(lines, 1):
        if not line.isascii() and undecodable(line):
            yield Problem(number, NOT_TEXT)
            return
        size += buffer.write(line)
        if size > MAX_DOCUMENT_CHARS:
            raise InvalidInput(_TOO_LONG)
    text = _DECORATED_LINE.sub("\n", buffer.getvalue())[1:]
    buffer.close()

    number, counted, position, in_array = 1, 0, 0, False
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, position), position
        if text[position] in (",]" if in_array else ",["):
            in_array ^= text[position] != ","
            position += 1
            continue
        try:
            value, position = DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            yield Problem(getattr(error, "lineno", number), f"{_why(error)}; the rest was not read")
            return
        yield Record(number, value)
    if in_array:
        yield Problem(number, "not JSON: the file ends inside an array")
