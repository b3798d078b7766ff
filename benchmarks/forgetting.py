"""Erasing one subject, beside a rebuild of the same ledger."""

from benchmarks import corpus
from benchmarks.report import note, ratio, seconds
from stepseal import Ledger

BATCH_STEPS = 1000
SPREAD_SESSIONS = 20


def forgetting(runs, folder, scale):
    """One subject has a single session. Another has sessions from the ledger's start to its end."""
    steps, batches = corpus.fleet(runs), max(int(1000 * scale), SPREAD_SESSIONS)
    with Ledger.open(folder / "ledger") as ledger:
        note("writing")
        for number in range(batches):
            ledger.log_steps(corpus.take(steps, BATCH_STEPS))
            if number % (batches // SPREAD_SESSIONS) == 0:
                ledger.log_steps(_session(runs, "spread", number))
            if number == batches // 2:
                ledger.log_steps(_session(runs, "single", number))
        note("rebuilding")
        rebuild_s = seconds(ledger.rebuild)
        ledger.query("select count(*) from steps")
        for subject, whose in (("single", "one session"), ("spread", "sessions in every segment")):
            erase_s = seconds(lambda: _erase(ledger, subject))
            work = f"Erasing a subject with {whose}, among {batches * BATCH_STEPS:,} steps"
            ratio(work, erase_s, "rebuild", rebuild_s, "s", "<= 0.1")


def _session(runs, subject, number):
    return [step | {"session_id": f"{subject}-{number}", "subject_id": subject} for step in runs[number % len(runs)]]


def _erase(ledger, subject):
    (erasure,) = ledger.erase(subject_id=subject, reason="benchmark")["erasures"]
    assert erasure["status"] == "done"
