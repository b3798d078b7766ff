"""Publishing through a spool: steps go to disk first, and a thread takes them on to Kafka or a server."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from stepseal.core.errors import ConsentRequired, IntegrityError, InvalidInput, LogUnavailable, StepsealError
from stepseal.files import at_fork
from stepseal.producers.publishers import spool
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.producers.publishers.receipt import Publisher, Receipt
from stepseal.stream.log import batches

logger = logging.getLogger(__name__)

COURIER = "stepseal-spool"  # The name of its thread.
_GATHER_S = 0.02
_ADOPT_INTERVAL_S = 5.0
_RETRY_S = 0.5


class _Closed(Exception):
    pass


class Carrier(Publisher, Protocol):
    """What takes steps from the spool to the log."""

    def drain(self, timeout_s: float) -> int:
        """Wait for the steps published so far. Returns how many the log has not accepted yet."""

    def abandon(self) -> None:
        """Drop whatever is still queued."""


class SpoolingPublisher:
    """A file is deleted only after the log has its steps. If it is sent twice, the sequencer drops the repeats."""

    def __init__(
        self,
        carrier: Carrier,
        root: Path,
        timeout_s: float,
        unavailable: Callable[[str], LogUnavailable],
        check: Callable[[Sequence[Outgoing]], None] = lambda _: None,
    ) -> None:
        self._check = check  # Raises for steps that the log is known to refuse.
        self._carrier, self._root, self._timeout_s, self._unavailable = carrier, root, timeout_s, unavailable
        self.start_afresh()
        _publishers.add(self)
        if any(self._root.glob("*.writer")):
            self._start()

    def start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._writer: spool.SpoolWriter | None = None
        self._courier: threading.Thread | None = None
        # Weak, so that an outage fills the disk and not the memory.
        self._receipts: WeakValueDictionary[int, Receipt] = WeakValueDictionary()
        self._delivered = 0
        self._adopted = False
        self._exiting = False
        self._trouble: Exception | None = None
        self._damage: IntegrityError | None = None
        self._refusal: StepsealError | None = None

    def publish(self, steps: Sequence[Outgoing], partition: int | None = None) -> list[Receipt]:
        if partition is not None:  # A control record's caller waits for it, and it must not arrive days later.
            self.catch_up()
            return self._carrier.publish(steps, partition)
        self._check(steps)
        receipts = [Receipt(step, self.settle) for step in steps]
        with self._changed:
            try:
                writer = self._writer = self._writer or spool.SpoolWriter(self._root)
                writer.append(steps)
            except OSError as error:
                raise LogUnavailable(f"can't write to the spool in {self._root}: {error.strerror}") from None
            self._receipts.update(enumerate(receipts, writer.count - len(steps)))
            self._start()
            self._changed.notify_all()
        if self._exiting:  # From a later exit handler: nothing will flush after this.
            self._leave()
        return receipts

    def flush(self, timeout: float | None = None) -> None:
        self.catch_up(timeout)
        self._raise_refusal()

    def catch_up(self, timeout: float | None = None) -> None:
        """Wait until the spool is empty."""
        timeout = self._timeout_s if timeout is None else timeout
        with self._changed:
            if self._courier is None:
                return
            target = self._writer.count if self._writer else 0
            if not self._changed.wait_for(lambda: self._adopted and self._delivered >= target, timeout):
                if self._writer:
                    with suppress(OSError):
                        self._writer.sync()
                what = f"{target - self._delivered:,} steps" if target > self._delivered else "earlier runs' steps"
                cause = f" ({self._trouble})" if self._trouble else ""
                raise self._unavailable(
                    f"{what} were not accepted within {timeout:g} s{cause}; they stay in the spool, {self._root}"
                )
        if self._damage:
            raise self._damage

    def settle(self, receipts: Sequence[Receipt], timeout: float | None = None) -> None:
        timeout = self._timeout_s if timeout is None else timeout
        deadline = time.monotonic() + timeout
        if any(receipt.delivery is None and receipt.outcome is None for receipt in receipts):
            self.catch_up(timeout)
        self._carrier.settle(receipts, max(deadline - time.monotonic(), 0))

    def written(self) -> dict[int, int]:
        return self._carrier.written()

    def close(self) -> None:
        if self._courier is None:
            self._carrier.close()
            return
        self._at_exit.cancel()
        try:
            self._leave()
        finally:
            with self._changed:
                self._closing.set()
                self._changed.notify_all()
            self._courier.join()
            self._carrier.abandon()
            self._carrier.close()
            if self._writer:
                self._writer.close()
            self._courier = self._writer = None
        self._raise_refusal()

    def _raise_refusal(self) -> None:
        """Once: the steps have been set aside, and later ones are not held up."""
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise refusal

    def _start(self) -> None:
        if self._courier is None:
            self._at_exit = Finalize(None, self._leave_at_exit, exitpriority=0)
            self._courier = threading.Thread(target=self._carry, name=COURIER, daemon=True)
            self._courier.start()

    def _leave(self) -> None:
        try:
            self.catch_up()
        except LogUnavailable as error:  # Nothing is lost, so this is no failure.
            logger.warning("%s. The next process to open it delivers them", error)

    def _leave_at_exit(self) -> None:
        self._exiting = True
        self._leave()

    def _carry(self) -> None:
        adopted_at = 0.0
        while not self._closing.is_set():
            try:
                if not self._adopted or time.monotonic() - adopted_at > _ADOPT_INTERVAL_S:
                    self._adopt()
                    adopted_at = time.monotonic()
                self._carry_oldest()
                self._trouble = None
            except _Closed:
                return
            except (StepsealError, OSError) as error:
                self._trouble = error
                self._carrier.abandon()
                self._closing.wait(_RETRY_S)

    def _adopt(self) -> None:
        """What ended writers left goes first, because this process may be continuing their sessions."""
        while True:
            try:
                for path in spool.orphans(self._root):
                    steps = spool.read_steps(path)
                    self._deliver(path, steps)
                    spool.discard(path, steps)
            except BlockingIOError:
                if self._adopted:
                    return
                if self._closing.wait(_GATHER_S):
                    raise _Closed from None
                continue
            with self._changed:
                self._adopted = True
                self._changed.notify_all()
            return

    def _carry_oldest(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closing.is_set() or (self._writer and self._writer.files), _ADOPT_INTERVAL_S
            )
            writer = self._writer
        if not writer or not writer.files or (len(writer.files) == 1 and self._closing.wait(_GATHER_S)):
            return
        with self._changed:
            file = writer.oldest()
        steps: list[Outgoing | None] = []
        with suppress(FileNotFoundError):
            steps = spool.read_steps(file.path)
        sent = self._deliver(file.path, steps)
        with suppress(FileNotFoundError):
            spool.discard(file.path, steps)
        with self._changed:
            if len(sent) == file.count:
                for number, each in enumerate(sent, file.first):
                    if receipt := self._receipts.pop(number, None):
                        receipt.delivery, receipt.reason, receipt.outcome = each.delivery, each.reason, each.outcome
            else:
                self._damage = IntegrityError(f"steps were lost: {file.path} was damaged or deleted before delivery")
            writer.files.popleft()
            self._delivered = file.first + file.count
            self._changed.notify_all()

    def _deliver(self, path: Path, steps: Sequence[Outgoing | None]) -> list[Receipt]:
        """Waits out an outage, or raises so that the file is tried again."""
        sent: list[Receipt] = []
        refused: list[tuple[Outgoing, StepsealError]] = []
        for batch in batches(filter(None, steps), lambda step: len(step.body)):  # Each fits the producer's queue.
            sent += self._send(batch, refused)
            while self._carrier.drain(0.1):
                if self._closing.is_set():
                    raise _Closed
        if refused:
            kept, first = spool.set_aside(path, [step for step, _ in refused]), refused[0][1]
            refusal = type(first)(f"{len(refused):,} spooled steps were refused, and are kept in {kept}: {first}")
            logger.error("%s", refusal)
            self._refusal = self._refusal or refusal
        return sent

    def _send(self, steps: Sequence[Outgoing], refused: list[tuple[Outgoing, StepsealError]]) -> list[Receipt]:
        """A batch is refused whole, so halve it until the steps at fault stand alone."""
        try:
            return self._carrier.publish(steps)
        except (InvalidInput, ConsentRequired) as error:
            if middle := len(steps) // 2:
                return self._send(steps[:middle], refused) + self._send(steps[middle:], refused)
            refused.append((steps[0], error))
            receipt = Receipt(steps[0], self.settle)
            receipt.outcome, receipt.reason = "rejected", str(error)
            return [receipt]


_publishers: WeakSet[SpoolingPublisher] = WeakSet()


def _start_afresh() -> None:
    for publisher in _publishers:
        publisher.start_afresh()


at_fork(after_in_child=_start_afresh)
