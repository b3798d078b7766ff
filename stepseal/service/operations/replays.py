"""Replaying a step, a session or the whole log."""

from collections.abc import Iterator

from stepseal.backend.sessions import replay, replay_session
from stepseal.backend.view import View
from stepseal.core.recorded import RecordedEntry
from stepseal.projections.store import feed

__all__ = ["entries", "replay", "replay_session"]


def entries(view: View, after: str | None) -> Iterator[RecordedEntry]:
    return feed.entries(view.backend.log, view.snapshots(), after, lambda each: view.snapshots([each])[0].erasures)
