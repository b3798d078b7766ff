"""Commands for operators: init, worker, project, rebuild."""

import logging
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepseal import ConfigurationError, Ledger
from stepseal.cli import shell

if TYPE_CHECKING:
    from stepseal.stream.kafka.log import KafkaLog


def register(app: typer.Typer) -> None:
    for command in (init, worker, project, rebuild):
        app.command(rich_help_panel=shell.OPERATE)(command)


def init(
    partitions: Annotated[int | None, typer.Option(min=1, max=4096, help="Fixed for good. Default: 4.")] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="Default: up to 3, as the cluster allows.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Record that input was lost, and go on.")] = False,
    ledger: shell.LedgerOption = None,
) -> None:
    """Create a ledger and its keys, or check one that exists."""
    with shell.open_ledger(ledger, create=True) as opened:
        backend = opened._backend
        if backend.folder is None:
            from stepseal.stream.kafka import topics

            if resume:
                shell.say("\n".join(topics.resume(_kafka(opened), backend.keys)) or "Nothing was lost.")
            elif topics.init(_kafka(opened), backend.keys, partitions, replicas):
                shell.say(f"Created. Back up its keys, which are in {backend.keys.path}")
        shell.say(f"{backend.location} is ready. Its verifier key is {opened.key()}")


def worker(ledger: shell.LedgerOption = None) -> None:
    """Number, chain and sign steps on Kafka. Any number can share the partitions."""
    from stepseal.stream.kafka.worker import Worker

    logging.getLogger("stepseal").setLevel(logging.INFO)
    with shell.open_ledger(ledger) as opened:
        backend = opened._backend
        Worker(_kafka(opened).cluster, backend.keys, backend.settings.state or backend.local_folder("state")).run()


def project(
    partition: Annotated[list[int] | None, typer.Option(help="Only this partition; may be repeated.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Catch up, and stop.")] = False,
    ledger: shell.LedgerOption = None,
) -> None:
    """Keep the projection up to date, for stock DuckDB clients and for quick reads."""
    with shell.open_ledger(ledger) as opened:
        projection = opened._backend.projection
        shell.say(f"Open {projection.folder / 'catalog.duckdb'} read-only with any DuckDB client.")
        if once:
            with shell.progress("Entries projected") as advance:
                opened._backend.snapshots(partition, advance)
            return
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        projection.follow(stop, partition)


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


def _kafka(ledger: Ledger) -> "KafkaLog":
    from stepseal.stream.kafka.log import KafkaLog

    if not isinstance(log := ledger._backend.log, KafkaLog):
        raise ConfigurationError("an embedded ledger seals its own steps; only a kafka:// ledger needs a worker")
    return log
