"""Inject faults into real processes and brokers on loopback, and judge the ledger that they leave.

The seed fixes the faults and their order, but not the timing of real processes.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.brokers import LocalBroker, local_cluster
from tests.faults.rigs import ClusterRig, EmbeddedRig, OwnBrokerRig
from tests.sites import Site


@contextmanager
def embedded(folder, dice):
    with Site.embedded(folder / "site") as site:
        yield EmbeddedRig(site, dice)


@contextmanager
def one_broker(folder, dice):
    with LocalBroker(folder / "kafka") as broker, Site.on_kafka(broker.address, folder / "site", 3) as site:
        yield OwnBrokerRig(site, dice, [broker])


@contextmanager
def three_brokers(folder, dice):
    with (
        local_cluster(folder) as brokers,
        Site.on_kafka(",".join(broker.address for broker in brokers), folder / "site", 3) as site,
    ):
        yield ClusterRig(site, dice, brokers)


SHARES = {embedded: 0.4, one_broker: 0.5, three_brokers: 0.1}


def plan(kinds, count, dice):
    """Every kind comes up once before any comes up again."""
    faults = []
    while len(faults) < count:
        faults += dice.sample(kinds, len(kinds))
    return faults[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="how many in all (100)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=[stage.__name__ for stage in SHARES], help="put them all in one stage")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("--faults must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding ends the processes that were started.

    counts = {stage: int(arguments.faults * share) for stage, share in SHARES.items()}
    counts[one_broker] += arguments.faults - sum(counts.values())
    if arguments.only:
        counts = {stage: arguments.faults for stage in SHARES if stage.__name__ == arguments.only}
    folder, began = Path(tempfile.mkdtemp(prefix="stepseal-chaos-")), time.monotonic()
    print(f"Seed {arguments.seed}. If the run fails, its logs stay in {folder}", flush=True)

    done, summary = 0, []
    for stage, count in counts.items():
        name = stage.__name__
        if not count:
            continue
        dice = random.Random(f"{arguments.seed} {name}")
        with stage(folder / name, dice) as rig:
            faults = plan(rig.faults(), count, dice)
            for fault in faults:
                done, started = done + 1, time.monotonic()
                print(f"{done:4}/{arguments.faults} {name}: {fault}", end="", flush=True)
                rig.inject(fault)
                print(f", recovered in {time.monotonic() - started:.1f} s", flush=True)
            steps = rig.judge()
        kinds = ", ".join(f"{times} {fault}" for fault, times in sorted(Counter(faults).items()))
        summary.append(f"{name}: {steps:,} steps and {len(rig.history.notes):,} checkpoints after {kinds}")
    print(*summary, sep="\n")
    print(f"{done} faults in {time.monotonic() - began:.0f} s: no acknowledged step was lost, doubled or forked.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
