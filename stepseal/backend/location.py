"""The one place that chooses between the embedded log and Kafka."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepseal.core.errors import ConfigurationError, LogUnavailable
from stepseal.producers.publishers.embedded import EmbeddedPublisher
from stepseal.producers.publishers.receipt import Publisher
from stepseal.settings import Settings
from stepseal.stream.embedded.log import EmbeddedLog
from stepseal.stream.embedded.read_only import ReadOnlyLog
from stepseal.stream.embedded.removal import EmbeddedRemoval
from stepseal.stream.embedded.upkeep import EmbeddedUpkeep
from stepseal.stream.keys import KeyFolder
from stepseal.stream.log import Log
from stepseal.stream.removal import Removal
from stepseal.stream.upkeep import Upkeep

if TYPE_CHECKING:
    from stepseal.stream.kafka.cluster import Cluster


class Parts(NamedTuple):
    log: Log
    publisher: Publisher
    upkeep: Upkeep
    removal: Removal
    keys: KeyFolder
    folder: Path | None  # Of an embedded ledger, or for what is derived from an archive.
    cluster: "Cluster | None"


def open_parts(settings: Settings, create: bool) -> Parts:
    location, keys = settings.ledger or "", key_folder(settings)
    if is_archive(location):
        return _of_archive(location, settings, keys)
    if (folder := embedded_folder(settings)) is None:
        return _on_kafka(location, settings, keys)
    try:
        log = (ReadOnlyLog if is_read_only(folder) else EmbeddedLog)(folder, keys, settings.timeout_s, create)
    except OSError as error:
        raise LogUnavailable(f"can't open {folder}: {error.strerror}") from None
    return Parts(log, EmbeddedPublisher(log), EmbeddedUpkeep(log), EmbeddedRemoval(log), keys, folder, None)


def embedded_folder(settings: Settings) -> Path | None:
    """None for a ledger on Kafka."""
    location = settings.ledger or ""
    if location.lower().startswith("kafka://"):
        return None
    if "://" in location or location.lower().startswith("kafka:"):
        raise ConfigurationError("a ledger is a folder, kafka://host:port/name, or a server's https:// address")
    return Path(location).expanduser().resolve()


def key_folder(settings: Settings) -> KeyFolder:
    if settings.keys:
        return KeyFolder(settings.keys)
    if not is_archive(settings.ledger or "") and (folder := embedded_folder(settings)):
        return KeyFolder(folder / "keys")
    from platformdirs import user_data_path

    return KeyFolder(user_data_path("stepseal") / "keys")


def is_archive(location: str) -> bool:
    return location.lower().startswith("s3://") or os.path.exists(Path(location).expanduser() / "index.zst")  # noqa: PTH110


def archive_cache(ledger: str) -> Path:
    """Where readers of a ledger's archive keep their projection."""
    from platformdirs import user_cache_path

    return user_cache_path("stepseal") / ledger / "of-archive"


def _of_archive(location: str, settings: Settings, keys: KeyFolder) -> Parts:
    from stepseal.backend.opened_archive import OpenedArchive
    from stepseal.stream.archive.log import Archive

    archive = Archive(location, settings.timeout_s)
    # It lags its ledger, so that ledger's projection would make it look cut.
    settings.projection = settings.state = None
    opened, folder = OpenedArchive(archive), archive_cache(archive.keyring().ledger)
    return Parts(archive, opened, opened, opened, keys, folder, None)


def _on_kafka(location: str, settings: Settings, keys: KeyFolder) -> Parts:
    from stepseal.producers.publishers.kafka import KafkaPublisher
    from stepseal.producers.publishers.spooler import SpoolingPublisher
    from stepseal.stream.kafka.cluster import Cluster
    from stepseal.stream.kafka.log import KafkaLog
    from stepseal.stream.kafka.removal import KafkaRemoval
    from stepseal.stream.kafka.upkeep import KafkaUpkeep

    log = KafkaLog(Cluster.parse(location, settings.client_properties(), settings.timeout_s, settings.archive))
    publisher: Publisher
    if settings.spool:
        spool = settings.spool / log.cluster.steps_topic
        carrier = KafkaPublisher(log, flush_at_exit=False, limit_file=spool.with_name(f"{spool.name}.limit"))
        publisher = SpoolingPublisher(carrier, spool, settings.timeout_s, log.cluster.unavailable, carrier.check)
    else:
        publisher = KafkaPublisher(log)
    return Parts(log, publisher, KafkaUpkeep(log, keys), KafkaRemoval(log), keys, None, log.cluster)


def is_read_only(folder: Path) -> bool:
    return os.access(folder, os.F_OK) and not os.access(folder, os.W_OK)
