"""The Faust worker. Faust joins the group and fetches; `Sealer` does the writing."""

import asyncio
import dataclasses
import logging
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import faust

from stepseal.core.errors import StepsealError
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.log import KafkaLog
from stepseal.stream.kafka.partition import PartitionThread
from stepseal.stream.kafka.security import sasl_mechanism, tls_context
from stepseal.stream.kafka.watchdog import Watchdog
from stepseal.stream.keys import KeyFolder

logger = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 10
_STUCK_S = 10
_PROBE_S = 2


class _WholeFetches:
    """A ConsumerScheduler. Faust spends far more on a record than sealing does, so it gets one a fetch."""

    def iterate(self, records: Mapping[Any, list[Any]]) -> Iterator[tuple[Any, Any]]:
        for partition, fetched in records.items():
            if fetched:
                yield partition, dataclasses.replace(fetched[-1], key=None, value=fetched)


class _Untouched(faust.Schema):  # type: ignore[type-arg]
    def loads_key(self, app: Any, message: Any, **_: Any) -> Any:
        return None

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class Worker:
    """Any number can share a ledger's partitions. `run` returns on SIGTERM or SIGINT."""

    def __init__(self, cluster: Cluster, keys: KeyFolder, state: Path) -> None:
        self.log = KafkaLog(cluster)
        self.threads: dict[int, PartitionThread] = {}
        self.joined = False
        self._keys = keys
        self._state = state
        self._watchdog = Watchdog(cluster.timeout_s)
        self._error: BaseException | None = None
        self._stop = asyncio.Event()

    def run(self) -> None:
        self.log.keyring()  # Fetched now, so that no hook blocks on it.
        with tempfile.TemporaryDirectory() as unused:  # Faust insists on a folder for tables.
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
        watchdog = asyncio.create_task(self._watch_threads())
        await self._stop.wait()
        watchdog.cancel()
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
        if any(partition >= self.log.keyring().partitions for partition in owned):
            try:
                await asyncio.to_thread(topics.check, self.log)
            except Exception as error:
                self._fail(error)
        if not self._stop.is_set() and not self._error:
            for partition in owned - self.threads.keys():
                self._start_thread(partition)
        self.joined = True
        logger.info("assigned partitions: %s", sorted(owned))

    def _start_thread(self, partition: int, replaced: PartitionThread | None = None) -> None:
        thread = PartitionThread(partition, self.log, self._keys, self._state, self._fail)
        if replaced:  # Counters must not fall.
            thread.outcomes, thread.recoveries = replaced.outcomes.copy(), replaced.recoveries + 1
        self.threads[partition] = thread
        thread.start()

    async def _watch_threads(self) -> None:
        with closing(KafkaLog(dataclasses.replace(self.log.cluster, timeout_s=_PROBE_S))) as probe:
            while True:
                await asyncio.sleep(1)
                if self._watchdog.look(self.threads.values()):
                    # In an outage the call mostly returns with the broker, and a new thread must rebuild its state.
                    with suppress(StepsealError):
                        await asyncio.to_thread(probe.describe, self.log.cluster.steps_topic)
                        await asyncio.sleep(_STUCK_S)
                        self._replace_stuck_threads()

    def _replace_stuck_threads(self) -> None:
        """A blocked call can't be interrupted. The new thread fences the old one, which then only ends."""
        for old, where in self._watchdog.look(self.threads.values()).items():
            logger.warning("partition %d is stuck, and gets a new thread. It was at:\n%s", old.partition, where)
            old.stopping.set()
            self._start_thread(old.partition, old)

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
    settings = cluster.settings
    tls, credentials = tls_context(settings), None
    if mechanism := sasl_mechanism(settings):
        credentials = faust.SASLCredentials(
            username=settings.get("sasl.username"),
            password=settings.get("sasl.password"),
            mechanism=mechanism,
            ssl_context=tls,
        )
    session_timeout_s = int(settings.get("session.timeout.ms", 10_000)) / 1000
    return faust.App(
        cluster.group,
        broker=[f"kafka://{server}" for server in cluster.servers.split(",")],
        broker_credentials=credentials,
        ssl_context=tls,
        broker_client_id=settings.get("client.id", "stepseal"),
        broker_session_timeout=session_timeout_s,
        broker_heartbeat_interval=int(settings.get("heartbeat.interval.ms", session_timeout_s * 100)) / 1000,
        broker_request_timeout=max(90.0, session_timeout_s),
        consumer_auto_offset_reset="earliest",
        consumer_max_fetch_size=int(settings.get("max.partition.fetch.bytes", 2**19)),
        ConsumerScheduler=_WholeFetches,
        stream_buffer_maxsize=8,
        stream_wait_empty=False,
        datadir=datadir,
        store="memory://",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        worker_redirect_stdouts=False,
    )
