"""The steps that the benchmarks write: runs from a file or a generator, interleaved as a fleet's are."""

import itertools
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path

from stepseal import InvalidInput, Ledger

LIVE_SESSIONS = 2000
_IDENTITY = ("session_id", "step_id", "idempotency_key", "salt", "logged_at", "created_at")


def from_file(path):
    """Whatever `stepseal import` makes of the file, as one list of steps for each run."""
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Ledger.open(folder) as ledger:
        if problems := ledger.import_file(Path(path)).problems:  # Figures from part of a corpus would mislead.
            raise InvalidInput(problems[0].describe(str(path)))
        for entry in ledger.entries():
            if entry.step:
                runs[entry.session_id].append({k: v for k, v in json.loads(entry.body).items() if k not in _IDENTITY})
    if not runs:
        raise InvalidInput(f"{path} holds no steps")
    return list(runs.values())


def generated(count=400):
    """Support runs of made-up words, about as long and as heavy as real ones."""
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(8000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(low, high):
        return " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(low, high)))

    def run(number):
        yield {"step_type": "observation", "content": text(20, 200), "metadata": {"role": "user"}}
        for turn in range(rng.randint(3, 13)):
            tool = rng.choice(words[100:112])
            call = {"name": tool, "tool_call_id": f"call_{number}_{turn}", "metadata": {"tool": tool}}
            yield {
                "step_type": "reasoning",
                "content": text(15, 90),
                "metrics": {"output_tokens": rng.randint(20, 400)},
            }
            yield {"step_type": "tool_call", "content": tool, "input": {"id": f"app-{rng.randint(1000, 9999)}"}, **call}
            yield {"step_type": "tool_result", "content": text(10, 220), **call}
        outcome = rng.choice(["approved", "approved", "refused"])
        yield {
            "step_type": "conclusion",
            "content": text(10, 40),
            "reasoning": {"decision": outcome, "confidence": 0.9},
        }
        yield {"step_type": "session_end", "content": outcome}

    return [[{"agent_id": f"agent-{number % 8}", **step} for step in run(number)] for number in range(count)]


def fleet(runs, length=None):
    """Steps without end. Each session is a run under a new random id, cut or repeated to `length` if given."""
    rng = random.Random()

    def session():
        ids = {"session_id": f"{rng.getrandbits(96):024x}"}
        run = rng.choice(runs)
        return (step | ids for step in (itertools.islice(itertools.cycle(run), length) if length else run))

    live = [session() for _ in range(LIVE_SESSIONS)]
    while True:
        at = int(rng.random() * LIVE_SESSIONS)
        if (step := next(live[at], None)) is None:
            live[at] = session()
        else:
            yield step


def take(steps, count):
    return list(itertools.islice(steps, count))
