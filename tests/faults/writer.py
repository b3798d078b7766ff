"""A program that publishes numbered steps until it is stopped, and notes in a file how many were acknowledged."""

import os
import signal
import sys
import time
from itertools import count

from stepseal import Ledger, LogUnavailable

SESSIONS = [f"session-{number}" for number in range(12)]
ROUND_STEPS = 2  # For each session.


def main(name, tally_file):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    parent, tally, acknowledged, refusals = os.getppid(), os.open(tally_file, os.O_WRONLY), 0, 0
    with Ledger.open() as ledger:
        for first in count(0, ROUND_STEPS):
            steps = [
                {"session_id": session, "agent_id": name, "step_type": "observation", "content": [name, number]}
                | {"idempotency_key": f"{name}-{number}"}
                for number in range(first, first + ROUND_STEPS)
                for session in SESSIONS
            ]
            while acknowledged == first:
                if os.getppid() != parent:
                    return
                try:
                    ledger.log_steps(steps)
                    if "STEPSEAL_SPOOL" not in os.environ:  # A spool promises as much against a kill.
                        ledger.flush(2)
                    acknowledged += ROUND_STEPS
                except LogUnavailable:
                    refusals += 1
                os.pwrite(tally, b"%12d %12d" % (acknowledged, refusals), 0)
                time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
