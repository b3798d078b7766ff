"""`Ledger`: the one door to the product. Each part of it has its own module, and imports lazily."""

import os
from typing import Any, Self

from stepseal.core.errors import ConfigurationError
from stepseal.ledger.governing import Governing
from stepseal.ledger.importing import Importing
from stepseal.ledger.investigating import Investigating
from stepseal.ledger.operating import Operating
from stepseal.ledger.reproducing import Reproducing
from stepseal.producers.recorder.session import in_thread


class Ledger(Governing, Reproducing, Investigating, Importing, Operating):
    """Safe to share between threads, and to use after a fork."""

    @staticmethod
    def open(
        location: str | os.PathLike[str] | None = None, *, create: bool = True, echo: bool = False, **settings: Any
    ) -> "Ledger":
        """Open a folder, "kafka://host:9092/name" or a server's address; by default, STEPSEAL_LEDGER.

        A folder is made if `create` is true. `echo` prints each step to standard error.
        docs/settings.md lists the other settings.
        """
        from stepseal.backend.parts import Backend
        from stepseal.settings import Settings

        read = Settings.read(ledger=None if location is None else os.fspath(location), **settings)
        if not read.ledger:
            raise ConfigurationError("say where the ledger is: give --ledger, or set STEPSEAL_LEDGER")
        if read.ledger.lower().startswith(("http://", "https://")):
            from stepseal.client.remote import open_remote

            if read.branch:
                raise ConfigurationError("a branch doesn't work through a server: unset STEPSEAL_BRANCH")
            return open_remote(read, echo)
        ledger = Ledger(Backend(read, create), echo)
        return ledger.branches._open(read.branch, owns_main=True) if read.branch else ledger

    def close(self) -> None:
        """Flush, and let go of files and connections. Raises if a step could not be written."""
        backend, self._open_backend = self._open_backend, None
        if backend:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await in_thread(self.close)
