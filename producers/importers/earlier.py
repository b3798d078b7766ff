"""What earlier imports left in the ledger, and how a file's steps must fit in with it."""

from functools import cached_property, lru_cache
from typing import Any

from stepseal.core.ids import MAX_ID_CHARS
from stepseal.producers.dialects.model import Message
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.importers.erased import Ask, Erased, step_id_in
from stepseal.producers.importers.findings import Findings

# A key starts with the first if version 0.1.0 made the very same step, and otherwise with the second.
RELEASED, REVISED = "import:", "import2:"

_MOVED = "-reread"
_MAX_SESSIONS = 100_000
_ANY_RELEASED = "SELECT 1 FROM steps WHERE idempotency_key LIKE 'import:%' LIMIT 1"
_RELEASED_ONLY = """SELECT count(*) FROM steps WHERE session_id = ? AND idempotency_key LIKE 'import%:%'
    HAVING bool_and(idempotency_key LIKE 'import:%')"""
_CONCLUSIONS = "SELECT idempotency_key FROM steps WHERE session_id = ? AND step_type = 'conclusion'"
_SPAN_KEYS = "SELECT idempotency_key FROM steps WHERE session_id = ? AND idempotency_key LIKE 'otlp:%'"


def no_answer(sql: str, *parameters: object) -> list[Any]:
    return []


def keep_released_usage(message: Message) -> None:
    """Counts that only repeat the provider's own fields would give a step that 0.1.0 read well another id."""
    if usage := message.usage:
        usage.cache_read_tokens = usage.cache_write_tokens = usage.reasoning_tokens = None


class Earlier:
    def __init__(self, ask: Ask, findings: Findings) -> None:
        self._ask, self._findings = ask, findings
        self._unchanged: dict[str, int] = {}
        self._conclusions = lru_cache(100)(lambda session_id: set(ask(_CONCLUSIONS, session_id)))
        self.erased = Erased(ask, findings)
        self._homes: dict[str, str | None] = {}

    @cached_property
    def has_released_imports(self) -> bool:
        return bool(self._ask(_ANY_RELEASED))

    def span_keys(self, session_id: str) -> list[str]:
        return self._ask(_SPAN_KEYS, session_id)

    def count(self, session_id: str, steps: int) -> None:
        """The file has given the session this many more steps that are as 0.1.0 made them."""
        self._unchanged[session_id] = self._unchanged.pop(session_id, 0) + steps
        if len(self._unchanged) > _MAX_SESSIONS:
            self._unchanged = dict(list(self._unchanged.items())[_MAX_SESSIONS // 2 :])

    def session_for(self, session_id: str, step: Draft) -> str | None:
        """Where a session's revised steps go, given the first. None if they may be erased steps in a new reading."""
        if session_id not in self._homes:
            if len(self._homes) >= _MAX_SESSIONS:
                self._homes = dict(list(self._homes.items())[_MAX_SESSIONS // 2 :])
            self._homes[session_id] = home = self._home(session_id, step)
            if home and home != session_id:
                self._findings.moved_sessions[session_id] = home
        return self._homes[session_id]

    def _home(self, session_id: str, step: Draft) -> str | None:
        """If the session already goes on past the step, it does so in the old reading."""
        moved, unchanged = session_id[: MAX_ID_CHARS - len(_MOVED)] + _MOVED, self._unchanged.get(session_id, 0)
        if moved in self.erased.sessions:
            return moved
        if session_id in self.erased.sessions:  # Its keys no longer say which reading it has, but its ids do.
            sealed = self.erased.sealed(session_id)
            return session_id if step_id_in(session_id, step) in sealed.ids or len(sealed.ids) <= unchanged else None
        counts = self._ask(_RELEASED_ONLY, session_id) if self.has_released_imports else []
        return moved if counts and counts[0] > unchanged else session_id

    def keep_type(self, step: Draft) -> None:
        """A reply that ended the file when it was last imported stays a conclusion, though the agent went on."""
        if step["step_type"] == "reasoning" and step["idempotency_key"] in self._conclusions(step["session_id"]):
            step["step_type"] = "conclusion"
