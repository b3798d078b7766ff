"""The thread that seals one partition, and tries again when Kafka fails it."""

import itertools
import logging
import queue
import random
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stepseal.core.errors import ConfigurationError, LogUnavailable, NotFound
from stepseal.files import lock as file_lock
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.batches import Batch
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.shared import Shared
from stepseal.stream.kafka.transport import KafkaTransport
from stepseal.stream.keys import KeyFolder
from stepseal.stream.log import MAX_BATCH_STEPS
from stepseal.stream.sealer import Sealer
from stepseal.stream.sequencer import Input, Sealed

logger = logging.getLogger(__name__)

_QUEUED_BYTES = 2**21  # Still compressed.
_SMALL_BATCH_BYTES = 2**22  # Unpacked. A partition that needs more waits for its turn.
# A transaction costs as much as a hundred steps, so let some gather, and for longer when many are coming.
_COMMIT_INTERVAL_S, _BUSY_COMMIT_INTERVAL_S, _BUSY_STEPS = 0.05, 0.15, 32
_CHECK_INTERVAL_S = 2.0
_TURN_S = 1.0  # With a writer, while other partitions wait for one.
_REST_AFTER_S = 5.0


class PartitionThread(threading.Thread):
    """Commits block on the broker, so each partition has its own thread."""

    def __init__(
        self,
        partition: int,
        log: KafkaLog,
        keys: KeyFolder,
        state: Path,
        fail: Callable[[BaseException], None],
        shared: Shared | None = None,
    ) -> None:
        super().__init__(name=f"partition-{partition}", daemon=True)
        self.partition = partition
        self.stopping = threading.Event()
        self.outcomes: Counter[str] = Counter()
        self.sealing = False
        self._writing = False
        self.recoveries = 0
        self.lag_steps: int | None = None
        self.heard_at = time.monotonic()
        self._signed: tuple[int, float] | None = None  # The sealer's count of checkpoints, and when it last rose.
        self.idle_s = 1.0  # After this long with nothing from Faust, read the steps topic directly.
        self._log = log
        self._keys = keys
        self._state = state
        self._fail = fail
        self._shared = shared or Shared(log)
        self._fetches: queue.Queue[Sequence[Batch]] = queue.Queue()
        self._offered_bytes = self._taken_bytes = self._unpacked_bytes = 0

    def offer(self, batches: Sequence[Batch]) -> bool:
        """Hand over one fetch. False means that the queue is full."""
        if self._offered_bytes - self._taken_bytes >= _QUEUED_BYTES:
            # Waiting for this partition would hold up the others. It reads for itself what it has missed.
            return not self._writing or self.stopping.is_set()
        self._offered_bytes += sum([len(batch.data) for batch in batches])
        self._fetches.put(batches)
        return True

    @property
    def checkpoint_age_s(self) -> float | None:
        return time.monotonic() - self._signed[1] if self._signed else None

    def run(self) -> None:
        try:
            genesis = self._log.keyring()
            lock, state_file = self._claim_state(genesis.ledger)
            transport = KafkaTransport(self._log, self.partition, self._reserve)
            sealer = Sealer(self.partition, genesis, transport, self._keys, state_file, self._shared.computing)
            try:
                with closing(transport), closing(sealer):
                    self._seal_until_stopped(sealer, transport)
            finally:
                lock.release()
        except (OSError, sqlite3.Error) as error:
            cure = "free some space or delete it; it is rebuilt from the ledger"
            self._fail(ConfigurationError(f"can't use the state in {self._state} ({error}): {cure}"))
        except BaseException as error:
            self._fail(error)

    def _seal_until_stopped(self, sealer: Sealer, transport: KafkaTransport) -> None:
        while not self.stopping.is_set():
            try:
                self._take_a_turn(sealer, transport)
                self._rest(sealer)
            except (LogUnavailable, NotFound) as error:
                logger.warning("partition %d: %s; recovering", self.partition, error)
                self.sealing = False
                self.recoveries += 1
                self._log.reconnect()
                # If another worker fenced this one, the longer pause lets the group take the partition away.
                self.stopping.wait(random.uniform(1, 3) if "fence" in str(error) else random.uniform(0.3, 1))
                if isinstance(error, NotFound):  # A broker that has just started may not know the topic yet.
                    with suppress(LogUnavailable):
                        topics.check(self._log)

    def _take_a_turn(self, sealer: Sealer, transport: KafkaTransport) -> None:
        """Seal for as long as this partition should have a writer, which costs threads and open files."""
        shared = self._shared
        try:
            if not sealer.checkpoints:
                shared.first_recoveries.take(self)
            shared.writers.take(self)
            if self.stopping.is_set():  # The partition may be another worker's by now.
                return
            sealer.recover()
            shared.first_recoveries.give(self)
            self._release()
            if not self.sealing:
                logger.info("partition %d: sealing from entry %d", self.partition, sealer.tip.size)
            self._note_progress(sealer)
            self.sealing = self._writing = True
            self._seal(sealer)
            sealer.sign()
            self._note_progress(sealer)
        finally:
            self._writing = False
            self._release()
            transport.close()
            shared.first_recoveries.give(self)
            shared.writers.give(self)

    def _seal(self, sealer: Sealer) -> None:
        turn_began = busy_at = progressed_at = checked_at = due_at = time.monotonic()
        if self._fetches.empty() and sealer.input_end > sealer.tip.next_offset and sealer.checkpoints > 1:
            progressed_at -= self.idle_s  # It was woken by steps that Faust has not brought.

        def is_over() -> bool:
            now = time.monotonic()
            if self._shared.writers.wanted:
                return self.stopping.is_set() or now - turn_began > _TURN_S or not self._has_work(sealer)
            return self.stopping.is_set() or (self._shared.crowded and now - busy_at > _REST_AFTER_S)

        def consume(batches: Iterable[Sealed]) -> int:
            nonlocal busy_at
            count = 0
            for outcomes in map(lambda sealed: sealed.outcomes, batches):  # noqa: C417 - so that no batch lingers.
                self.outcomes.update(outcome for outcome, _ in outcomes)
                count, busy_at = count + len(outcomes), time.monotonic()
                self._release()
                self._note_progress(sealer)
                if is_over():  # What is left is read again from the topic.
                    break
            self._release()
            return count

        while not is_over():
            batches = self._gather(due_at) if sealer.needs_signing else self._take(max(self.idle_s / 2, 0.03))
            began = time.monotonic()
            if count := consume(sealer.feed(self._records(batches, sealer.tip.next_offset))):
                progressed_at = time.monotonic()
            else:
                sealer.sign()
            if began - progressed_at >= self.idle_s:
                # Faust may have started past the ledger's position, or be far behind it.
                if not self._is_caught_up(sealer):
                    consume(sealer.fetch(sealer.check_input()))
                progressed_at = checked_at = time.monotonic()
            elif began - checked_at > _CHECK_INTERVAL_S:
                sealer.check_input()
                checked_at = began
            self._note_progress(sealer)
            due_at = began + (_BUSY_COMMIT_INTERVAL_S if count >= _BUSY_STEPS else _COMMIT_INTERVAL_S)

    def _rest(self, sealer: Sealer) -> None:
        """With no writer, until there is something to seal."""
        while not self.stopping.is_set():
            if not self._is_caught_up(sealer):
                sealer.check_input()
            self._note_progress(sealer)
            if self._has_work(sealer):
                return
            with self._fetches.not_empty:
                self._fetches.not_empty.wait_for(lambda: self._fetches.queue, 1)

    def _has_work(self, sealer: Sealer) -> bool:
        return not self._fetches.empty() or sealer.input_end > sealer.tip.next_offset

    def _is_caught_up(self, sealer: Sealer) -> bool:
        """As far as is known without a request of this partition's own."""
        ends, tip = self._shared.input_ends() if self.idle_s else None, sealer.tip
        if ends is None or sealer.input_end > tip.next_offset:
            return False
        return (ends.topic_id, ends.offsets[self.partition]) == (tip.keyring.steps_topic_id, tip.next_offset)

    def _records(self, batches: Iterable[Batch], start: int) -> Iterator[Input]:
        for batch in batches:
            if batch.end > start:
                yield from batch.records(self._reserve)

    def _reserve(self, size_bytes: int) -> None:
        self._unpacked_bytes += size_bytes
        if self._unpacked_bytes > _SMALL_BATCH_BYTES:
            self._shared.large_batches.take(self)

    def _release(self) -> None:
        self._unpacked_bytes = 0
        self._shared.large_batches.give(self)

    def _note_progress(self, sealer: Sealer) -> None:
        self.heard_at = time.monotonic()
        self.lag_steps = max(sealer.input_end - sealer.tip.next_offset, 0)
        if not self._signed or self._signed[0] != sealer.checkpoints:
            self._signed = sealer.checkpoints, self.heard_at

    def _take(self, wait_s: float) -> Sequence[Batch]:
        try:
            batches = self._fetches.get(timeout=max(wait_s, 0))
        except queue.Empty:
            return []
        self._taken_bytes += sum([len(batch.data) for batch in batches])
        return batches

    def _gather(self, due_at: float) -> list[Batch]:
        """What has come by then, or sooner half of what one checkpoint may cover."""
        batches: list[Batch] = []
        count, most_bytes = 0, self._taken_bytes + 2 * _QUEUED_BYTES
        while count < MAX_BATCH_STEPS // 2 and self._taken_bytes < most_bytes:
            if not (fetched := self._take(due_at - time.monotonic())):
                break
            batches += fetched
            count += sum([batch.count_records for batch in fetched])
        return batches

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
