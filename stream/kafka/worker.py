"""The Faust worker. Faust joins the group and fetches; `Sealer` does the writing."""

import asyncio
import dataclasses
import logging
import signal
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import faust

from stepseal.core.errors import LogUnavailable, StepsealError
from stepseal.retries import retry
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.batches import split
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.input import FETCH_BYTES, never_create
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.members import FORMAT_MARK
from stepseal.stream.kafka.partition import PartitionThread
from stepseal.stream.kafka.security import aiokafka_options
from stepseal.stream.kafka.shared import Shared
from stepseal.stream.kafka.slots import writers_allowed
from stepseal.stream.keys import KeyFolder

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 10
_ATTEMPT_S = 5  # How long a request may go unanswered before it is made afresh, with the default `timeout_s`.
_CROWD = 8  # With more partitions than this, idle ones give up their writers.


class _WholeFetch:
    """Stands in for aiokafka's reader of a fetch, and gives Faust one record whose value is the compressed batches.

    aiokafka would unpack the whole fetch at once, and Faust spends far more on a record than sealing does.
    """

    producer_id, is_control_batch = None, False

    def __init__(self, fetched: bytes) -> None:
        self._batches, self._given = split(fetched), False

    def has_next(self) -> bool:
        return bool(self._batches) and not self._given

    def size_in_bytes(self) -> int:
        return 0  # Asked when there is no whole batch; any more, and aiokafka would skip an offset.

    def next_batch(self) -> "_WholeFetch":
        self._given, self.next_offset = True, self._batches[-1].end
        return self

    def __iter__(self) -> Iterator[Any]:
        unused = {"key": None, "headers": (), "timestamp": 0, "timestamp_type": 0, "checksum": None}
        yield SimpleNamespace(offset=self.next_offset - 1, value=self._batches, **unused)


class _Untouched(faust.Schema):  # type: ignore[type-arg]
    def loads_key(self, app: Any, message: Any, **_: Any) -> Any:
        return None

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class Worker:
    """Any number can share a ledger's partitions. `run` returns on SIGTERM or SIGINT."""

    def __init__(self, cluster: Cluster, keys: KeyFolder, state: Path) -> None:
        self._cluster = cluster
        # Partitions try for ever, so giving up early only gets them past a dead broker or connection sooner.
        attempt_s = max(min(cluster.timeout_s, _ATTEMPT_S), cluster.timeout_s / 6)
        self.log = KafkaLog(dataclasses.replace(cluster, timeout_s=attempt_s))
        self.threads: dict[int, PartitionThread] = {}
        self.joined = False
        self._keys = keys
        self._state = state
        self._error: BaseException | None = None
        self._stop = asyncio.Event()

    def run(self) -> None:
        # Fetched now, so that no hook blocks on them.
        self._shared, self._brokers = retry(
            lambda: (Shared(self.log), self.log.brokers()), LogUnavailable, self._cluster.timeout_s, 0.2
        )
        with (
            tempfile.TemporaryDirectory() as unused,  # Faust insists on a folder for tables.
            patch("aiokafka.consumer.fetcher.MemoryRecords", _WholeFetch),
            # It only logs about acks, which are off, and it crashes on a partition that has just been reassigned.
            patch("faust.transport.drivers.aiokafka.Consumer.verify_event_path", lambda *_: None),
        ):
            asyncio.run(self._run(unused))
        self.log.close()
        if self._error:
            raise self._error

    async def _run(self, datadir: str) -> None:
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stop.set)
        app = _app(self.log.cluster, datadir)
        steps = app.topic(self.log.cluster.steps_topic, schema=_Untouched(), acks=False)
        app.agent(steps, name="sequencer")(self._hand_over)
        app.on_partitions_assigned.connect(self._assigned)  # type: ignore[arg-type]
        app.finalize()

        watcher = asyncio.create_task(self._run_faust(app))
        await self._stop.wait()
        await asyncio.to_thread(self._stop_threads, set(self.threads))
        with suppress(Exception):  # Leaving the group politely only speeds up the next rebalance.
            await asyncio.wait_for(app.stop(), _STOP_TIMEOUT_S)
        watcher.cancel()

    async def _run_faust(self, app: faust.App) -> None:
        try:
            await app.start()
            await app.wait_until_stopped()
        except Exception as error:
            self._fail(self.log.cluster.unavailable(f"Faust failed: {error!r}"))
        if not self._stop.is_set():
            self._fail(self.log.cluster.unavailable(f"Faust stopped: {app.crash_reason!r}"))

    async def _hand_over(self, stream: Any) -> None:
        try:
            async for event in stream.events():
                # A fetch with no thread to take it is dropped: whoever owns the partition reads the gap.
                thread = self.threads.get(event.message.partition)
                while thread and not thread.offer(event.value):
                    await asyncio.sleep(0.005)
        except Exception as error:  # Faust would restart the agent and say nothing.
            self._fail(error)

    async def _assigned(self, _app: Any, assigned: set[Any], **_: Any) -> None:
        """Partitions that stay are not interrupted. Fencing, not this hook, keeps two writers apart."""
        owned = {each.partition for each in assigned}
        for partition in self.threads.keys() - owned:
            self.threads.pop(partition).stopping.set()
        try:
            if any(partition >= self.log.keyring().partitions for partition in owned):
                await asyncio.to_thread(topics.check, self.log)
            self._shared.writers.count = writers_allowed(max(len(owned), 1), self._brokers)
            self._shared.crowded = len(owned) > _CROWD
        except StepsealError as error:
            self._fail(error)
        if not self._stop.is_set() and not self._error:
            for partition in owned - self.threads.keys():
                thread = PartitionThread(partition, self.log, self._keys, self._state, self._fail, self._shared)
                self.threads[partition] = thread
                thread.start()
        self.joined = True
        logger.info("assigned partitions: %s", sorted(owned))

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        with suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(self._stop.set)

    def _stop_threads(self, partitions: set[int]) -> None:
        threads = [thread for partition in partitions if (thread := self.threads.get(partition))]
        for thread in threads:
            thread.stopping.set()
        for thread in threads:
            thread.join(_STOP_TIMEOUT_S / len(threads))


def _app(cluster: Cluster, datadir: str) -> faust.App:
    never_create(cluster.steps_topic)
    settings = cluster.settings
    options = aiokafka_options(settings)
    tls = options["ssl_context"]
    credentials: Any = None
    if tokens := options["sasl_oauth_token_provider"]:
        credentials = faust.OAuthCredentials(oauth_cb=tokens, ssl_context=tls)
    elif options["security_protocol"].startswith("SASL"):
        credentials = faust.SASLCredentials(
            username=options["sasl_plain_username"],
            password=options["sasl_plain_password"],
            mechanism=options["sasl_mechanism"],
            ssl_context=tls,
        )
    session_timeout_s = int(settings.get("session.timeout.ms", 10_000)) / 1000
    return faust.App(
        cluster.group,
        broker=[f"kafka://{server}" for server in cluster.servers.split(",")],
        broker_credentials=credentials,
        ssl_context=tls,
        broker_client_id=f"{settings.get('client.id', 'stepseal')}{FORMAT_MARK}",
        broker_session_timeout=session_timeout_s,
        broker_heartbeat_interval=int(settings.get("heartbeat.interval.ms", session_timeout_s * 100)) / 1000,
        # Joining can take a whole rebalance. Any longer, and a dead connection keeps a worker out of its group.
        broker_rebalance_timeout=session_timeout_s,
        broker_request_timeout=session_timeout_s + 2,
        broker_check_crcs=False,  # Each batch is checked as it is unpacked.
        consumer_auto_offset_reset="earliest",
        consumer_max_fetch_size=int(settings.get("max.partition.fetch.bytes", FETCH_BYTES)),
        stream_buffer_maxsize=8,
        stream_wait_empty=False,
        datadir=datadir,
        store="memory://",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        worker_redirect_stdouts=False,
    )
