"""Re-runs, forks and simulations, over any ledger that can replay a session."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from stepseal.core.errors import InvalidInput, NotFound
from stepseal.core.recorded import RecordedStep, Trace, require_valid
from stepseal.core.step import Step
from stepseal.producers.publishers.outgoing import prepare
from stepseal.producers.publishers.receipt import Receipt
from stepseal.producers.recorder.recorder import Recorder
from stepseal.producers.recorder.session import Session
from stepseal.rerun.playback import Fork, Player, Publish


class Rerun:
    """A block, for `with` or `async with`, in which recorded calls get their recorded results."""

    def __init__(self, player: Player) -> None:
        self._player = player

    @property
    def session_id(self) -> str:
        """Of the recording, or of the new session if this is a fork."""
        return self._player.session_id

    @property
    def session(self) -> Session:
        """It is open inside the block."""
        return self._player.session

    @property
    def steps(self) -> list[Step]:
        """What the agent has logged in the block."""
        return self._player.steps

    @property
    def unused(self) -> list[RecordedStep]:
        """The recorded calls that the agent has not made."""
        return self._player.unused

    @property
    def outcome(self) -> Any:
        """From the `session_end` that this run logged."""
        return self._player.outcome

    def __enter__(self) -> Self:
        self._player.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._player.__exit__(kind, error, traceback)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)


def rerun(trace: Trace, log_step: Callable[..., Receipt], recorder: Recorder) -> Rerun:
    return Rerun(Player(require_valid(trace), log_step, recorder))


def fork(
    replay_session: Callable[[str], Trace],
    log_step: Callable[..., Receipt],
    recorder: Recorder,
    publish: Publish,
    session_id: str,
    at: int | None,
    replace: Mapping[int, Any] | None,
    into: str | None,
) -> Rerun:
    trace = require_valid(replay_session(session_id))
    into = f"{session_id[:240]}.fork-{os.urandom(4).hex()}" if into is None else into
    prepare({"session_id": into, "agent_id": "-", "step_type": "-", "content": None})  # Refuses a bad id.
    with suppress(NotFound):
        replay_session(into)
        raise InvalidInput(f"there is already a session {into!r}; a fork needs a new one")
    return Rerun(Fork(trace, log_step, recorder, publish, into, at, replace or {}))
