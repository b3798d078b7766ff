"""The thread that seals one partition, and tries again when Kafka fails it."""

import itertools
import logging
import queue
import random
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stepseal.core.errors import ConfigurationError, LogUnavailable, NotFound
from stepseal.files import lock as file_lock
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.transport import KafkaTransport
from stepseal.stream.keys import KeyFolder
from stepseal.stream.log import MAX_BATCH_BYTES, MAX_BATCH_STEPS
from stepseal.stream.sealer import Sealer
from stepseal.stream.sequencer import Input, Sealed

logger = logging.getLogger(__name__)

_QUEUED_FETCHES = 4
# A transaction costs as much as a hundred steps, so let some gather, and for longer when many are coming.
_COMMIT_INTERVAL_S, _BUSY_COMMIT_INTERVAL_S, _BUSY_STEPS = 0.05, 0.15, 32
_CHECK_INTERVAL_S = 2.0

# Hashing a long step gives up the GIL. Passing it between partitions that often costs a tenth of the CPU.
_computing = threading.Lock()


class PartitionThread(threading.Thread):
    """Commits block on the broker, so each partition has its own thread."""

    def __init__(
        self,
        partition: int,
        log: KafkaLog,
        keys: KeyFolder,
        state: Path,
        fail: Callable[[BaseException], None],
    ) -> None:
        super().__init__(name=f"partition-{partition}", daemon=True)
        self.partition = partition
        self.stopping = threading.Event()
        self.outcomes: Counter[str] = Counter()
        self.sealing = False
        self.recoveries = 0
        self.lag_steps: int | None = None
        self.heard_at = time.monotonic()
        self._signed: tuple[int, float] | None = None  # The sealer's count of checkpoints, and when it last rose.
        self.idle_s = 1.0  # After this long with nothing from Faust, read the steps topic directly.
        self._log = log
        self._keys = keys
        self._state = state
        self._fail = fail
        self._fetches: queue.Queue[Sequence[Input]] = queue.Queue(_QUEUED_FETCHES)

    def offer(self, records: Sequence[Input]) -> bool:
        """Hand over one fetch. False means that the queue is full."""
        try:
            self._fetches.put_nowait(records)
        except queue.Full:
            return self.stopping.is_set()
        return True

    @property
    def checkpoint_age_s(self) -> float | None:
        return time.monotonic() - self._signed[1] if self._signed else None

    def run(self) -> None:
        try:
            genesis = self._log.keyring()
            lock, state_file = self._claim_state(genesis.ledger)
            transport = KafkaTransport(self._log, self.partition)
            sealer = Sealer(self.partition, genesis, transport, self._keys, state_file, _computing)
            try:
                with closing(transport), closing(sealer):
                    self._seal_until_stopped(sealer)
            finally:
                lock.release()
        except (OSError, sqlite3.Error) as error:
            cure = "free some space or delete it; it is rebuilt from the ledger"
            self._fail(ConfigurationError(f"can't use the state in {self._state} ({error}): {cure}"))
        except BaseException as error:
            self._fail(error)

    def _seal_until_stopped(self, sealer: Sealer) -> None:
        while not self.stopping.is_set():
            try:
                sealer.recover()
                logger.info("partition %d: sealing from entry %d", self.partition, sealer.tip.size)
                self._note_progress(sealer)
                self.sealing = True
                self._seal(sealer)
            except (LogUnavailable, NotFound) as error:
                logger.warning("partition %d: %s; recovering", self.partition, error)
                self.sealing = False
                self.recoveries += 1
                # If another worker fenced this one, the pause lets the group take the partition away.
                self.stopping.wait(random.uniform(1, 3))
                if isinstance(error, NotFound):  # A broker that has just started may not know the topic yet.
                    with suppress(LogUnavailable):
                        topics.check(self._log)

    def _seal(self, sealer: Sealer) -> None:
        progressed_at = checked_at = due_at = time.monotonic()
        while not self.stopping.is_set():
            records = self._gather(due_at) if sealer.needs_signing else self._take(max(self.idle_s / 5, 0.03))
            began = time.monotonic()
            if self._count(sealer.feed(records)):
                progressed_at = time.monotonic()
            else:
                sealer.sign()
            if began - progressed_at >= self.idle_s:
                # Faust may have started past the ledger's position, or be far behind it.
                for sealed in sealer.fetch(sealer.check_input()):
                    self._count([sealed])
                    self._note_progress(sealer)
                    if self.stopping.is_set():
                        break
                progressed_at = checked_at = time.monotonic()
            elif began - checked_at > _CHECK_INTERVAL_S:
                sealer.check_input()
                checked_at = began
            self._note_progress(sealer)
            due_at = began + (_BUSY_COMMIT_INTERVAL_S if len(records) >= _BUSY_STEPS else _COMMIT_INTERVAL_S)
        sealer.sign()

    def _note_progress(self, sealer: Sealer) -> None:
        self.heard_at = time.monotonic()
        self.lag_steps = max(sealer.input_end - sealer.tip.next_offset, 0)
        if not self._signed or self._signed[0] != sealer.checkpoints:
            self._signed = sealer.checkpoints, self.heard_at

    def _take(self, wait_s: float) -> Sequence[Input]:
        try:
            return self._fetches.get(timeout=max(wait_s, 0))
        except queue.Empty:
            return []

    def _gather(self, due_at: float) -> list[Input]:
        """What has come by then, or sooner half a batch."""
        records: list[Input] = []
        size_bytes = 0
        while len(records) < MAX_BATCH_STEPS // 2 and size_bytes < MAX_BATCH_BYTES // 2:
            if not (fetched := self._take(due_at - time.monotonic())):
                break
            records += fetched
            size_bytes += sum([len(record.value or b"") for record in fetched])
        return records

    def _count(self, batches: Iterable[Sealed]) -> int:
        outcomes = [outcome for sealed in batches for outcome, _ in sealed.outcomes]
        self.outcomes.update(outcomes)
        return len(outcomes)

    def _claim_state(self, ledger: str) -> tuple[FileLock, Path]:
        """Workers may share a folder. A frozen one keeps its file, so its successor takes the next."""
        self._state.mkdir(parents=True, exist_ok=True)
        for slot in itertools.count():
            file = self._state / f"{ledger}-{self.partition}-{slot}.db"
            lock = file_lock(file.with_suffix(".lock"))
            try:
                lock.acquire(timeout=2 if slot == 0 else 0)  # The last owner may be about to let go.
            except Timeout:
                continue
            return lock, file
        raise AssertionError
