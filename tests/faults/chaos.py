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

from tests.brokers import local_cluster
from tests.faults.machine import Clock, Disk, enter_private_mounts
from tests.faults.network import ProxiedBroker
from tests.faults.outages import RESUME_S, ClusterRig, OwnBrokerRig, OwnMachineRig
from tests.sites import Site


@contextmanager
def embedded(folder, dice):
    with Disk(folder / "disk") as disk, Site(disk.folder, folder / "site", projection=folder / "projection") as site:
        yield OwnMachineRig(site, dice, disk, Clock(folder / "clock"))


@contextmanager
def one_broker(folder, dice):
    clock = Clock(folder / "broker-clock")
    with ProxiedBroker(folder / "kafka", env=clock.env) as broker:
        yield from _on_kafka(OwnBrokerRig, folder, dice, [broker], clock)


@contextmanager
def three_brokers(folder, dice):
    with local_cluster(folder, kind=ProxiedBroker) as brokers:
        yield from _on_kafka(ClusterRig, folder, dice, brokers, None)


def _on_kafka(rig, folder, dice, brokers, broker_clock):
    address = ",".join(broker.address for broker in brokers)
    with Disk(folder / "disk") as disk, Site.on_kafka(address, folder / "site", 3) as site:
        site.settings["state"] = disk.folder / "state"
        site.env["STEPSEAL_STATE"] = str(site.settings["state"])
        yield rig(site, dice, brokers, disk, Clock(folder / "clock"), broker_clock)


SHARES = {embedded: 0.4, one_broker: 0.45, three_brokers: 0.15}
KINDS = {embedded: OwnMachineRig.faults(), one_broker: OwnBrokerRig.faults(), three_brokers: ClusterRig.faults()}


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
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=sorted({kind for kinds in KINDS.values() for kind in kinds}),
        metavar="KIND",
        help="inject these, in this order, in each stage that has them, instead of --faults: %(choices)s",
    )
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("--faults must be at least 1")
    enter_private_mounts()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding ends the processes that were started.

    counts = {stage: int(arguments.faults * share) for stage, share in SHARES.items()}
    counts[one_broker] += arguments.faults - sum(counts.values())
    if arguments.only:
        counts = {stage: arguments.faults for stage in SHARES if stage.__name__ == arguments.only}
    dice = {stage: random.Random(f"{arguments.seed} {stage.__name__}") for stage in counts}
    plans = {stage: plan(KINDS[stage], count, dice[stage]) for stage, count in counts.items()}
    if arguments.kinds:
        plans = {stage: [kind for kind in arguments.kinds if kind in KINDS[stage]] for stage in counts}
    total = sum(map(len, plans.values()))
    folder, began = Path(tempfile.mkdtemp(prefix="stepseal-chaos-")), time.monotonic()
    print(f"Seed {arguments.seed}. If the run fails, its logs stay in {folder}", flush=True)

    done, summary, late = 0, [], []
    for stage, faults in plans.items():
        name = stage.__name__
        if not faults:
            continue
        with stage(folder / name, dice[stage]) as rig:
            for fault in faults:
                done, started = done + 1, time.monotonic()
                print(f"{done:4}/{total} {name}: {fault}", end="", flush=True)
                rig.inject(fault)
                print(f", recovered in {time.monotonic() - started:.1f} s", flush=True)
            steps = rig.judge()
        kinds = ", ".join(f"{times} {fault}" for fault, times in sorted(Counter(faults).items()))
        summary.append(f"{name}: {steps:,} steps and {len(rig.history.notes):,} checkpoints after {kinds}")
        if resumed_s := getattr(rig, "resumed_s", None):
            late += rig.late
            longest = ", ".join(f"{fault} {max(times):.1f} s" for fault, times in sorted(resumed_s.items()))
            summary.append(f"{name}: longest until sealing resumed, of {RESUME_S} s allowed: {longest}")
    print(*summary, sep="\n")
    print(f"{done} faults in {time.monotonic() - began:.0f} s: no acknowledged step was lost, doubled or forked.")
    if late:
        sys.exit(f"But sealing took over {RESUME_S} s to resume after {'; '.join(late)}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
