"""A table's rows from a CSV, JSON, JSON Lines or Parquet file."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.values import jsonable
from stepseal.producers.importers.record import Cells, Problem, Record
from stepseal.producers.importers.source import read_records

_MISSING = frozenset({"n/a", "#n/a", "na", "nan", "null", "none", "-"})
_BOOLEANS = {"true": True, "false": False}
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
# By decimal mark. A leading zero or plus sign marks a code, such as a postcode or a phone number.
_NUMBERS = {
    mark: re.compile(rf"-?(0|[1-9]\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)(\{mark}\d+)?([eE][-+]?\d{{1,2}})?")
    for mark, group in ((".", ","), (",", "."))
}


def read_rows(path: str | Path, *, encoding: str | None = None, decimal: str | None = None) -> list[dict[str, Any]]:
    """The whole table as plain JSON data, or `InvalidInput` with the file and line of its first fault.

    A CSV column becomes numbers or booleans if all its cells are, and an empty cell is None. `decimal`
    ("." or ",") settles a column such as 1,234 that reads both ways.
    """
    if decimal is not None and decimal not in _NUMBERS:
        raise InvalidInput("the decimal mark is . or ,")
    records = []
    for record in read_records(path, encoding):
        if isinstance(record, Problem):
            raise InvalidInput(record.describe(str(path)))
        records.append(record)
    if records and isinstance(records[0].value, Cells):
        return _typed(str(path), records, decimal)
    if len(records) == 1 and isinstance(only := records[0].value, dict) and len(only) == 1:
        [inner] = only.values()  # {"rows": [...]}
        if isinstance(inner, list) and inner and all(isinstance(row, dict) for row in inner):
            records = [Record(records[0].line, row) for row in inner]
    for line, value in records:
        if not isinstance(value, dict):
            raise InvalidInput(f"{path}:{line}: a row must be a JSON object")
    return [jsonable(record.value) for record in records]


def _typed(file: str, records: list[Record], decimal: str | None) -> list[dict[str, Any]]:
    first, *others = (cell.strip() for cell in records[-1].value.values())
    if _TOTAL.fullmatch(first) and "" in others:
        raise InvalidInput(f"{file}:{records[-1].line}: this looks like a row of totals: remove it")
    names = list(dict.fromkeys(name for record in records for name in record.value))
    columns = [_column(file, name, records, decimal) for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _column(file: str, name: str, records: list[Record], decimal: str | None) -> list[Any]:
    texts = [record.value.get(name, "").strip() or None for record in records]
    cells = [unicodedata.normalize("NFKC", text or "").lower().replace("−", "-") for text in texts]
    cells = ["" if cell in _MISSING else cell for cell in cells]
    if not any(cells):
        return texts
    if all(cell in _BOOLEANS for cell in cells if cell):
        return [_BOOLEANS.get(cell) for cell in cells]
    marks = [
        mark
        for mark, pattern in _NUMBERS.items()
        if decimal in (None, mark) and all(len(cell) < 40 and pattern.fullmatch(cell) for cell in cells if cell)
    ]
    if not marks:
        return texts
    if len(marks) > 1:
        for record, cell in zip(records, cells, strict=True):
            if "," in cell or ("." in cell and record.value.separator == ";"):
                raise InvalidInput(
                    f"{file}:{record.line}: {cell} in column {name!r:.60} could have a decimal mark or a "
                    "thousands mark: say which is the decimal mark with --decimal"
                )
    plain = [re.sub(rf"[^-+e\d{marks[0]}]", "", cell).replace(",", ".") for cell in cells]
    number = float if any("." in cell or "e" in cell for cell in plain) else int
    return [number(cell) if cell else None for cell in plain]
