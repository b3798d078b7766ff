"""A table's rows from a CSV, JSON, JSON Lines or Parquet file."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.times import DATE_ORDERS, read_time
from stepseal.core.values import jsonable
from stepseal.producers.importers.numbers import MARKS, read_number
from stepseal.producers.importers.record import Cells, Problem, Record
from stepseal.producers.importers.source import read_records

_MISSING = frozenset({"", "n/a", "#n/a", "na", "nan", "null", "none", "-"})
_BOOLEANS = {"true": True, "false": False}
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_CURRENCY = re.compile(r"[$€£¥₹]")
_SPELLED_DATE = re.compile(r"\w+[-/. ]\w+[-/., ] ?\d{4}|\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?(/\d\d?/|-[A-Za-z]{3}-)\d\d")
_DATE_NAME = re.compile(
    r"(.*[ _-])?(?<!to[ _-])(date|datetime|timestamp|deadline|expires|expiry)([ _-].*)?|day|.*[ _-]at"
    r"|(valid|effective)([ _-]?(from|to|until))?",
    re.IGNORECASE,
)
_SERIAL_DAYS = (18_264, 73_051)  # 1950 to 2099, as spreadsheets count them.
_UNIT = re.compile(r"\(\D+\)|\[\D+\]|[-%$€£¥₹]")

Column = dict[int, str]
"""The cells that have a value, by line."""


def read_rows(path: str | Path, *, encoding: str | None = None, decimal: str | None = None) -> list[dict[str, Any]]:
    """The whole table as plain JSON data, or `InvalidInput` with the file and line of its first fault.

    A CSV column becomes numbers, booleans or ISO dates if all its cells are, and an empty cell is None.
    `decimal` ("." or ",") settles a number such as 1,234 where no other in the file does.
    """
    if decimal not in (None, *MARKS):
        raise InvalidInput("the decimal mark is . or ,")
    records = []
    for record in read_records(path, encoding):
        if isinstance(record, Problem):
            raise InvalidInput(record.describe(str(path)))
        records.append(record)
    if not records:
        raise InvalidInput(f"{path}: the table has no rows")
    if isinstance(records[0].value, Cells):
        try:
            return _typed(records, decimal)
        except InvalidInput as error:
            raise InvalidInput(f"{path}:{error}") from None
    if len(records) == 1 and isinstance(only := records[0].value, dict) and len(only) == 1:
        [inner] = only.values()  # {"rows": [...]}
        if isinstance(inner, list) and inner and all(isinstance(row, dict) for row in inner):
            records = [Record(records[0].line, row) for row in inner]
    for line, value in records:
        if not isinstance(value, dict):
            raise InvalidInput(f"{path}:{line}: a row must be a JSON object")
    return [jsonable(record.value) for record in records]


def _typed(records: list[Record], decimal: str | None) -> list[dict[str, Any]]:
    """An error's message starts with its line."""
    first, *others = (cell.strip() for cell in records[-1].value.values())
    if _TOTAL.fullmatch(first) and "" in others:
        raise InvalidInput(f"{records[-1].line}: this looks like a row of totals: remove it")
    if all(_UNIT.fullmatch(cell.strip()) for cell in records[0].value.values() if cell.strip()) and others:
        raise InvalidInput(f"{records[0].line}: this looks like a row of units: remove it")

    names = dict.fromkeys(name for record in records for name in record.value)
    texts = {name: {line: row.get(name, "").strip() for line, row in records} for name in names}
    filled = {name: {n: cell for n, cell in texts[name].items() if cell.lower() not in _MISSING} for name in names}
    numbers = {name: _readings(filled[name], [decimal] if decimal else MARKS) for name in names}
    proven = {mark for readings in numbers.values() if len(readings) == 1 for mark in readings}
    has_commas = any("," in cell for name in names if numbers[name] for cell in filled[name].values())
    if not (proven or has_commas or records[0].value.separator == ";"):  # Decimal commas bring semicolons.
        proven = {"."}

    columns: dict[str, dict[int, Any]] = {}
    for name, cells in filled.items():
        if numbers[name]:
            columns[name] = _settle(name, cells, numbers[name], proven)
            _refuse_serial_dates(name, columns[name])
        else:
            _refuse_spoilt_numbers(name, cells)
            columns[name] = _booleans(cells) or _dates(name, cells) or {n: c for n, c in texts[name].items() if c}
    return [{name: columns[name].get(line) for name in names} for line, _ in records]


def _readings(cells: Column, marks: Iterable[str]) -> dict[str, dict[int, Any]]:
    """The column as numbers, for each decimal mark that makes it so. One currency sign may go with them."""
    if len({sign for cell in cells.values() for sign in _CURRENCY.findall(cell)}) == 1:
        cells = {line: _CURRENCY.sub("", cell) for line, cell in cells.items()}
    readings = {mark: {line: read_number(cell, mark) for line, cell in cells.items()} for mark in marks}
    return {mark: read for mark, read in readings.items() if read and None not in read.values()}


def _settle(name: str, cells: Column, readings: dict[str, dict[int, Any]], proven: set[str]) -> dict[int, Any]:
    one, *other = [readings[mark] for mark in proven & readings.keys()] or readings.values()
    for line in cells if other else ():
        if one[line] != other[0][line]:
            raise InvalidInput(
                f"{line}: {cells[line]} in column {name!r:.60} could have a decimal mark or a "
                "thousands mark: say which is the decimal mark with --decimal"
            )
    return {line: float(n) for line, n in one.items()} if float in map(type, one.values()) else one


def _refuse_serial_dates(name: str, numbers: dict[int, Any]) -> None:
    """Only its column's name tells a date that has lost its format from an amount."""
    first_day, last_day = _SERIAL_DAYS
    if _DATE_NAME.fullmatch(name) and all(first_day <= number <= last_day for number in numbers.values()):
        line, number = next(iter(numbers.items()))
        raise InvalidInput(
            f"{line}: {number} in column {name!r:.60} looks like a spreadsheet's serial date: format the "
            "column as a date and save again, or save the table as JSON to keep the number"
        )


def _refuse_spoilt_numbers(name: str, cells: Column) -> None:
    """One odd cell would turn every amount in its column into text. Whole numbers may well be codes."""
    read = {line: [read_number(cell, mark) for mark in MARKS] for line, cell in cells.items()}
    odd = [line for line, each in read.items() if each == [None, None]]
    has_amounts = any(isinstance(number, float) for each in read.values() for number in each)
    errors = [line for line in odd if _FORMULA_ERROR.fullmatch(cells[line])]
    for line in errors or (odd if has_amounts and 2 * len(odd) <= len(cells) else []):
        raise InvalidInput(
            f"{line}: {cells[line]!r:.60} in column {name!r:.60} is not a number: mend or empty the cell, "
            "or save the table as JSON to keep it"
        )


def _booleans(cells: Column) -> dict[int, Any] | None:
    read = {line: _BOOLEANS.get(cell.lower()) for line, cell in cells.items()}
    return None if None in read.values() else read


def _dates(name: str, cells: Column) -> dict[int, Any] | None:
    """As ISO text, which sorts and compares. One day past the 12th settles the whole column's order."""
    if not all(_SPELLED_DATE.fullmatch(cell) for cell in cells.values()):
        return None
    readings = []
    for order in ("dmy",) if all("." in cell for cell in cells.values()) else DATE_ORDERS:
        with suppress(InvalidInput):
            readings.append({line: read_time(cell, order).date().isoformat() for line, cell in cells.items()})
    for line in cells if readings else ():
        if readings[0][line] != readings[-1][line]:
            raise InvalidInput(
                f"{line}: {cells[line]} in column {name!r:.60} could be day first or month first: "
                "write dates like 2026-03-02"
            )
    return readings[0] if readings else None
