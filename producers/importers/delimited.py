"""CSV as people and spreadsheets save it: any usual separator, titles above the header, empty rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from statistics import median_high

from stepseal.core.step import MAX_STEP_BYTES
from stepseal.producers.importers.exports import is_export
from stepseal.producers.importers.record import NOT_TEXT, Cells, Problem, Record, undecodable

_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


def csv_records(head: list[str], rest: Iterable[str]) -> Iterator[Record | Problem]:
    """Rows by the header's names. The layout is judged from `head`, the file's first lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_STEP_BYTES))
    if declared := _SEPARATOR_LINE.match(head[0]):
        head = ["\n", *head[1:]]
    separator = declared[1] if declared else max(_SEPARATORS, key=lambda each: _fit(_sample(head, each)))
    sample = _sample(head, separator)
    if not sample:
        return
    header_end, header = _header(sample)
    if undecodable("".join(header)):
        yield Problem(header_end, NOT_TEXT)
        return
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        yield Problem(header_end, f"the header has two columns named {repeated[0]!r:.60}: rename one")
        return

    padded = f"{separator} " in head[header_end - 1]  # Otherwise a cell's leading spaces are its own.
    lines = islice(chain(head, rest), header_end, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        line = header_end + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = header_end + reader.line_num
            yield Problem(line, f"a quote is misplaced or never closed ({error}); skipped to line {last}")
            continue
        if not _is_blank(row) and [cell.strip() for cell in row] != names:  # Joined files repeat the header.
            yield _record(line, names, row, separator)


def _record(line: int, names: list[str], row: list[str], separator: str) -> Record | Problem:
    if undecodable("".join(row)):
        return Problem(line, NOT_TEXT)
    if len(row) > len(names) and _width(row) > len(names):
        return Problem(
            line, f"{len(row)} cells under {len(names)} columns: put quotes round a cell that has a separator"
        )
    row += [""] * (len(names) - len(row))
    pairs = enumerate(zip(names, row, strict=False), 1)
    cells = Cells((name or f"column_{n}", cell) for n, (name, cell) in pairs if name or cell)
    cells.separator = separator
    return Record(line, cells)


def _is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row)) or (len(row) == 1 and row[0].startswith("```"))


def _width(row: list[str]) -> int:
    """Without the empty cells at its end."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)


def _sample(head: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """The rows that have something in them, each with the number of its last line."""
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # Reported with its line when the rows are read.
        for row in reader:
            if not _is_blank(row):
                rows.append((reader.line_num, row))
    return rows


def _fit(sample: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """The right separator gives many rows the same number of cells, the header among them."""
    if sample and is_export(sample[0][1]):
        return len(sample) + 1, 0
    lengths = Counter(len(row) for _, row in sample if len(row) > 1)
    return max(((count, length) for length, count in lengths.items()), default=(0, 0))


def _header(sample: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    """The first row that is as full as the data below it. Titles and export details are narrower."""
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in sample]
    usual = median_high(filled[len(filled) // 2 :])
    for index, (_, row) in enumerate(sample):
        unnamed_index = not row[0].strip() and filled[index] == _width(row) - 1
        if filled[index] + unnamed_index >= usual:
            # Numbers mean that this is data already, under a header that names too few columns.
            is_data = index > 0 and filled[index - 1] > 1 and any(_NUMBER.fullmatch(cell) for cell in row)
            return sample[index - is_data]
    return sample[0]
