"""What an operator does with an embedded log."""

from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

from stepseal.core.entry import parse_header
from stepseal.core.errors import ConfigurationError
from stepseal.stream.embedded.log import EmbeddedLog
from stepseal.stream.upkeep import NEEDS_KAFKA, Activity, Health

_KAFKA_OPTIONS = "--partitions, --replicas and --resume are for kafka:// ledgers"


class EmbeddedUpkeep:
    def __init__(self, log: EmbeddedLog) -> None:
        self._log = log

    def mend(self) -> None:
        self._log.mend_cache()

    def init(self, partitions: int | None, replicas: int | None) -> bool:
        if {partitions, replicas} - {None, 1}:
            raise ConfigurationError(_KAFKA_OPTIONS)
        return False  # Opening it made it.

    def resume(self) -> list[str]:
        raise ConfigurationError(_KAFKA_OPTIONS)

    def health(self, since_ms: int) -> Health:
        def received_ms(index: int) -> int:
            (entry,) = self._log.stored([index])
            return parse_header(entry.header).received_ms if entry else 0

        (size,) = self._log.ends()
        earlier = bisect_left(range(size), since_ms, lo=min(1, size), key=received_ms)
        return Health([Activity(size, received_ms(size - 1), size - earlier)], None, [])

    def back_up(self, path: Path, progress: Callable[[int], None]) -> tuple[int, list[str]]:
        raise ConfigurationError(f"{NEEDS_KAFKA} is saved with `sqlite3 ledger.db '.backup FILE'`")

    def restore(self, path: Path, replicas: int | None, progress: Callable[[int], None]) -> int:
        raise ConfigurationError(f"{NEEDS_KAFKA} is restored by putting its ledger.db and keys in an empty folder")
