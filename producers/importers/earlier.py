"""What earlier imports left in the ledger, and how a file's steps must fit in with it."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from stepseal.core.ids import MAX_ID_CHARS
from stepseal.producers.dialects.model import Message
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.importers.findings import Findings

Ask = Callable[..., list[Any]]
"""Runs a query with its parameters, and gives its one column. It gives nothing where the ledger can't be read."""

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
        self.session_for = lru_cache(_MAX_SESSIONS)(self._session_for)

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

    def _session_for(self, session_id: str) -> str:
        """Where a revised step goes. If the session already goes on past it, it does so in the old reading."""
        sealed = self._ask(_RELEASED_ONLY, session_id) if self.has_released_imports else []
        if not sealed or sealed[0] <= self._unchanged.get(session_id, 0):
            return session_id
        moved = self._findings.moved_sessions[session_id] = session_id[: MAX_ID_CHARS - len(_MOVED)] + _MOVED
        return moved

    def keep_type(self, step: Draft) -> None:
        """A reply that ended the file when it was last imported stays a conclusion, though the agent went on."""
        if step["step_type"] == "reasoning" and step["idempotency_key"] in self._conclusions(step["session_id"]):
            step["step_type"] = "conclusion"
