"""Kafka's client can outlast any timeout that it is given, and such a call can't be interrupted, only left behind."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

T = TypeVar("T")

GRACE_S = 0.25  # For the client's own timeout to come first, because it knows the cause.


def within(timeout_s: float, call: Callable[..., T], *arguments: Any) -> T:
    """Raises as the client does when time is up. The call may still take effect, so drop the client then."""
    outcome: list[Any] = []
    thread = threading.Thread(target=_run, args=(outcome, call, arguments), name="stepseal-kafka", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # No thread can start while Python exits.
        return call(*arguments)
    thread.join(timeout_s + GRACE_S)
    if not outcome:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
    if outcome[1] is not None:
        raise outcome.pop()
    result: T = outcome[0]
    return result


def _run(outcome: list[Any], call: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    try:
        outcome += call(*arguments), None
    except BaseException as error:
        outcome += None, error
        del outcome  # Or the error's traceback makes a cycle, which keeps a failed client running.


def answer(future: Future[T], timeout_s: float) -> T:
    if wait([future], timeout_s + GRACE_S).not_done:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
    return future.result()


def discard(clients: list[Any]) -> None:
    """End clients, and empty the list. Ending one can wait on a frozen broker, so the caller waits only briefly."""

    def end() -> None:
        while clients:
            client = clients.pop()
            with suppress(KafkaException, RuntimeError):
                if isinstance(client, Producer):
                    client.purge()
                elif isinstance(client, Consumer):
                    client.close()

    if clients:
        with suppress(KafkaException):
            within(0, end)
