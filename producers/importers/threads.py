"""What the readers of other tools' own files share.

A step's key comes from where it is in the source, and its fields only from what came before it. So a file that has
grown adds its new end, and one whose earlier lines were edited is a conflict.
"""

from abc import ABC, abstractmethod
from collections import Counter
from datetime import datetime
from hashlib import sha256
from typing import Any, ClassVar

from stepseal.core.ids import MAX_ID_CHARS
from stepseal.core.redaction import Redact, redact_value
from stepseal.producers.dialects.fields import as_text, keep, set_fields
from stepseal.producers.dialects.model import Message, Usage
from stepseal.producers.dialects.steps import Draft, conclude, name_tool, steps_of
from stepseal.producers.importers.earlier import REVISED
from stepseal.producers.importers.findings import Findings

_MAX_LABEL_CHARS = 1024

Placed = tuple[int | None, Draft]
"""A step, and the line that it came from."""


def digest(*values: Any) -> str:
    return sha256(as_text(values).encode(errors="replace")).hexdigest()[:32]


class Reader(ABC):
    format: ClassVar[str]
    grows: ClassVar[bool] = False
    """Whether the tool adds to the file while its session lasts."""

    def __init__(self, findings: Findings, redact: Redact | None) -> None:
        self.findings, self._redact = findings, redact
        self.ready: list[Placed] = []
        self.line: int | None = None
        self.threads: dict[str, Thread] = {}

    @abstractmethod
    def knows(self, record: dict[str, Any]) -> bool:
        """Whether the record can only be of this format."""

    def goes_on_with(self, record: dict[str, Any]) -> bool:
        """Whether it may be, after one that was."""
        return False

    def read(self, line: int, record: dict[str, Any]) -> None:
        self.line = line
        self._read(dict(record))

    @abstractmethod
    def _read(self, record: dict[str, Any]) -> None: ...

    def finish(self, *, is_whole: bool) -> None:
        for thread in self.threads.values():
            if is_whole:  # Otherwise it can't be told whether the last reply ended its turn, so that reply waits.
                thread.end_turn()

    def key(self, *values: Any) -> str:
        """A digest that may be stored. A secret stays out of it, or it would confirm a guess."""
        return digest(redact_value(list(values), self._redact))

    def take_steps(self) -> list[Placed]:
        ready, self.ready = self.ready, []
        return ready

    def thread(self, session_id: str, agent_id: str, parent: str | None = None) -> "Thread":
        if session_id not in self.threads:
            self.threads[session_id] = Thread(self, session_id, agent_id, parent)
        return self.threads[session_id]


class Thread:
    """One session. It holds a reply's text back until it is known whether that ends the turn."""

    def __init__(self, reader: Reader, session_id: str, agent_id: str, parent: str | None) -> None:
        if len(session_id) > MAX_ID_CHARS:
            session_id = f"{session_id[: MAX_ID_CHARS - 33]}-{digest(session_id)}"
        self.time: datetime | None = None
        self.provenance: dict[str, Any] = {}
        self._reader, self._parent = reader, parent
        self._shared = {"session_id": session_id, "agent_id": agent_id[:MAX_ID_CHARS]}
        self._held: list[Placed] = []
        self._tools: dict[str, str | None] = {}
        self._keys: Counter[str] = Counter()

    def say(self, place: Any, message: Message) -> None:
        self._reader.findings.count_unknown(message.unknown_kinds)
        place = self._reader.key(place)
        for index, step in enumerate(steps_of(message)):
            self.add([place, index], step)

    def note(self, kind: str, fields: dict[str, Any], place: Any = None) -> None:
        """A tool's bookkeeping: a summary, a setting, a snapshot."""
        metadata = {"role": "system", "bookkeeping": kind}
        self.add(place or [kind, fields], {"step_type": "observation", "content": fields, "metadata": metadata})

    def fail(self, place: Any, reason: Any, fields: dict[str, Any] | None = None) -> None:
        metadata = set_fields(fields or {})
        self.add(
            place, {"step_type": "error", "content": reason, "error": as_text(reason)[:4000], "metadata": metadata}
        )

    def spend(self, place: Any, usage: Usage, model: str | None) -> None:
        """Tokens that the source gives apart from the reply."""
        step = {"step_type": "model_call", "content": model or "model", "metrics": usage.metrics, "metadata": {}}
        self.add(place, step | ({"provenance": {"model_id": model}} if model else {}))

    def add(self, place: Any, step: Draft) -> None:
        kind, metadata = step["step_type"], step["metadata"]
        if kind == "tool_call" and "tool_call_id" in step:
            self._tools[step["tool_call_id"]] = step.get("name")
        elif kind == "tool_result":
            name_tool(step, step.get("name") or self._tools.get(step.get("tool_call_id", "")))
        if self._parent and not self._keys:
            keep(metadata, {"parent_session_id": self._parent})
        self._keys[key := self._reader.key(place)] += 1
        step |= self._shared | {"idempotency_key": f"{REVISED}{key}:{self._keys[key]}"}
        if provenance := set_fields(self.provenance) | step.get("provenance", {}):
            step["provenance"] = {name: text[:_MAX_LABEL_CHARS] for name, text in provenance.items()}
        if self.time:
            step["created_at"] = self.time
        if kind in ("reasoning", "tool_call", "tool_result", "error"):
            self.go_on()
        is_answer = kind == "reasoning" and not metadata.get("thinking")
        (self._held if is_answer or self._held else self._reader.ready).append((self._reader.line, step))

    def go_on(self) -> None:
        """The last reply was not the turn's answer."""
        self._reader.ready += self._held
        self._held = []

    def end_turn(self) -> None:
        conclude([step for _, step in self._held[:1]])
        self.go_on()
