"""Codex's rollout files: items of the Responses API, among the program's own events."""

from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.redaction import Redact
from stepseal.producers.dialects.fields import label, lookup
from stepseal.producers.dialects.messages import read_message
from stepseal.producers.dialects.usage import read_usage
from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.runs import time_in
from stepseal.producers.importers.threads import Reader, Thread

_PARENTS = ("parent_thread_id", "source.subagent.thread_spawn.parent_thread_id", "forked_from_id")
# What the screen showed of a `response_item`.
_REPEATS = ("user_message", "agent_message", "agent_reasoning", "agent_reasoning_raw_content")
_REPEATED_ITEMS = ("UserMessage", "AgentMessage", "Reasoning")


class Codex(Reader):
    format = "Codex"
    grows = True

    def __init__(self, findings: Findings, redact: Redact | None) -> None:
        super().__init__(findings, redact)
        self._thread: Thread | None = None
        self._meta: dict[str, Any] = {}
        self._place = 0
        self._model: str | None = None
        self._total: Any = None

    def knows(self, record: dict[str, Any]) -> bool:
        return record.get("type") in ("session_meta", "response_item", "turn_context") and self.goes_on_with(record)

    def goes_on_with(self, record: dict[str, Any]) -> bool:
        return isinstance(record.get("type"), str) and isinstance(record.get("payload"), dict)

    def _read(self, record: dict[str, Any]) -> None:
        kind, payload = record["type"], record["payload"]
        if self._is_inherited(record):
            self._total = lookup(payload, "info.total_token_usage") or self._total
            return self.findings.count_left_out("the parent's history")
        if kind == "session_meta" and (self._thread is None or payload.get("id") != lookup(self._meta, *_PARENTS)):
            self._begin(payload)
        if (thread := self._thread) is None:
            raise InvalidInput("a Codex session starts with a session_meta line, which names it")
        self._place += 1
        thread.time = time_in(record, "timestamp") or thread.time
        if kind == "event_msg":
            return self._event(thread, str(payload.get("type")), payload)
        if kind != "response_item":
            if kind == "turn_context":
                self._model = label(payload.get("model")) or self._model
            return thread.note(kind, payload, self._place)
        message = read_message(payload)
        if message.role == "user":
            thread.end_turn()
        elif message.role == "assistant" and not str(payload.get("type")).endswith("_output"):
            message.model = self._model
        thread.say(self._place, message)
        if payload.get("phase") == "commentary":
            thread.go_on()
        return None

    def _begin(self, meta: dict[str, Any]) -> None:
        if not (session_id := label(meta.get("id"))):
            raise InvalidInput("session_meta has no id")
        if session_id != self._meta.get("id"):
            self._meta, self._place, self._model, self._total = meta, 0, None, None
            self._thread = self.thread(session_id, "codex", label(lookup(meta, *_PARENTS)))
            self._thread.provenance["version"] = label(meta.get("cli_version"))

    def _is_inherited(self, record: dict[str, Any]) -> bool:
        """A sub-agent's file starts with a copy of its parent's lines, token counts included."""
        ordinal, start = record.get("ordinal"), self._meta.get("subagent_history_start_ordinal")
        return type(ordinal) is int and type(start) is int and 0 < ordinal < start

    def _event(self, thread: Thread, kind: str, event: dict[str, Any]) -> None:
        if kind == "token_count":  # It comes again whenever the rate limits change.
            last, total = lookup(event, "info.last_token_usage"), lookup(event, "info.total_token_usage")
            if isinstance(last, dict) and (total is None or total != self._total):
                self._total = total
                return thread.spend(self._place, read_usage(last), self._model)
        if kind in (*_REPEATS, "token_count") or lookup(event, "item.type") in _REPEATED_ITEMS:
            return self.findings.count_left_out(kind)
        if kind == "error":
            return thread.fail(self._place, event.get("message") or "failed", event)
        if kind in ("task_complete", "turn_complete"):
            thread.end_turn()
        elif kind == "turn_aborted":
            thread.go_on()
        return thread.note(kind, event, self._place)
