"""The real Sealer over a model of Kafka. Everything that happens follows from the seed."""

import json
import random
import shutil
from collections import Counter
from types import SimpleNamespace

from stepseal import LogUnavailable
from stepseal.projections.store.projection import Projection
from stepseal.stream.kafka.records import checkpoint_value, entry_value, runs
from stepseal.stream.keys import KeyFolder, genesis_entry
from stepseal.stream.sealer import Sealer
from stepseal.stream.sequencer import Record
from tests.faults.history import History, check, numbered


class Crash(BaseException):
    pass


class Broker:
    """One partition of both topics. It is also a Log, for the projector and the checker."""

    def __init__(self, keys):
        self.genesis = keys.create_genesis(1, "steps")
        self.steps, self.steps_end = [], 0
        self.entries, self.entries_end = [], 0
        self.group_offset = self.epoch = 0
        self.undecided = None  # A transaction whose writer never heard back.
        entry, tip = genesis_entry(self.genesis, 0, 0)
        self.end_transaction([entry_value(entry), checkpoint_value(keys.sign_checkpoint(tip), 0)], 0, True)

    def publish(self, key, value):
        self.steps.append(Record(self.steps_end, self.steps_end, key, value))
        self.steps_end += 1

    def end_transaction(self, values, group_offset, commits):
        if commits:
            self.entries += enumerate(values, self.entries_end)
            self.group_offset = group_offset
        self.entries_end += len(values) + 1  # Aborted records and the marker take offsets too.

    def keyring(self):
        return self.genesis

    def ends(self):
        return [self.entries_end]

    def read(self, _partition, position=0):
        return runs(
            SimpleNamespace(offset=lambda at=at: at, value=lambda value=value: value)
            for at, value in list(self.entries)
            if at >= position
        )


class Connection:
    """A Transport. Anything can happen before and after each thing that it does."""

    def __init__(self, world):
        self.world, self.broker, self.epoch = world, world.broker, None

    def fence(self):
        self.world.meanwhile()
        self.world.decide()
        self.epoch = self.broker.epoch = self.broker.epoch + 1
        self.world.meanwhile()

    def read_ledger(self, position):
        self.world.meanwhile()
        yield from self.broker.read(0, position)
        self.world.meanwhile()

    def input_topic_id(self):
        return "steps"

    def input_range(self):
        self.world.meanwhile()
        return 0, self.broker.steps_end

    def read_input(self, start, end):
        self.world.meanwhile()
        yield from [record for record in self.broker.steps if start <= record.offset < end]
        self.world.meanwhile()

    def commit(self, runs, next_offset, keyring=None):
        world, broker, values, last_note = self.world, self.broker, [], 0
        for run in runs:
            values += map(entry_value, run.entries)
            if run.note:
                world.history.notes.add(run.note)  # A reader of aborted records would have it.
                last_note = len(values)
                values.append(checkpoint_value(run.note, run.next_offset))
        world.meanwhile()
        if self.epoch != broker.epoch and world.fencing:
            world.seen["zombie fenced"] += 1
            raise LogUnavailable("fenced")
        if world.chance(0.08):
            broker.undecided = values, next_offset
            raise world.random.choice([LogUnavailable("timed out"), Crash()])
        position = broker.entries_end + last_note
        broker.end_transaction(values, next_offset, True)
        world.meanwhile()
        return position


class Worker:
    """What a partition's thread does with its sealer, one action at a time, fed as unreliably as Faust may."""

    def __init__(self, world, folder):
        self.world, self.folder, self.stale = world, folder, folder.with_suffix(".stale")
        self.sealer, self.recovered, self.frozen, self.cursor = None, False, False, 0
        folder.mkdir()

    def act(self, action=None):
        self.frozen = True
        try:
            if not self.recovered:
                self._recover()
            else:
                (action or self.world.random.choice([Worker.feed] * 4 + [Worker.sign, Worker.fetch]))(self)
        except LogUnavailable:
            self.recovered = False
        except Crash:
            self.world.seen["crash"] += 1
            self.kill()
        finally:
            self.frozen = False

    def _recover(self):
        world = self.world
        if not self.sealer:
            self.sealer = Sealer(0, world.broker.genesis, Connection(world), world.keys, self.folder / "state.db")
            self.cursor = world.broker.group_offset
        self.sealer.recover()
        self.recovered = True

    def feed(self):
        world = self.world
        if world.chance(0.2):
            jump = world.random.randint(-20, 10)
            world.seen["redelivery" if jump < 0 else "skipped input"] += 1
            self.cursor += jump
        records = [each for each in world.broker.steps if each.offset >= self.cursor][: world.random.randint(1, 9)]
        self.cursor = records[-1].offset + 1 if records else self.cursor
        list(self.sealer.feed(records))

    def sign(self):
        self.sealer.sign()

    def fetch(self):
        list(self.sealer.fetch(self.sealer.check_input()))

    def kill(self):
        if self.sealer:
            self.sealer.close()  # Whatever the state file had not committed is gone, as after a kill.
        self.sealer, self.recovered = None, False

    def meddle_with_state(self):
        self.kill()
        fault = self.world.random.choice(["deleted", "copied", "stale", "damaged", "damaged"])
        if fault == "copied":
            shutil.rmtree(self.stale, ignore_errors=True)
            shutil.copytree(self.folder, self.stale)
        elif fault == "damaged":
            damage(self.folder, self.world.random)
        elif fault == "deleted" or self.stale.exists():
            shutil.rmtree(self.folder)
            self.folder.mkdir() if fault == "deleted" else shutil.copytree(self.stale, self.folder)
        else:
            return
        self.world.seen[f"state {fault}"] += 1


def damage(folder, random):
    """Cut short, or flip bits of, each state file. Only bytes in use, since most of a page is empty."""
    for file in sorted([*folder.glob("*.db"), *folder.glob("*.db-wal")]):
        data = bytearray(file.read_bytes())
        if random.random() < 0.2:
            del data[int(len(data) * random.random()) :]
        else:
            for _ in range(random.choice([1, 1, 8])):
                at, bit = int(len(data) * random.random()), random.randrange(8)
                if (at := len(data) - len(data[at:].lstrip(b"\0"))) < len(data):
                    data[at] ^= 1 << bit
        file.write_bytes(data)


class World:
    def __init__(self, seed, folder, *, fencing=True):
        self.random, self.folder, self.fencing = random.Random(seed), folder, fencing
        self.keys = KeyFolder(folder / "keys")
        self.broker = Broker(self.keys)
        self.history, self.seen = History(), Counter()
        self.workers = [Worker(self, folder / f"worker-{number}") for number in range(3)]
        self.calm = False
        self._retryable = []

    def run(self, actions=250, projected=False):
        projection, owner = self.folder / "projection" if projected else None, self.workers[0]
        for number in range(actions):
            if self.chance(0.05):
                owner = self.random.choice(self.workers)  # A rebalance that the old owner doesn't hear of.
            if self.chance(0.05):
                owner.meddle_with_state()
            if self.chance(0.03):
                self.broker.group_offset = self.random.choice([0, self.broker.steps_end, 10**6])
                self.seen["group offset moved"] += 1
            if projected and number == actions // 2:
                Projection(self.broker, projection, 0).catch_up()
            self.publish()
            owner.act()
        self.settle()
        return check(self.broker, self.history, projection)

    def settle(self):
        """With no more faults, one worker must finish the job."""
        self.calm = True
        for worker in self.workers:
            worker.kill()
        last = self.random.choice(self.workers)
        for action in (None, Worker.fetch, Worker.sign):
            last.act(action)
        last.kill()
        assert self.broker.group_offset == self.broker.steps_end

    def chance(self, probability):
        return not self.calm and self.random.random() < probability

    def publish(self):
        kind = self.random.random()
        if kind < 0.05:
            self.broker.publish(b"s0", b"junk")
            self.history.junk += 1
        elif kind < 0.1:
            self.broker.steps_end += 1  # An offset with no record.
        elif kind < 0.3 and self._retryable:
            self.broker.publish(*self.random.choice(self._retryable))
        else:
            producer, session = f"p{self.random.randrange(3)}", f"s{self.random.randrange(6)}"
            number = self.history.acknowledged[producer, session]
            ids = {} if producer == "p0" else {"idempotency_key": f"{producer}-{number}"}
            record = session.encode(), json.dumps(numbered(producer, session, number, **ids)).encode()
            self.broker.publish(*record)
            self.history.acknowledged[producer, session] += 1
            if ids:
                self._retryable.append(record)

    def decide(self):
        if self.broker.undecided:
            commits = self.random.random() < 0.5
            self.broker.end_transaction(*self.broker.undecided, commits)
            self.broker.undecided = None
            self.seen[f"unknown outcome {'committed' if commits else 'aborted'}"] += 1

    def meanwhile(self):
        """The calling worker stands still while the rest of the world moves."""
        if self.chance(0.1):
            self.publish()
        if self.chance(0.05):
            self.decide()
        if self.chance(0.04) and (awake := [worker for worker in self.workers if not worker.frozen]):
            other = self.random.choice(awake)
            for _ in range(self.random.randint(1, 3)):
                other.act()
        if self.chance(0.015):
            raise Crash
        if self.chance(0.015):
            raise LogUnavailable("the broker is down")
