"""Which workers run. Through aiokafka, because describing a group can abort librdkafka."""

import asyncio

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient

from stepseal.core.errors import ConfigurationError, LogUnavailable
from stepseal.retries import retry
from stepseal.stream.kafka.cluster import Cluster
from stepseal.stream.kafka.deadlines import within
from stepseal.stream.kafka.security import aiokafka_options

FORMAT_MARK = "-format-2"  # Ends a worker's client id. One of version 0.1 has no such mark.


def old_workers(cluster: Cluster) -> list[str]:
    """The hosts of those that know only format 1. One that was killed counts until its session times out."""

    def attempt() -> list[str]:
        with cluster.errors():
            return within(cluster.timeout_s, lambda: asyncio.run(_old_workers(cluster)))

    return retry(attempt, LogUnavailable, cluster.timeout_s, 0.2)


async def _old_workers(cluster: Cluster) -> list[str]:
    admin = AIOKafkaAdminClient(bootstrap_servers=cluster.servers, **aiokafka_options(cluster.settings))
    try:
        await admin.start()
        (answer,) = await admin.describe_consumer_groups([cluster.group])
        ((code, _, _, _, _, members, *_),) = answer.groups
        if code:
            raise errors.for_code(code)
    except errors.GroupAuthorizationFailedError:
        raise ConfigurationError(f"can't tell which workers run: allow Describe on the group {cluster.group}") from None
    except (errors.KafkaError, OSError) as error:
        raise cluster.unavailable(f"can't tell which workers run: {error!r}") from None
    finally:
        await admin.close()
    return [host.lstrip("/") for _, client_id, host, *_ in members if not client_id.endswith(FORMAT_MARK)]
