"""The part of `Ledger` that brings in files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from stepseal.ledger.reading import Reading
from stepseal.ledger.writing import Writing

if TYPE_CHECKING:
    from stepseal.producers.importers.load import ImportReport


class Importing(Reading, Writing):
    def import_file(
        self,
        path: str | os.PathLike[str],
        *,
        agent_id: str | None = None,
        map: Mapping[str, str] | None = None,
        timezone: str = "UTC",
        date_order: str | None = None,
        encoding: str | None = None,
        wait: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> ImportReport:
        """Record a file of transcripts, traces or logs. A second import adds nothing.

        Bad lines are left out and listed in the report's `problems`. docs/importing.md explains the options.
        """
        from stepseal.backend.parts import Backend
        from stepseal.producers.importers.formats import Options
        from stepseal.producers.importers.load import import_file

        options = Options.read(agent_id, map, timezone, date_order, encoding)
        report = import_file(self, os.fspath(path), options, wait=wait, progress=progress)
        if wait and report.sealed and isinstance(self._backend, Backend):  # A server keeps its own projection.
            self._backend.snapshots()  # Stock DuckDB clients can't catch up by themselves.
        return report
