"""The worker's process."""

import sys
from contextlib import closing

from stepseal.backend.parts import Backend
from stepseal.core.errors import ConfigurationError
from stepseal.daemons.metrics import WorkerWatch, serving
from stepseal.daemons.process import log_with_times
from stepseal.stream.kafka import topics
from stepseal.stream.kafka.log import KafkaLog


def run_worker(backend: Backend, host: str, port: int | None) -> None:
    """Until SIGTERM or SIGINT. `host` and `port` are for /health and /metrics."""
    if backend.cluster is None:
        raise ConfigurationError(
            "this is for kafka:// ledgers; an embedded one seals its own steps, and needs no worker"
        )
    if sys.platform == "win32":
        raise ConfigurationError("the worker runs on Linux and macOS; on Windows, run it in a container or WSL")
    from stepseal.stream.kafka.worker import Worker  # Windows has no Faust.

    log_with_times()
    with closing(KafkaLog(backend.cluster)) as log:
        topics.check(log)
    worker = Worker(backend.cluster, backend.keys, backend.settings.state or backend.local_folder("state"))
    with serving(WorkerWatch(worker), host, port):
        worker.run()
