"""Limits of time and memory on a read. A server sets them; a program that opens the ledger itself has none."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from duckdb import DuckDBPyConnection

from stepseal.core.errors import InvalidInput

_SPILL_TIMES = 8  # Temporary files may take this many times the memory.
_INTERRUPT_INTERVAL_S = 0.05

Item = TypeVar("Item")


class QueryLimit(InvalidInput):
    """The query went past a limit, and was stopped."""

    code = "query_limit"


class SqlLimits(NamedTuple):
    seconds: float = 30
    memory_mib: int = 1024
    rows: int = 10_000

    def out_of_time(self) -> QueryLimit:
        return QueryLimit(f"the query was stopped after {self.seconds:g} s; narrow it")

    def out_of_memory(self) -> QueryLimit:
        return QueryLimit(f"the query needed more than {self.memory_mib:,} MiB of memory; narrow it")


current_limits: ContextVar[SqlLimits | None] = ContextVar("stepseal_limits", default=None)


def duckdb_limits() -> dict[str, str]:
    if (limits := current_limits.get()) is None:
        return {}
    memory_mib = limits.memory_mib
    return {"memory_limit": f"{memory_mib}MiB", "max_temp_directory_size": f"{_SPILL_TIMES * memory_mib}MiB"}


@contextmanager
def limited(db: DuckDBPyConnection) -> Iterator[None]:
    """Interrupts what runs on `db` when the time is up, and says which limit stopped it."""
    if (limits := current_limits.get()) is None:
        yield
        return
    done, late = threading.Event(), threading.Event()

    def watch() -> None:
        wait_s = limits.seconds if math.isfinite(limits.seconds) else None
        while not done.wait(wait_s):  # Again and again: an interrupt between two statements is lost.
            late.set()
            db.interrupt()
            wait_s = _INTERRUPT_INTERVAL_S

    (watcher := threading.Thread(target=watch, name="query-limit", daemon=True)).start()
    try:
        yield
    except Exception as error:  # DuckDB's errors also come through Arrow.
        if late.is_set():
            raise limits.out_of_time() from None
        if str(error).startswith("Out of Memory"):
            raise limits.out_of_memory() from None
        raise
    finally:
        done.set()
        watcher.join()


def in_time(items: Iterable[Item], began: float) -> Iterator[Item]:
    """The same limit of time, for work that is done an item at a time in Python."""
    limits = current_limits.get()
    for item in items:
        if limits and time.monotonic() - began > limits.seconds:
            raise limits.out_of_time()
        yield item
