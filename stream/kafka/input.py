"""Fetching from the steps topic. Through aiokafka, because librdkafka can't leave a batch compressed."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

import aiokafka.client
from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.structs import TopicPartition

from stepseal.core.errors import ConfigurationError, LogUnavailable
from stepseal.retries import retry
from stepseal.stream.kafka.batches import Batch, split
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.deadlines import answer
from stepseal.stream.kafka.security import aiokafka_options

FETCH_BYTES = 2**19
_RETRY_S = 0.2

logging.getLogger("aiokafka").addHandler(logging.NullHandler())
_steps_topics: set[str] = set()


def never_create(topic: str) -> None:
    """aiokafka has no setting for this, and would have a broker make a deleted topic again, with one partition."""
    _steps_topics.add(topic)
    aiokafka.client.MetadataRequest = lambda topics: MetadataRequest(topics, _steps_topics.isdisjoint(topics or ()))


class InputReader:
    """Safe to share between threads."""

    def __init__(self, cluster: Cluster) -> None:
        never_create(cluster.steps_topic)
        self._cluster = cluster
        self._options = aiokafka_options(cluster.settings)
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        threading.Thread(target=self._serve, name="stepseal-input", daemon=True).start()

    def batches(self, partition: int, start: int, end: int) -> Iterator[Batch]:
        """Those that hold any offset in [start, end), committed or not."""

        def attempt() -> list[Batch]:
            fetching = asyncio.run_coroutine_threadsafe(self._fetch(partition, start, deadline), self._loop)
            with self._cluster.errors():
                return answer(fetching, deadline - time.monotonic())

        while start < end:
            deadline = time.monotonic() + self._cluster.timeout_s
            for batch in retry(attempt, LogUnavailable, self._cluster.timeout_s, _RETRY_S):
                if batch.start < end:
                    yield batch
                start = batch.end

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self._drop(self._client))

    async def _fetch(self, partition: int, offset: int, deadline: float) -> list[Batch]:
        cluster, topic, client = self._cluster, self._cluster.steps_topic, None
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                client = await self._connected()
                leader = client.cluster.leader_for_partition(TopicPartition(topic, partition))
                if leader is None or leader < 0:
                    raise errors.LeaderNotAvailableError
                request = FetchRequest(0, 1, FETCH_BYTES, 0, [(topic, [(partition, offset, FETCH_BYTES)])])
                ((_, ((_, code, *_, fetched),)),) = (await client.send(leader, request)).topics
            if code:
                raise errors.for_code(code)
        except errors.TopicAuthorizationFailedError:
            raise ConfigurationError(f"{cluster}: reading {topic} was refused; allow Read on it") from None
        except (errors.KafkaError, OSError) as error:
            await self._drop(client)  # What it knows of leaders may be stale, or its connection dead.
            raise cluster.unavailable(f"can't read {topic}: {error!r}") from None
        if batches := split(fetched):
            return batches
        raise cluster.unavailable(f"{topic} gave nothing at offset {offset}")  # A new leader's end lags for a moment.

    async def _connected(self) -> Any:
        async with self._connecting:
            if self._client is None:
                client = aiokafka.client.AIOKafkaClient(
                    bootstrap_servers=self._cluster.servers,
                    client_id=self._cluster.settings.get("client.id", "stepseal"),
                    request_timeout_ms=int(self._cluster.timeout_s * 1000),
                    **self._options,
                )
                try:
                    await client.bootstrap()
                    await client.add_topic(self._cluster.steps_topic)
                except BaseException:
                    await client.close()
                    raise
                self._client = client
            return self._client

    async def _drop(self, client: Any) -> None:
        if client is not None and client is self._client:
            self._client = None
            await client.close()
