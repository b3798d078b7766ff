"""The part of `Ledger` that says how it is running."""

import time
from typing import Any

from stepseal.core.errors import ConfigurationError, IntegrityError, NotFound
from stepseal.ledger.base import Base

_RATE_WINDOW_S = 60


class Operating(Base):
    def status(self) -> dict[str, Any]:
        """Lag, rates, rejections and checkpoint age for each partition, as JSON data. Waits for no worker."""
        from stepseal.projections.store.tally import tally
        from stepseal.stream.activity import embedded_activity
        from stepseal.stream.embedded.log import EmbeddedLog

        backend, problems = self._backend, list[str]()
        log, since_ms = backend.log, int((time.time() - _RATE_WINDOW_S) * 1000)
        keyring, worker_running = log.keyring(), None
        if isinstance(log, EmbeddedLog):
            activities = [embedded_activity(log, since_ms)]
        else:
            from stepseal.stream.kafka.activity import has_workers, kafka_activity, refusals
            from stepseal.stream.kafka.log import KafkaLog

            assert isinstance(log, KafkaLog)
            problems += refusals(log)
            if not (worker_running := has_workers(log)):
                problems.append("no worker is running, so nothing is being sealed: start `stepseal worker`")
            try:
                activities = [kafka_activity(log, partition, since_ms) for partition in range(keyring.partitions)]
            except NotFound:
                if not problems:
                    raise
                activities = []  # A topic is gone, and `problems` says which.

        partitions = []
        for partition, activity in enumerate(activities):
            try:
                projected, rejected = tally(log, backend.projection_folder(), partition, activity.entries)
            except (IntegrityError, ConfigurationError) as error:
                projected, rejected = 0, None
                problems.append(str(error))
            partitions.append(
                {
                    "partition": partition,
                    "entries": activity.entries,
                    "rejected": rejected,
                    "steps_per_s": round(activity.recent_steps / _RATE_WINDOW_S, 2),
                    "waiting_steps": activity.waiting_steps,
                    "oldest_waiting_s": _age_s(activity.oldest_waiting_ms),
                    "checkpoint_age_s": _age_s(activity.signed_ms),
                    "unprojected_entries": max(activity.entries - projected, 0),
                }
            )
        return {
            "location": backend.location,
            "ledger": keyring.ledger,
            "worker_running": worker_running,
            "problems": list(dict.fromkeys(problems)),
            "partitions": partitions,
        }


def _age_s(time_ms: int | None) -> float | None:
    return None if time_ms is None else round(max(time.time() - time_ms / 1000, 0), 1)
