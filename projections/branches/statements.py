"""SQL in a branch. It runs on a database in memory, and only the tables that it changed are kept."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import Any

import duckdb
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection, StatementType

from stepseal.core.arguments import Parameters
from stepseal.core.errors import InvalidInput
from stepseal.core.values import dumps, jsonable
from stepseal.projections.branches.folder import Contents
from stepseal.projections.sql.query import fetch, sql_errors
from stepseal.projections.sql.tables import quoted, table_name
from stepseal.projections.store.catalog import database
from stepseal.projections.store.manifest import Snapshot

_CHANGES_ROWS = (StatementType.INSERT, StatementType.UPDATE, StatementType.DELETE, StatementType.MERGE_INTO)
_CHANGES_TABLES = (StatementType.CREATE, StatementType.DROP, StatementType.ALTER)
_OF_A_TABLE = re.compile(r"(create(\s+or\s+replace)?|drop|alter)\s+table\b", re.IGNORECASE)
_OF_A_VIEW = re.compile(r"base table|is not an? table|of type View|view with ALTER", re.IGNORECASE)
_READ_ONLY = "recorded steps and the ledger's other views can't be changed, even in a branch"


def add_steps(db: DuckDBPyConnection, snapshot: Snapshot) -> None:
    """Show the steps that were logged in the branch beside main's, as partition -1."""
    if snapshot.files:
        own = pq.read_table(snapshot.files, filters=pc.field("kind") != "control", partitioning=None)
        db.register("_branch_entries", own)
        db.execute(
            "ALTER VIEW entries RENAME TO _main_entries; CREATE VIEW entries AS FROM _main_entries "
            "UNION ALL BY NAME SELECT * REPLACE (-1 AS partition) FROM _branch_entries"
        )


def restore(db: DuckDBPyConnection, name: str, contents: Contents) -> None:
    db.execute(contents.definition)
    db.register("_restored", contents.rows)
    db.execute(f"INSERT INTO {quoted(name)} FROM _restored")
    db.unregister("_restored")


def write(
    db: DuckDBPyConnection, sql: str, parameters: Parameters, writable: Collection[str]
) -> tuple[int, dict[str, Contents | None]]:
    """How many rows the statements touched, and each table that is no longer what it was."""
    with sql_errors():
        statements = db.extract_statements(sql)
        if not statements or not all(map(_is_allowed, statements)):
            raise InvalidInput(
                "a branch takes INSERT, UPDATE, DELETE, MERGE, and CREATE, ALTER or DROP TABLE; read it with `query`"
            )
        if parameters and len(statements) > 1:
            raise InvalidInput("parameters go with one statement at a time")
        views, before, count = _views(db), _tables(db), 0
        for statement in statements:
            count += _run(db, statement, parameters)
        after = _tables(db)
        changes = {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}
        if _views(db) != views or any(name in before and name not in writable for name in changes):
            raise InvalidInput(_READ_ONLY)
        for name, contents in changes.items():
            table_name(name)
            if contents:
                _check_restorable(name, contents)
    return count, changes


def _is_allowed(statement: Any) -> bool:
    if statement.type not in _CHANGES_TABLES:
        return statement.type in _CHANGES_ROWS
    starts = (start for start, kind in duckdb.tokenize(statement.query) if kind != duckdb.token_type.comment)
    return bool(_OF_A_TABLE.match(statement.query.encode()[next(starts, 0) :].decode(errors="replace")))


def _run(db: DuckDBPyConnection, statement: Any, parameters: Parameters) -> int:
    try:
        rows = db.execute(statement, parameters).fetchall()
    except (duckdb.BinderException, duckdb.CatalogException) as error:
        if _OF_A_VIEW.search(str(error).partition("\n")[0]):
            raise InvalidInput(_READ_ONLY) from None
        raise
    is_count = [column[0] for column in db.description or ()] == ["Count"]
    return rows[0][0] if is_count and rows else len(rows)


def _views(db: DuckDBPyConnection) -> list[Any]:
    return db.execute("SELECT view_name, sql FROM duckdb_views() WHERE NOT internal ORDER BY ALL").fetchall()


def _tables(db: DuckDBPyConnection) -> dict[str, Contents]:
    found = {}
    listed = db.execute("SELECT database_name, schema_name, table_name, sql FROM duckdb_tables()").fetchall()
    for attached, schema, name, definition in listed:
        place = ".".join(map(quoted, (attached, schema, name)))
        key = name.lower() if (attached, schema) == ("memory", "main") else place
        found[key] = Contents(definition, db.sql(f"FROM {place}").to_arrow_table())
    return found


def _check_restorable(name: str, contents: Contents) -> None:
    """One table that can't be read back would spoil the branch."""
    with closing(database(":memory:", enable_external_access=False)) as scratch:
        try:
            restore(scratch, name, contents)
        except duckdb.Error:
            raise InvalidInput(f"a branch can't keep {name}: leave out generated columns and foreign keys") from None


def rows_of(db: DuckDBPyConnection, name: str) -> list[dict[str, Any]]:
    return fetch(db.execute(f"FROM {quoted(name)}"))


def changed_rows(before: Sequence[dict[str, Any]], after: Sequence[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Rows have no key, so an update is one removed and one added."""
    for change, rows, others in (("removed", before, after), ("added", after, before)):
        unmatched = Counter(dumps(jsonable(row)) for row in others)
        for row in rows:
            unmatched[key := dumps(jsonable(row))] -= 1
            if unmatched[key] < 0:
                yield change, row
