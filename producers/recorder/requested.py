"""Tool calls that were asked for and have not run yet."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

_MAX_SESSIONS = 10_000
_MAX_CALLS = 1000


class Request(NamedTuple):
    name: str
    tool_call_id: str | None
    arguments: Any


class Requested:
    """By session. Past the bounds the oldest are forgotten, and stay unanswered in the ledger."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may end a stream while this is held.
        self._waiting: OrderedDict[str, deque[Request]] = OrderedDict()
        # By session, what makes each reply that is still streaming `add` the calls that it has asked for so far.
        self._streams: dict[str, list[Callable[[], None]]] = {}

    def stream_began(self, session_id: str, catch_up: Callable[[], None]) -> None:
        with self._lock:
            self._streams[session_id] = [*self._streams.get(session_id, ()), catch_up]

    def stream_ended(self, session_id: str, catch_up: Callable[[], None]) -> None:
        with self._lock:
            if others := [each for each in self._streams.pop(session_id, ()) if each != catch_up]:
                self._streams[session_id] = others

    def add(self, session_id: str, request: Request) -> None:
        with self._lock:
            self._waiting.setdefault(session_id, deque(maxlen=_MAX_CALLS)).append(request)
            if len(self._waiting) > _MAX_SESSIONS:
                self._waiting.popitem(last=False)

    def take(self, session_id: str, *tests: Callable[[Request], bool]) -> Request | None:
        """Remove the oldest request that passes the first test, or failing that the next test."""
        for catch_up in self._streams.get(session_id, ()):
            catch_up()
        with self._lock:
            waiting = self._waiting.get(session_id) or deque()
            found = next((request for test in tests for request in waiting if test(request)), None)
            if found:
                waiting.remove(found)
                if not waiting:
                    del self._waiting[session_id]
            return found

    def forget(self, session_id: str) -> None:
        with self._lock:
            self._waiting.pop(session_id, None)
