"""The values in a table or an array. No library is imported: whoever has such a value has loaded its own."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

_KINDS = {
    *("pandas.DataFrame", "pandas.Series", "pandas.Index", "pandas.ExtensionArray"),
    *("polars.DataFrame", "polars.Series", "numpy.ndarray", "numpy.generic"),
    *("pyarrow.Table", "pyarrow.RecordBatch", "pyarrow.Array", "pyarrow.ChunkedArray"),
}
_SLICE_CELLS = 100_000


@lru_cache(maxsize=1024)
def lineage(kind: type) -> tuple[str, ...]:
    """A class and its bases, each as "package.Name"."""
    return tuple(f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in kind.__mro__)


def array_kind(value: object) -> str | None:
    kind: type = type(value)
    if known := next((name for name in lineage(kind) if name in _KINDS), None):
        return known
    return "tensor" if all(hasattr(kind, name) for name in ("__array__", "tolist", "shape")) else None


def cell_count(array: Any) -> int:
    return int(math.prod(array.shape)) if hasattr(array, "shape") else len(array)


def array_values(array: Any) -> Any:
    """A table has `columns`, and its rows as `data`. A series has a `name` and `data`. Pandas adds the `index`."""
    match array_kind(array):
        case "pandas.DataFrame":
            rows = zip(*(pandas_cells(column) for _, column in array.items()), strict=True)
            return {"columns": pandas_cells(array.columns), "index": pandas_cells(array.index), "data": list(rows)}
        case "pandas.Series":
            return {"name": array.name, "index": pandas_cells(array.index), "data": pandas_cells(array)}
        case "pandas.Index" | "pandas.ExtensionArray":
            return pandas_cells(array)
        case "polars.DataFrame":
            return {"columns": array.columns, "data": array.rows()}
        case "polars.Series":
            return {"name": array.name, "data": array.to_list()}
        case "pyarrow.Table" | "pyarrow.RecordBatch":
            rows = zip(*(column.to_pylist() for column in array.columns), strict=True)
            return {"columns": array.column_names, "data": list(rows)}
        case "pyarrow.Array" | "pyarrow.ChunkedArray":
            return array.to_pylist()
    return array.tolist()


def pandas_cells(column: Any) -> list[Any]:
    """Pandas has several ways to say that a value is missing. All become None."""
    cells: list[Any] = column.tolist()
    if getattr(column, "nlevels", 1) == 1 and (missing := column.isna()).any():
        return [None if is_missing else cell for cell, is_missing in zip(cells, missing.tolist(), strict=True)]
    return cells


def slices(array: Any) -> Iterator[Any]:
    """A few rows at a time, to bound memory."""
    rows, step = getattr(array, "iloc", array), max(_SLICE_CELLS * len(array) // max(cell_count(array), 1), 1)
    return (rows[start : start + step] for start in range(0, len(array), step))
