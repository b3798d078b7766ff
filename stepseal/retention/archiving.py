"""One round of the archiver: copy, record where the archive is, and trim."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from stepseal.backend.parts import Backend
from stepseal.core.control import Control, Keyring
from stepseal.core.erasure import FIRST_FORMAT
from stepseal.core.errors import ConfigurationError, LogUnavailable
from stepseal.core.identity import ACCESS
from stepseal.core.ids import CONTROL_SESSION
from stepseal.producers.publishers.outgoing import Outgoing, prepare
from stepseal.stream.archive.copying import copy
from stepseal.stream.archive.log import Archive


class Round(NamedTuple):
    archived: int
    trimmed: int


class Archiver:
    def __init__(self, backend: Backend, trim: bool, adopt: bool) -> None:
        if trim and backend.cluster is None:
            raise ConfigurationError("--trim is for kafka:// ledgers; on an embedded one, retention frees the disk")
        recorded = backend.upkeep.archive_location()
        if not (location := backend.settings.archive or recorded):
            raise ConfigurationError(
                "say where the archive goes: set STEPSEAL_ARCHIVE to a folder or s3://bucket/prefix"
            )
        self.archive = Archive(location, backend.settings.timeout_s)
        self._backend, self._trim, self._adopt = backend, trim, adopt
        self._require_ours(recorded)
        if backend.folder and self.archive.location == str(backend.folder):
            raise ConfigurationError("the archive needs a folder of its own")

    def round(self, progress: Callable[[int], None]) -> Round:
        backend, archive = self._backend, self.archive

        def catch_up() -> tuple[int, list[Keyring]]:
            return copy(backend.log, backend.upkeep.identity(), archive, progress, self._adopt)

        archived, keyrings = catch_up()
        if any(keyring.format() < FIRST_FORMAT for keyring in keyrings):
            if self._trim:
                raise ConfigurationError("this ledger is in format 1, which can't be trimmed: run `stepseal upgrade`")
            return Round(archived, 0)
        recorded = self._record(keyrings)
        self._adopt = False  # Or two archivers could take a ledger from each other for ever.
        if (self._trim and self._nudge()) or recorded:
            archived += catch_up()[0]
        return Round(archived, backend.upkeep.trim(archive) if self._trim else 0)

    def _require_ours(self, recorded: str | None) -> None:
        if recorded not in (None, self.archive.location) and not self._adopt:
            raise ConfigurationError(
                f"this ledger's archive is in {recorded}. To move it to {self.archive.location}, add --adopt"
            )

    def _record(self, keyrings: list[Keyring]) -> bool:
        """Seal a root record in each partition that doesn't name this archive yet. Returns whether any did not."""
        location = self.archive.location
        if not (lacking := [at for at, keyring in enumerate(keyrings) if keyring.archive != location]):
            return False
        self._require_ours(max(keyrings, key=lambda keyring: keyring.sequence).archive)
        control = Control("archive", max(keyring.sequence for keyring in keyrings) + 1, {"location": location})
        body = control.sign(self._backend.keys.require(keyrings[0].root), keyrings[0].ledger)
        for partition in lacking:
            (receipt,) = self._backend.publisher.publish([Outgoing(CONTROL_SESSION, control.step_id, body)], partition)
            if receipt.wait() not in ("sealed", "duplicate") and "superseded" not in (receipt.reason or ""):
                raise LogUnavailable(f"the record of where the archive is was refused ({receipt.reason}); try again")
        return True

    def _nudge(self) -> bool:
        """Write a line of the access log to each partition that has been idle since an erasure."""
        backend, steps = self._backend, []
        for partition in backend.upkeep.unrolled(self.archive):
            names = (f"{ACCESS}:archiver-{number}" for number in count())
            session_id = next(name for name in names if backend.partition_of(name) == partition)
            fields = {"agent_id": "archiver", "step_type": "upkeep", "name": "trim", "session_id": session_id}
            steps.append(prepare(fields | {"content": "makes the broker begin a new file"}))
        if steps:
            backend.publisher.settle(backend.publisher.publish(steps))
        return bool(steps)
