"""Commands for operators: init, worker, project, status, rebuild, backup, restore."""

import logging
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepseal import ConfigurationError, IntegrityError, InvalidInput, Ledger
from stepseal.cli import shell
from stepseal.core.text import as_text

if TYPE_CHECKING:
    from stepseal.stream.kafka.log import KafkaLog

MetricsHost = Annotated[str, typer.Option(help="Where to serve /health and /metrics.")]
MetricsPort = Annotated[int | None, typer.Option(min=1, max=65535, help="Serve /health and /metrics on this port.")]
Replicas = Annotated[int | None, typer.Option(min=1, help="Default: up to 3, as the cluster allows.")]

_SCRAPE_TIMEOUT_S = 4
_REPEAT_S = 10
_STATUS_COLUMNS = {
    "partition": "partition",
    "entries": "entries",
    "rejected": "rejected",
    "steps_per_s": "steps/s",
    "waiting_steps": "waiting",
    "oldest_waiting_s": "oldest waiting (s)",
    "checkpoint_age_s": "checkpoint age (s)",
    "unprojected_entries": "not projected",
}


def register(app: typer.Typer) -> None:
    for command in (init, worker, project, status, rebuild, backup, restore):
        app.command(rich_help_panel=shell.OPERATE)(command)


def init(
    partitions: Annotated[int | None, typer.Option(min=1, max=4096, help="Fixed for good. Default: 4.")] = None,
    replicas: Replicas = None,
    resume: Annotated[bool, typer.Option("--resume", help="Record that input was lost, and go on.")] = False,
    ledger: shell.LedgerOption = None,
) -> None:
    """Create a ledger and its keys, or check one that exists."""
    with shell.open_ledger(ledger, create=True) as opened:
        backend = opened._backend
        if resume:
            shell.say("\n".join(backend.upkeep.resume()) or "Nothing was lost.")
        elif backend.upkeep.init(partitions, replicas):
            shell.say(f"Created. Back up its keys, which are in {backend.keys.path}")
        shell.say(f"{backend.location} is ready. Its verifier key is {opened.key()}")


def worker(
    metrics_host: MetricsHost = "127.0.0.1", metrics_port: MetricsPort = None, ledger: shell.LedgerOption = None
) -> None:
    """Number, chain and sign steps on Kafka. Any number can share the partitions."""
    from stepseal.daemons.metrics import WorkerWatch, serving
    from stepseal.stream.kafka import topics
    from stepseal.stream.kafka.worker import Worker

    _log_with_times()
    with shell.open_ledger(ledger) as opened:
        backend = opened._backend
        log = _kafka(opened, "seals its own steps, and needs no worker")
        topics.check(log)
        running = Worker(log.cluster, backend.keys, backend.settings.state or backend.local_folder("state"))
        with serving(WorkerWatch(running), metrics_host, metrics_port):
            running.run()


def project(
    partition: Annotated[
        list[int] | None, typer.Option(metavar="NUMBER", help="Only this partition; may be repeated.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Catch up, and stop.")] = False,
    no_index: Annotated[bool, typer.Option("--no-index", help="Leave the search indexes to their first use.")] = False,
    metrics_host: MetricsHost = "127.0.0.1",
    metrics_port: MetricsPort = None,
    ledger: shell.LedgerOption = None,
) -> None:
    """Keep the projection up to date, for stock DuckDB clients and for quick reads."""
    with shell.open_ledger(ledger) as opened:
        projection, count = opened._backend.projection, opened._backend.log.keyring().partitions
        if not all(0 <= each < count for each in partition or ()):
            raise InvalidInput(f"the ledger's partitions are 0 to {count - 1}")
        shell.say(f"Open {projection.folder / 'catalog.duckdb'} read-only with any DuckDB client.")
        if once:
            with shell.progress("Entries projected") as advance:
                opened._backend.snapshots(partition, advance)
            return
        from stepseal.daemons.metrics import ProjectorWatch, serving

        _log_with_times()
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            # From a thread, because the handler may interrupt code that holds the event's lock.
            signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
        with shell.open_ledger(ledger, timeout_s=_SCRAPE_TIMEOUT_S) as scraped:
            watch = ProjectorWatch(scraped)
            with serving(watch, metrics_host, metrics_port):
                logging.getLogger(__name__).info("projecting %s", opened._backend.location)
                with ThreadPoolExecutor(1, "index") as pool:
                    indexing = pool.submit(threading.Event.wait if no_index else opened._index_until, stop)
                    indexing.add_done_callback(lambda _: stop.set())  # A crash there must not go unseen.
                    try:
                        projection.follow(stop, partition, watch.advance)
                    finally:
                        stop.set()
                    indexing.result()


def status(as_json: shell.JsonOption = False, ledger: shell.LedgerOption = None) -> None:
    """Show lag, rates, rejections and checkpoint age, and whether a worker is running."""
    with shell.open_ledger(ledger) as opened:
        found = opened.status()
    if as_json:
        return shell.print_json(found)
    workers = {None: "embedded, so it needs no worker", True: "a worker is running", False: "NO WORKER"}
    shell.say(f"{found['location']}: {workers[found['worker_running']]}")
    shell.print_rows(
        [{title: row[key] for key, title in _STATUS_COLUMNS.items()} for row in found["partitions"]], False
    )
    for problem in found["problems"]:
        shell.say(f"Problem: {as_text(problem)}", "red")
    return None


def rebuild(
    into: Annotated[Path | None, typer.Option(help="Another folder, leaving the projection as it is.")] = None,
    as_of: Annotated[str | None, typer.Option(metavar="TIME", help="Stop at this time. Needs --into.")] = None,
    ledger: shell.LedgerOption = None,
) -> None:
    """Make the projection again from the log."""
    with shell.open_ledger(ledger) as opened, shell.progress("Entries projected") as advance:
        count = opened.rebuild(into=into, as_of=as_of, progress=advance)
        folder = into or opened._backend.projection_folder()
    shell.say(f"Projected {count:,} entries into {folder / 'catalog.duckdb'}")


def backup(
    file: Annotated[Path, typer.Argument(help="A new file. Keys are not in it.")], ledger: shell.LedgerOption = None
) -> None:
    """Save the signed entries of a ledger on Kafka."""
    with shell.open_ledger(ledger) as opened, shell.progress("Entries saved") as advance:
        count, problems = opened._backend.upkeep.back_up(file, advance)
    shell.say(f"Saved {count:,} entries to {file}")
    if problems:
        raise IntegrityError(f"the backup stops where the log stops verifying: {'; '.join(problems)}")


def restore(
    file: Annotated[Path, typer.Argument(help="From `stepseal backup`.")],
    replicas: Replicas = None,
    ledger: shell.LedgerOption = None,
) -> None:
    """Put a backup into a Kafka ledger whose entries topic is missing or empty."""
    with shell.open_ledger(ledger) as opened, shell.progress("Entries restored") as advance:
        count = opened._backend.upkeep.restore(file, replicas, advance)
    shell.say(f"Restored {count:,} entries. Now run `stepseal init --resume`, start workers, and `stepseal rebuild`.")


def _log_with_times() -> None:
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    shown_at: dict[tuple[str, int], float] = {}

    def is_news(record: logging.LogRecord) -> bool:
        """In an outage, Faust's client logs the same few lines dozens of times a second."""
        source = record.pathname, record.lineno
        if record.name.startswith("aiokafka"):
            if record.created - shown_at.get(source, 0) < _REPEAT_S:
                return False
            shown_at[source] = record.created
        return True

    for handler in logging.getLogger().handlers:
        handler.setFormatter(formatter)
        handler.addFilter(is_news)
    logging.getLogger("stepseal").setLevel(logging.INFO)


def _kafka(ledger: Ledger, instead: str = "has no topics") -> "KafkaLog":
    from stepseal.stream.kafka.log import KafkaLog

    if not isinstance(log := ledger._backend.log, KafkaLog):
        raise ConfigurationError(f"this is for kafka:// ledgers; an embedded one {instead}")
    return log
