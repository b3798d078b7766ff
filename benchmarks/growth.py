"""One ledger on Kafka, from 1M steps to 10M, in sessions of ten steps."""

import os
import random
import statistics
import time
from pathlib import Path

import psutil

from benchmarks import corpus, fleet
from benchmarks.report import figure, folder_bytes, note, projection_bytes, ratio, seconds

_AHEAD_STEPS = 200_000  # The publisher stays this far ahead, so the pipeline is never idle.
_MERGE_TIMEOUT_S = 300


def growth(runs, folder, scale, broker):
    million, steps = int(1_000_000 * scale), corpus.fleet(runs, length=10)
    with fleet.new_site(broker, folder / "growth") as site:
        ledger = site.open()
        processes = {"worker": site.start("worker"), "projector": site.start("project", "--no-index")}
        receipts, rates, reads = [], [], []
        # Starting the processes and a cold broker would slow the first million, and so flatter the tenth.
        warm = million // 20
        _ingest(ledger, steps, 0, warm)
        for done in range(10):
            count = million if done else million - warm
            before, began = sum(map(fleet.cpu_s, processes.values())), time.perf_counter()
            receipts += _ingest(ledger, steps, (done + 1) * million - count, count)
            used_s = sum(map(fleet.cpu_s, processes.values())) - before
            rates.append((count / (time.perf_counter() - began), count / used_s))
            note(f"{(done + 1) * million:,} steps: {rates[-1][0]:,.0f}/s, {rates[-1][1]:,.0f}/CPU-s")
            if done in (0, 9):
                reads.append(_read_ms(ledger, random.sample(receipts, min(len(receipts), 60)), processes["projector"]))

        small = f"at {million:,}"
        ratio("Ingest, tenth million", rates[-1][0], "first", rates[0][0], "steps/s", ">= 0.7")
        ratio("Ingest, tenth million", rates[-1][1], "first", rates[0][1], "steps/CPU-s", ">= 0.7")
        ratio(f"Replay at {10 * million:,} steps", reads[1][0], small, reads[0][0], "ms", "<= 3")
        ratio(f"Lookup by audit id at {10 * million:,} steps", reads[1][1], small, reads[0][1], "ms", "<= 3")
        for name, process in processes.items():
            figure(f"Peak memory of the {name}, MB", _peak_mb(process), "<= 1000")
        figure("Segment files", sum(len(each.files) for each in ledger._service.backend.projection.snapshots()))
        figure("Bytes a step, projection", projection_bytes(ledger) / (10 * million))
        figure("Bytes a step, worker's state", folder_bytes(site.settings["state"]) / (10 * million))
        for kind in ("steps", "entries"):
            if stored := folder_bytes(folder, f"kafka/**/{site.log.cluster.name}.{kind}-*/*.log"):
                figure(f"Bytes a step, {kind} topic", stored / (10 * million))

        for process in processes.values():
            fleet.stop(process)
        began = time.perf_counter()
        restarted = [site.start("worker"), site.start("project", "--no-index")]
        _ingest(ledger, steps, 10 * million, 100)
        figure("Restart of both until a new step is queryable, s", time.perf_counter() - began)
        figure("CPU seconds that took", sum(map(fleet.cpu_s, restarted)))


def _ingest(ledger, steps, before, count):
    """Returns a few receipts, once every step is queryable."""
    receipts = []
    for at in range(0, count, 5000):
        fleet.wait_for(lambda: fleet.projected(ledger), before + at - _AHEAD_STEPS)
        receipts.append(ledger.log_steps(corpus.take(steps, min(5000, count - at)))[0])
    ledger.flush()
    fleet.wait_for(lambda: fleet.projected(ledger), before + count)
    return receipts


def _read_ms(ledger, receipts, projector):
    if all(psutil.Process(projector.pid).cpu_percent(1) > 20 for _ in range(_MERGE_TIMEOUT_S)):  # Let a merge finish.
        raise TimeoutError("the projector is still busy")

    def replay(session_id):
        trace = ledger.replay_session(session_id)
        assert trace.chain_valid and trace.steps

    times = [
        (seconds(lambda: replay(each.session_id)), seconds(lambda: ledger.replay(each.audit_id))) for each in receipts
    ]
    return [1000 * statistics.median(each) for each in zip(*times, strict=True)]


def _peak_mb(process):
    if os.uname().sysname != "Linux":
        return psutil.Process(process.pid).memory_info().rss / 1e6
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
