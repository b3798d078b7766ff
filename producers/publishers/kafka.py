"""Publishing to Kafka: queued at once, durable after `flush`."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from confluent_kafka import KafkaException, Producer

from stepseal.core.errors import StepsealError
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.producers.publishers.outgoing import Outgoing
from stepseal.producers.publishers.receipt import Receipt
from stepseal.stream.kafka import forking
from stepseal.stream.kafka.cluster import steps_message_bytes
from stepseal.stream.kafka.deadlines import discard
from stepseal.stream.kafka.limit import StepLimit
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.outcomes import find_outcomes

logger = logging.getLogger(__name__)

MAX_QUEUED_STEPS = 100_000
_COLLECT_EVERY_STEPS = 512
_TUNING = {
    "compression.type": "lz4",
    "linger.ms": 20,
    "queue.buffering.max.kbytes": 65536,
    "topic.metadata.propagation.max.ms": 3000,
}
_REQUIRED = {
    "enable.idempotence": True,
    "enable.gapless.guarantee": True,  # A step that fails must not be overtaken by later ones.
    "acks": "all",
    "message.timeout.ms": 0,  # Never expire early steps while later ones land.
    "partitioner": "murmur2_random",
    "message.max.bytes": steps_message_bytes(MAX_STEP_BYTES),
    "delivery.report.only.error": False,
}


class _Delivered(NamedTuple):
    partition: int
    offset: int
    received_ms: int


class KafkaPublisher:
    """Once a step has failed for good, every later call raises: success never covers a hole."""

    def __init__(self, log: KafkaLog, flush_at_exit: bool = True, limit_file: Path | None = None) -> None:
        self._log = log
        self._cluster = log.cluster
        self._topic = log.cluster.steps_topic
        self._flushes_at_exit = flush_at_exit
        self._written: dict[int, int] = {}
        self._limit = StepLimit(log.cluster, limit_file)
        self._can_wait = limit_file is not None  # Behind a spool, which tries again.
        self._reset()
        forking.owners.add(self)

    def _reset(self) -> None:
        self._producer: Producer | None = None
        self._starting = threading.Lock()
        self._at_exit: Finalize[None] | None = None
        self._pending: deque[Receipt] = deque()
        self._collecting = threading.RLock()
        self._collected = self._uncollected = 0
        self._exiting = False
        self._failure: StepsealError | None = None

    def check(self, steps: Sequence[Outgoing], surely: bool = False) -> None:
        """Refuse steps that are over this ledger's limit."""
        for step in steps:
            self._limit.check(len(step.body), surely)

    def publish(self, steps: Sequence[Outgoing], partition: int | None = None) -> list[Receipt]:
        self.check(steps, self._can_wait)
        producer = self._producer
        if producer is None:
            producer = self._start()
        receipts = []
        for step in steps:
            if self._failure:
                raise self._failure
            receipt = Receipt(step, self.settle)
            # The callback is a C function, so a signal handler that raises can't lose a report half-way.
            report: dict[Any, Any] = {}
            receipt.delivery = report
            arguments = (self._topic, step.body, step.session_id, -1 if partition is None else partition)
            try:
                if len(self._pending) >= MAX_QUEUED_STEPS:
                    raise BufferError
                producer.produce(*arguments, report.__setitem__)
            except (BufferError, KafkaException):
                self._produce_when_there_is_room(producer, arguments, report)
            self._pending.append(receipt)
            receipts.append(receipt)
            self._uncollected += 1
            if self._uncollected >= _COLLECT_EVERY_STEPS:
                self._uncollected = 0
                self._collect(producer)
        if self._exiting:  # From a later exit handler: nothing will flush after this.
            self.flush()
        return receipts

    def flush(self, timeout: float | None = None) -> None:
        timeout = self._cluster.timeout_s if timeout is None else timeout
        if left := self.drain(timeout):
            raise self._cluster.unavailable(
                f"{left:,} steps were not accepted within {timeout:g} s; they stay queued until this ledger is closed"
            )

    def drain(self, timeout_s: float) -> int:
        """Wait for the steps published so far. Returns how many the broker has not accepted yet."""
        producer, deadline = self._producer, time.monotonic() + timeout_s
        with self._collecting:  # Other threads may go on publishing; only what came before counts.
            target = self._collected + len(self._pending)
        while producer is not None and self._collected < target and not self._failure:
            producer.flush(max(0, min(0.05, deadline - time.monotonic())))
            self._collect(producer)
            if time.monotonic() >= deadline:
                break
        if self._failure:
            raise self._failure
        return max(target - self._collected, 0)

    def settle(self, receipts: Sequence[Receipt], timeout: float | None = None) -> None:
        timeout = self._cluster.timeout_s if timeout is None else timeout
        deadline = time.monotonic() + timeout
        waiting = [receipt for receipt in receipts if receipt.outcome is None]
        if not all(isinstance(receipt.delivery, _Delivered) for receipt in waiting):
            self.flush(timeout)
        by_partition: dict[int, dict[int, Receipt]] = defaultdict(dict)
        for receipt in waiting:
            if not isinstance(receipt.delivery, _Delivered):
                raise self._cluster.unavailable("the step was not delivered by this process")
            by_partition[receipt.delivery.partition][receipt.delivery.offset] = receipt
        for partition, by_offset in by_partition.items():
            since_ms = min(receipt.delivery.received_ms for receipt in by_offset.values())
            step_ids = {offset: receipt.step_id for offset, receipt in by_offset.items()}
            outcomes = find_outcomes(self._log, partition, step_ids, since_ms, deadline)
            for offset, receipt in by_offset.items():
                receipt.outcome, receipt.reason = outcomes[offset]

    def written(self) -> dict[int, int]:
        return dict(self._written)

    def close(self) -> None:
        timeout = self._cluster.timeout_s
        try:
            if left := self.drain(timeout):
                raise self._cluster.unavailable(
                    f"{left:,} steps were not accepted within {timeout:g} s, and may be lost; "
                    "STEPSEAL_SPOOL keeps steps through an outage"
                )
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Drop whatever is still queued. The next step gets a new producer."""
        producers = [] if self._producer is None else [self._producer]
        if self._at_exit:
            self._at_exit.cancel()
        self._reset()
        discard(producers)

    def leave_clients(self) -> Any:
        producer = self._producer  # What the parent queued is the parent's to deliver.
        self._written = {}
        self._reset()
        return producer

    def _start(self) -> Producer:
        with self._starting, self._cluster.errors():
            if self._producer is None:
                producer = Producer(self._cluster.config(_TUNING, _REQUIRED))
                if self._flushes_at_exit:  # Unlike atexit, this also runs when a multiprocessing child ends.
                    self._at_exit = Finalize(None, self._flush_at_exit, exitpriority=0)
                self._producer = producer
            return self._producer

    def _flush_at_exit(self) -> None:
        self._exiting = True
        try:
            self.flush()
        except StepsealError as error:
            logger.error("steps were lost at exit: %s", error)

    def _collect(self, producer: Producer, wait_s: float = 0) -> None:
        """Read delivery reports, oldest step first."""
        try:
            producer.poll(wait_s)
        except KafkaException as error:
            self._fail(error.args[0])
        with self._collecting:
            pending, written = self._pending, self._written
            while pending and (report := pending[0].delivery):
                if type(report) is dict:
                    ((failure, message),) = report.items()
                    if failure is not None:
                        self._fail(failure)
                        return
                    partition, offset = message.partition(), message.offset()
                    if offset is None or offset < 0:  # A retry that the broker had already written.
                        offset = written.get(partition, 0)
                    written[partition] = max(written.get(partition, 0), offset + 1)
                    pending[0].delivery = _Delivered(partition, offset, message.timestamp()[1])
                self._collected += 1
                pending.popleft()

    def _fail(self, error: Any) -> None:
        if self._failure is None:
            explained = self._cluster.explain(error)
            self._failure = type(explained)(f"{explained}. Steps since the last flush may be lost; open it again")

    def _produce_when_there_is_room(
        self, producer: Producer, arguments: tuple[str, bytes, str, int], report: dict[Any, Any]
    ) -> None:
        deadline = time.monotonic() + self._cluster.timeout_s
        while True:
            self._collect(producer, 0.02)
            if self._failure:
                raise self._failure
            if len(self._pending) < MAX_QUEUED_STEPS:
                with suppress(BufferError), self._cluster.errors():
                    return producer.produce(*arguments, report.__setitem__)
            if time.monotonic() > deadline:
                raise self._cluster.unavailable("the queue of undelivered steps is full; this step was not taken")
