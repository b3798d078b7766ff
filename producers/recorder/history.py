"""A conversation's requests repeat each other. Each is stored as what it adds, and made whole again for a re-run.

A shortened `input` has `repeated`, and the step's `metadata.follows` is the id of the request that it repeats.
`repeated` gives `true` for a whole field of the body, and for the list of messages `[at, start, count]` triples.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import pairwise, takewhile
from typing import Any

from stepseal.core.recorded import RecordedStep
from stepseal.core.values import dumps
from stepseal.producers.dialects.bodies import history_field

_MAX_THREADS = 32  # Conversations that take turns in one session, such as those of sub-agents.
_MAX_DIGESTS = 500_000
_MIN_FIELD_BYTES = 200


def digest(value: Any) -> bytes:
    return blake2b(dumps(value), digest_size=16).digest()


@dataclass(eq=False)
class Sent:
    """What is remembered of a request. The digests never leave memory."""

    list_name: str | None
    messages: list[bytes]
    fields: dict[str, bytes]
    system: set[bytes] = field(default_factory=set)
    step_id: str = ""
    answered: bool = False
    """If so, the same messages again are no retry when they go to a conversation that the provider holds."""

    @classmethod
    def of(cls, body: Any) -> "Sent":
        if not isinstance(body, dict):
            return cls(None, [], {})
        name = history_field(body)
        large = {key: digest(each) for key, each in body.items() if key != name and len(dumps(each)) > _MIN_FIELD_BYTES}
        return cls(name, list(map(digest, body[name] if name else [body.get("input")])), large)

    @property
    def size(self) -> int:
        return 10 + len(self.messages) + len(self.fields)

    def shared_start(self, other: "Sent") -> int:
        return sum(1 for _ in takewhile(bool, map(bytes.__eq__, self.messages, other.messages)))

    def shorten(self, body: Any, earlier: list["Sent"]) -> tuple[dict[str, Any], str | None]:
        """The fields of `input` that stand for the body, and the id of the step that has the rest."""
        own = {*self.messages, *self.fields.values()}
        base = max(reversed(earlier), key=lambda each: len(own.intersection(each.digests())), default=None)
        if base is None or not isinstance(body, dict):
            return {"body": body}, None
        repeated: dict[str, Any] = {name: True for name, each in self.fields.items() if base.fields.get(name) == each}
        rest = {name: value for name, value in body.items() if name not in repeated}
        if (name := self.list_name) and name == base.list_name and (runs := _runs(self.messages, base.messages)):
            covered = {at + offset for at, _, count in runs for offset in range(count)}
            rest[name] = [message for index, message in enumerate(body[name]) if index not in covered]
            repeated[name] = runs
        return ({"body": rest, "repeated": repeated}, base.step_id) if repeated else ({"body": body}, None)

    def digests(self) -> list[bytes]:
        return [*self.messages, *self.fields.values()]


def _runs(now: list[bytes], before: list[bytes]) -> list[list[int]]:
    """Not only a shared start: an agent may drop old turns, or rewrite its system prompt."""
    places: dict[bytes, list[int]] = {}
    for index in reversed(range(len(before))):
        places.setdefault(before[index], []).append(index)
    runs: list[list[int]] = []
    used: set[int] = set()  # Each once, so that a whole request is never larger than what was stored.
    following = len(before)
    for at, each in enumerate(now):
        free = places.get(each, [])
        while free and free[-1] in used:
            free.pop()
        if following < len(before) and before[following] == each and following not in used:
            runs[-1][2] += 1
        elif free:
            runs.append([at, following := free[-1], 1])
        else:
            following = len(before)
        used.add(following)
        following += 1
    return runs


class History:
    """The latest requests of each session. Past the bounds the oldest are forgotten, and the next is stored whole."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions: OrderedDict[str, list[Sent]] = OrderedDict()
        self._size = 0

    def of(self, session_id: str) -> list[Sent]:
        with self._lock:
            return self._sessions.get(session_id, [])

    def add(self, session_id: str, sent: Sent) -> None:
        with self._lock:
            before = self._sessions.pop(session_id, [])
            others = [each for each in before if sent.shared_start(each) < len(each.messages)]
            self._sessions[session_id] = kept = [*others[-_MAX_THREADS:], sent]
            self._size += sum(each.size for each in kept) - sum(each.size for each in before)
            while self._size > _MAX_DIGESTS:
                self._size -= sum(each.size for each in self._sessions.popitem(last=False)[1])


def with_whole_requests(steps: Iterable[RecordedStep]) -> Iterator[RecordedStep]:
    """A session's steps. A request whose earlier part is gone stays short, and so matches no call."""
    bodies: dict[Any, Any] = {}
    for step in steps:
        if step.metadata.get("recorder") == "http" and isinstance(step.input, dict) and "body" in step.input:
            with suppress(LookupError, TypeError, ValueError, AttributeError):
                if "repeated" in step.input:
                    step = step.model_copy(update={"input": _whole(step.input, bodies[step.metadata["follows"]])})
                bodies[step.step_id] = step.input["body"]
        yield step


def _whole(short: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    body = dict(short["body"])
    for name, runs in short["repeated"].items():
        if runs is True:
            body[name] = base[name]
            continue
        added, used = body[name], 0
        whole: list[Any] = []
        spans = sorted((start, start + count) for _, start, count in runs)
        if any(not 0 <= start < end <= after for (start, end), (after, _) in pairwise([*spans, (len(base[name]), 0)])):
            raise ValueError("the runs overlap")
        for at, start, count in runs:
            if at < len(whole):
                raise ValueError("the runs are out of order")
            whole += added[used : (used := used + at - len(whole))]
            whole += base[name][start : start + count]
        body[name] = whole + added[used:]
    return {name: value for name, value in short.items() if name != "repeated"} | {"body": body}
