"""`ledger.tables`: reference tables, such as a policy's thresholds, kept in the ledger itself."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stepseal.backend import controls
from stepseal.backend.database import connect, query, table_versions
from stepseal.backend.sessions import replay
from stepseal.backend.view import View
from stepseal.core.errors import InvalidInput, NotFound
from stepseal.core.ids import split_audit_id
from stepseal.core.results.experiments import TableSummary
from stepseal.core.signatures import documented
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.core.values import dumps, jsonable, to_datetime
from stepseal.producers.publishers.outlet import current_diversion
from stepseal.projections.sql import tables
from stepseal.projections.sql.query import fetch, sql_errors
from stepseal.projections.store.catalog import database
from stepseal.service.contract import Service

Rows = list[dict[str, Any]]
Summaries = list[TableSummary]


@documented
class Tables:
    """Reference tables, such as a policy's thresholds. Every version is kept in the ledger, and SQL can join them."""

    def __init__(self, service: Service) -> None:
        self._service = service

    @property
    def _view(self) -> View:
        view: View = self._service.run("tables")
        return view

    def load(
        self,
        name: str,
        source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
        *,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> TableSummary:
        """Record a file, or a list of rows, as the table's next version. Needs the admin key.

        `encoding` is the file's, if that is not UTF-8. `decimal` is a CSV file's decimal mark.
        """
        view, name = self._view, tables.table_name(name)
        if current_diversion() is not None or view.branch:
            raise InvalidInput("a table can't be loaded in a re-run or on a branch; change a branch with `write`")
        rows, declared = _read(source, encoding, decimal)
        columns = tables.describe(rows, declared)
        data = {"name": name, "columns": columns, "rows": rows}
        if (size := len(dumps(dumps(data).decode()))) > MAX_STEP_BYTES - 4096:  # The note holds it as JSON text.
            raise InvalidInput(f"the table takes {size:,} bytes as a record, and the limit is 16 MiB: split it")
        if name not in self._versions():
            with closing(connect(view, name)) as db:
                tables.check_free(db, name)
        # A record is for good, so it must be known to work in SQL before it is sealed.
        _typed_rows(tables.Version(name, 0, datetime.now(UTC), 0, "", columns, rows), limit=0)
        record = controls.append(view.backend, tables.RECORD_TYPE, data)
        return next(each for each in self._versions()[name] if each.hash == record.hash).summary()

    def read(self, name: str, *, as_of: str | datetime | None = None) -> Rows:
        """The rows now, or as they stood at a time or when the step with that audit id was received."""
        view, name = self._view, tables.table_name(name)
        if as_of is None and (branch := view.branch) and name in branch.live().tables:
            if branch.live().tables[name] is None:
                raise NotFound(f"the table {name!r} was dropped in this branch")
            return query(view, f"FROM {tables.quoted(name)}")
        if not (loads := self._versions().get(name)):
            raise NotFound(f"there is no table {name!r}; `stepseal tables list` shows them")
        if as_of is not None:
            moment = self._moment(as_of)
            if not (earlier := [each for each in loads if each.loaded_at <= moment]):
                raise NotFound(f"{name} was first loaded at {loads[0].loaded_at.isoformat()}, which is later")
            loads = earlier
        return _typed_rows(loads[-1])

    def list(self) -> Summaries:
        """The newest version of each table."""
        return [loads[-1].summary() for _, loads in sorted(self._versions().items())]

    def _versions(self) -> tables.Versions:
        branch = self._view.branch
        return table_versions(branch.main, branch.live()) if branch else table_versions(self._view.backend, None)

    def _moment(self, as_of: str | datetime) -> datetime:
        try:
            return to_datetime(as_of)
        except InvalidInput:
            try:
                split_audit_id(str(as_of))
            except InvalidInput:
                raise InvalidInput(f"{as_of!r:.80} is neither an ISO 8601 time nor a step's audit id") from None
        return replay(self._view, str(as_of)).received_at


def _read(source: Any, encoding: str | None, decimal: str | None) -> tuple[Rows, dict[str, str]]:
    if isinstance(source, str | os.PathLike):
        from stepseal.producers.importers.rows import read_rows

        path = Path(source)
        return read_rows(path, encoding=encoding, decimal=decimal), tables.declared_types(path)
    rows = jsonable([source] if isinstance(source, Mapping) or not isinstance(source, Iterable) else list(source))
    if not all(isinstance(row, dict) for row in rows):
        raise InvalidInput("a table is a file, or a list of rows that are each a mapping")
    return rows, {}


def _typed_rows(version: tables.Version, limit: int | None = None) -> Rows:
    """As a query would give them."""

    with closing(database(":memory:")) as db, sql_errors():
        tables.create(db, "loaded", version)
        return fetch(db.execute("FROM loaded LIMIT ?", [limit]))
