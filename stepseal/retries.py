"""Trying again, and waiting for something to become true."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tenacity

T = TypeVar("T")
Errors = type[BaseException] | tuple[type[BaseException], ...]


def retry(attempt: Callable[[], T], errors: Errors, timeout_s: float, pause_s: float, longest_s: float = 0) -> T:
    """Until it raises none of `errors`; the last is raised when time is up. Pauses double up to `longest_s`."""
    again = tenacity.retry_if_exception_type(errors)
    stop, wait = tenacity.stop_before_delay(timeout_s), _pauses(pause_s, longest_s)
    return tenacity.Retrying(retry=again, stop=stop, wait=wait, reraise=True)(attempt)


def poll(look: Callable[[], T], timeout_s: float | None, pause_s: float, longest_s: float = 0) -> T:
    """Until it gives something true. When time is up, this returns what it last gave."""
    return tenacity.Retrying(**_polling(timeout_s, pause_s, longest_s))(look)


async def apoll(look: Callable[[], Awaitable[T]], timeout_s: float | None, pause_s: float, longest_s: float = 0) -> T:
    async def looked() -> T:  # Tenacity awaits only a coroutine function.
        return await look()

    return await tenacity.AsyncRetrying(**_polling(timeout_s, pause_s, longest_s))(looked)


def _polling(timeout_s: float | None, pause_s: float, longest_s: float) -> dict[str, Any]:
    timeout_s, pauses = float("inf") if timeout_s is None else timeout_s, _pauses(pause_s, longest_s)
    return {
        "retry": tenacity.retry_if_result(lambda found: not found),
        "stop": tenacity.stop_after_delay(timeout_s),
        "wait": lambda state: max(min(pauses(state), timeout_s - state.seconds_since_start), 0),
        "retry_error_callback": lambda state: state.outcome.result(),
    }


def _pauses(pause_s: float, longest_s: float) -> tenacity.wait_exponential:
    return tenacity.wait_exponential(pause_s, max(longest_s, pause_s))
