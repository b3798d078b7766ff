import os
import tempfile
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from stepseal import IntegrityError
from stepseal.stream import sealer, state
from stepseal.stream.kafka.records import entry_value
from tests.faults.crashing import before_each_line
from tests.faults.history import Violation, check
from tests.faults.simulation import Crash, Worker, World

SEEDS = int(os.environ.get("STEPSEAL_TEST_SEEDS", 10))
FAULTS = {
    "crash",
    "zombie fenced",
    "redelivery",
    "skipped input",
    "group offset moved",
    "unknown outcome committed",
    "unknown outcome aborted",
    "state deleted",
    "state stale",
    "state damaged",
}


@pytest.fixture
def tmp_path():
    """In memory where there is such a folder: SQLite's syncs would take most of the time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_faults_lose_double_and_fork_nothing(seed, tmp_path):
    assert World(seed, tmp_path).run(projected=seed % 5 == 0) > 100


def test_a_seed_repeats_its_run_and_two_seeds_meet_every_fault(tmp_path):
    worlds = [World(seed, tmp_path / str(number)) for number, seed in enumerate([1, 1, 2])]
    for world in worlds:
        world.run()
    assert worlds[0].seen == worlds[1].seen
    assert worlds[0].history.acknowledged == worlds[1].history.acknowledged
    assert set(worlds[0].seen + worlds[2].seen) >= FAULTS


def test_without_fencing_the_simulation_finds_the_fork(tmp_path):
    with pytest.raises((Violation, IntegrityError)):
        World(0, tmp_path, fencing=False).run()


def _calm_world(folder):
    world = World(0, folder)
    world.calm = True
    return world, world.workers[0]


def _work_and_restart(world, worker):
    for action in (None, Worker.feed, Worker.feed, "restart", None, Worker.fetch, Worker.sign):
        for _ in range(5):
            world.publish()
        if action == "restart":
            worker.kill()  # With an unsigned tail.
        else:
            worker.act(action)


def test_a_crash_before_any_line_of_the_sealer_loses_nothing(tmp_path):
    visits = Counter()
    with before_each_line([sealer, state], lambda frame: visits.update([(frame.f_code, frame.f_lineno)])):
        _work_and_restart(*_calm_world(tmp_path / "dry-run"))
    lines = {line: times for line, times in visits.items() if line[0].co_name not in ("_head_crc", "close")}
    assert len(lines) > 100

    folders = (tmp_path / str(number) for number in count())
    for line, times in lines.items():
        for visit in {1, times}:
            world, worker = _calm_world(next(folders))
            seen = count(1)

            def crash(frame, line=line, visit=visit, seen=seen):
                if (frame.f_code, frame.f_lineno) == line and next(seen) == visit:
                    raise Crash

            with before_each_line([sealer, state], crash):
                _work_and_restart(world, worker)
            world.workers = [worker]  # It must recover from its own state file.
            world.settle()
            check(world.broker, world.history)
            assert world.seen["crash"] == 1 or line[0].co_name == "_with_rows", line  # That one is cached.


@pytest.mark.parametrize("forgery", ["junk", "altered", "beyond the input"])
def test_a_tail_that_someone_else_wrote_is_never_signed(forgery, tmp_path):
    world, worker = _calm_world(tmp_path)
    _work_and_restart(world, worker)
    record = b"s0", b'{"session_id":"s0","agent_id":"a","step_type":"decision","content":"approve"}'
    world.broker.publish(*record)
    (entry,) = sealer.seal(worker.sealer.tip, world.broker.steps[-1:], worker.sealer._state).entries
    worker.kill()
    if forgery == "altered":
        world.broker.steps[-1].value = record[1].replace(b"approve", b"decline")
    if forgery == "beyond the input":
        world.broker.steps.pop()
        world.broker.steps_end -= 1
    world.broker.end_transaction([b"junk" if forgery == "junk" else entry_value(entry)], 0, True)
    notes = set(world.history.notes)

    with pytest.raises(IntegrityError, match="someone else wrote to the entries topic"):
        worker.act()
    assert world.history.notes == notes


def test_a_ledger_cut_behind_a_workers_back_is_not_signed_again(tmp_path):
    world, worker = _calm_world(tmp_path)
    _work_and_restart(world, worker)
    worker.kill()
    del world.broker.entries[2:]

    with pytest.raises(IntegrityError, match="no longer holds"):
        worker.act()
