"""What JSON loses of a table or an array, and how a re-run puts it back with a library that is already loaded."""

import base64
import sys
from collections.abc import Callable
from typing import Any

from stepseal.core.arrays import array_values, pandas_cells
from stepseal.core.errors import InvalidInput
from stepseal.core.values import jsonable

Shape = Callable[[Any], Any]
Shaped = Callable[[Any, Any], Any]


def layout(kind: str, array: Any, shape: Shape) -> dict[str, Any] | None:
    """`shape` says what JSON loses of standard values. None for a kind that can't be made again."""
    match kind.split("."):
        case ["numpy", _] if type(array).__module__ == "numpy" and array.dtype.kind != "V":
            cells = shape(array.tolist()) if array.dtype.kind in "OSMm" else None
            return {"dtype": array.dtype.str, "size": list(array.shape), "cells": cells}
        case ["pandas", "DataFrame"]:
            columns = [_column(column, shape) for _, column in array.items()]
            return {"columns": _index(array.columns, shape), "index": _index(array.index, shape), "data": columns}
        case ["pandas", "Series"]:
            return {"name": shape(array.name), "index": _index(array.index, shape), "data": _column(array, shape)}
        case ["pandas", "Index"]:
            return _index(array, shape)
        case ["polars", name]:
            table = array.clear() if name == "DataFrame" else array.clear().to_frame()
            table.columns = list(map(str, range(table.width)))  # In base64, a name would escape redaction.
            schema = table.write_ipc_stream(None).getvalue()
        case ["pyarrow", "Table" | "RecordBatch"]:
            schema = array.rename_columns(list(map(str, range(array.num_columns)))).schema.remove_metadata().serialize()
        case _:
            return None
    return {"schema": jsonable(bytes(schema)), "cells": shape(array_values(array)["data"])}


def rebuilt(kind: str, plain: Any, layout: dict[str, Any], shaped: Shaped) -> Any:
    package, _, name = kind.partition(".")
    if package not in _BUILDERS or package not in sys.modules:
        raise InvalidInput(f"it is a {kind:.80}, and {package:.80} has not been imported")
    try:
        array = _BUILDERS[package](sys.modules[package], name, plain, layout, shaped)
    except Exception as error:  # Each library has errors of its own.
        raise InvalidInput(f"its {kind:.80} can't be made again: {error}") from None
    if jsonable(array) != plain:
        raise InvalidInput(f"its {kind:.80} can't be made again with the same values")
    return array


def _column(column: Any, shape: Shape) -> dict[str, Any]:
    dtype = str(column.dtype)
    if dtype == "category":
        known = column.dtype.categories
        return {"categories": [jsonable(known), _column(known, shape)], "ordered": bool(column.dtype.ordered)}
    return {"dtype": dtype, "cells": shape(pandas_cells(column)) if dtype == "object" else None}


def _index(index: Any, shape: Shape) -> dict[str, Any]:
    levels = [_column(index.get_level_values(number), shape) for number in range(index.nlevels)]
    return {"names": jsonable(list(index.names)), "levels": levels, "freq": getattr(index, "freqstr", None)}


def _pandas(pandas: Any, name: str, plain: Any, layout: dict[str, Any], shaped: Shaped) -> Any:
    def column(cells: list[Any], form: dict[str, Any]) -> Any:
        if "categories" in form:
            kind = pandas.CategoricalDtype(column(*form["categories"]), form["ordered"])
            return column(cells, form["categories"][1] | {"dtype": "object", "cells": None}).astype(kind)
        if form["dtype"].startswith("timedelta"):
            return pandas.Series(pandas.to_timedelta(cells, unit="s")).astype(form["dtype"])
        return pandas.Series(shaped(cells, form["cells"]), dtype=form["dtype"])

    def index(labels: list[Any], form: dict[str, Any]) -> Any:
        if len(levels := form["levels"]) > 1:
            arrays = [column([label[at] for label in labels], level) for at, level in enumerate(levels)]
            return pandas.MultiIndex.from_arrays(arrays, names=form["names"])
        made = pandas.Index(column(labels, levels[0]), name=form["names"][0])
        if form["freq"] and not levels[0]["dtype"].startswith("period"):
            made.freq = form["freq"]
        return made

    if name == "Index":
        return index(plain, layout)
    if name == "Series":
        array = column(plain["data"], layout["data"]).rename(shaped(plain["name"], layout["name"]))
    else:
        columns = {at: column([row[at] for row in plain["data"]], form) for at, form in enumerate(layout["data"])}
        array = pandas.DataFrame(columns, index=range(len(plain["index"])))
        array.columns = index(plain["columns"], layout["columns"])
    array.index = index(plain["index"], layout["index"])
    return array


def _numpy(numpy: Any, name: str, plain: Any, layout: dict[str, Any], shaped: Shaped) -> Any:
    array = numpy.array(shaped(plain, layout["cells"]), dtype=layout["dtype"]).reshape(layout["size"])
    return array[()] if name == "generic" else array


def _polars(polars: Any, name: str, plain: Any, layout: dict[str, Any], shaped: Shaped) -> Any:
    kinds, cells = (
        polars.read_ipc_stream(base64.b64decode(layout["schema"])).dtypes,
        shaped(plain["data"], layout["cells"]),
    )
    if name == "Series":
        return polars.Series(plain["name"], cells, kinds[0])
    return polars.DataFrame(
        [polars.Series(label, [row[at] for row in cells], kinds[at]) for at, label in enumerate(plain["columns"])]
    )


def _pyarrow(arrow: Any, name: str, plain: Any, layout: dict[str, Any], shaped: Shaped) -> Any:
    schema = arrow.ipc.read_schema(arrow.py_buffer(base64.b64decode(layout["schema"])))
    rows = shaped(plain["data"], layout["cells"])
    columns = [arrow.array([row[at] for row in rows], field.type) for at, field in enumerate(schema)]
    return (arrow.table if name == "Table" else arrow.record_batch)(columns, names=plain["columns"])


_BUILDERS = {"numpy": _numpy, "pandas": _pandas, "polars": _polars, "pyarrow": _pyarrow}
