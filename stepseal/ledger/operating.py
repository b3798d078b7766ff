"""The part of `Ledger` that says how it is running."""

import time
from typing import Any

from stepseal.core.errors import ConfigurationError, IntegrityError
from stepseal.ledger.base import Base

_RATE_WINDOW_S = 60


class Operating(Base):
    def status(self) -> dict[str, Any]:
        """Lag, rates, rejections and checkpoint age for each partition, as JSON data. Waits for no worker."""
        from stepseal.projections.store.tally import tally

        backend, log, keyring = self._backend, self._backend.log, self._backend.log.keyring()
        activities, worker_running, problems = backend.upkeep.health(int((time.time() - _RATE_WINDOW_S) * 1000))
        partitions = []
        for partition, activity in enumerate(activities):
            try:
                projected, rejected = tally(log, backend.projection.load(partition), partition, activity.entries)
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
