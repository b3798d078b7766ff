"""What ten times as much hostile input costs each reader. Linux only, for the peak of memory."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from stepseal import Ledger
from stepseal.server.sandbox import SqlLimits
from tests.hostile.readers import READERS, allow
from tests.hostile.shapes import FAMILIES
from tests.server.running import running

SIZE = 500
TARGET = "<= 13"
_SESSIONS = 7
_LEAST_S, _LEAST_MIB = 0.05, 16  # Below these, a ratio is noise.


def scaling(runs, folder, scale, families=FAMILIES, readers=READERS):
    for family in families:
        sizes = [max(1, round(SIZE * scale)) * times for times in (1, 10)]
        places = [folder / f"{family.__name__}-{size}" for size in sizes]
        sessions = [_alone(_fill, place, family, size) for place, size in zip(places, sizes, strict=True)]
        for name in readers:
            small, large = (_alone(_cost, name, *each) for each in zip(places, sessions, strict=True))
            cpu, memory = large[0] / max(small[0], _LEAST_S), large[1] / max(small[1], _LEAST_MIB)
            shown = (
                f"{small[0]:.2f} to {large[0]:.2f} CPU-s ({cpu:.1f}×), "
                f"{small[1]:.0f} to {large[1]:.0f} MiB ({memory:.1f}×)"
            )
            report.figure(f"{family.__name__}, {name}", max(cpu, memory), TARGET, shown)


def _alone(work, *given):
    """In a process of its own, so that it finds no memory that another has freed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "stepseal.service.operations.listings"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *given).result()


def _fill(place, family, size):
    steps = list(family(size))
    with Ledger.open(place) as ledger:
        ledger.log_steps(steps)
        allow(ledger, steps)
        ledger.query("SELECT 1")
    return list(dict.fromkeys(each["session_id"] for each in steps))[:_SESSIONS]


def _cost(name, place, sessions):
    with Ledger.open(place) as ledger, running(ledger, sql_limits=SqlLimits(seconds=3600)) as server:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before_mib, began = _peak_mib(), time.process_time()
        server.http.timeout = None
        READERS[name](server, sessions)
        return time.process_time() - began, _peak_mib() - before_mib


def _peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
