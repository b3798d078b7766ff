"""Claude Code's transcripts, and what it prints with `--output-format stream-json`."""

from dataclasses import replace
from typing import Any

from stepseal.core.ids import MAX_ID_CHARS
from stepseal.core.redaction import Redact
from stepseal.producers.dialects.fields import as_object, keep, label, lookup, take
from stepseal.producers.dialects.messages import is_message, read_message
from stepseal.producers.dialects.model import TOKEN_KEYS, Message, Result, Text, Usage
from stepseal.producers.dialects.usage import whole_number
from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.runs import time_in
from stepseal.producers.importers.threads import Reader, Thread, digest

# Lines that may come before the first message, each with a field that it has.
_OPENERS = {
    "summary": "leafUuid",
    "file-history-snapshot": "messageId",
    "queue-operation": "operation",
    "permission-mode": "permissionMode",
    "custom-title": "customTitle",
    "ai-title": "aiTitle",
    "agent-name": "agentName",
    "agent-setting": "agentSetting",
    "last-prompt": "sessionId",
}
_REPEATS = ("progress", "stream_event")  # Pieces of what another line, or a sub-agent's own file, has whole.
_INTERRUPTED = "[Request interrupted by user"


class ClaudeCode(Reader):
    format = "Claude Code"
    grows = True

    def __init__(self, findings: Findings, redact: Redact | None) -> None:
        super().__init__(findings, redact)
        self._latest: Thread | None = None
        self._opening: list[dict[str, Any]] = []
        self._seen: set[str] = set()
        self._side_chains: dict[str | None, str] = {}
        self._counted: dict[str, dict[str, int]] = {}

    def knows(self, record: dict[str, Any]) -> bool:
        kind = record.get("type")
        if not isinstance(kind, str):
            return False
        if "uuid" in record and ("sessionId" in record or "session_id" in record):
            is_said = kind in ("user", "assistant") and is_message(record.get("message"))
            return is_said or "isSidechain" in record or (kind == "system" and "subtype" in record)
        return _OPENERS.get(kind) in record or (kind == "mode" and record.keys() == {"type", "mode", "sessionId"})

    def goes_on_with(self, record: dict[str, Any]) -> bool:
        return isinstance(record.get("type"), str)

    def _read(self, record: dict[str, Any]) -> None:
        if record["type"] in _REPEATS or self._is_copy(record):
            return self.findings.count_left_out(record["type"] if record["type"] in _REPEATS else "repeated line")
        thread = self._thread_of(record)
        if thread is None or not (self._latest or record.keys() & {"uuid", "timestamp"}):
            return self._opening.append(record)
        self._latest, thread.time = thread, time_in(record, "timestamp") or thread.time
        for each in self._opening:
            thread.note(each.pop("type"), each)
        self._opening = []
        thread.provenance["version"] = label(record.pop("version", None)) or thread.provenance.get("version")
        kind = record.pop("type")
        if not is_message(record.get("message")):
            return thread.note(kind, record, record.get("uuid"))
        return self._say(thread, record)

    def finish(self, *, is_whole: bool) -> None:
        super().finish(is_whole=is_whole)
        for each in self._opening:
            self.findings.count_left_out(each["type"])

    def _is_copy(self, record: dict[str, Any]) -> bool:
        """Resuming and compacting write earlier lines again."""
        if "uuid" not in record:
            return False
        mark = digest(record.get("sessionId"), record.get("agentId"), record["uuid"], lookup(record, "message.content"))
        is_copy = mark in self._seen
        self._seen.add(mark)
        return is_copy

    def _thread_of(self, record: dict[str, Any]) -> Thread | None:
        session_id = label(lookup(record, "sessionId", "session_id"))
        if session_id is None:
            return self._latest
        agent = label(record.get("parent_tool_use_id"))
        if record.get("isSidechain"):  # Early versions gave a sub-agent no id, only a chain of lines.
            own, before = label(record.get("uuid")), label(record.get("parentUuid"))
            agent = label(record.get("agentId")) or (before and self._side_chains.get(before)) or own
            self._side_chains[own] = agent = (agent or "")[:MAX_ID_CHARS]
        if agent:
            return self.thread(f"{session_id}:{agent}", "claude-code", session_id)
        return self.thread(session_id, "claude-code")

    def _say(self, thread: Thread, record: dict[str, Any]) -> None:
        message = read_message(as_object(record.pop("message")))
        take(record, "sessionId", "session_id")
        keep(message.extra, record)
        place = record.get("uuid") or record
        if record.get("isApiErrorMessage"):
            return thread.fail(place, _text(message), message.extra)
        if message.model == "<synthetic>":
            message.model = None
        if message.usage and (reply_id := label(message.extra.get("id"))):
            message.usage = self._uncounted(reply_id, message.usage)
        if message.role == "user" and not any(isinstance(part, Result) for part in message.parts):
            (thread.go_on if _text(message).startswith(_INTERRUPTED) else thread.end_turn)()
        thread.say(place, message)
        if message.extra.get("stop_reason") == "tool_use":
            thread.go_on()
        return None

    def _uncounted(self, reply_id: str, usage: Usage) -> Usage | None:
        """Each block of a reply has a line, with the reply's usage so far."""
        now: dict[str, Any] = {
            key: count for key in TOKEN_KEYS if (count := whole_number(getattr(usage, key))) is not None
        }
        if reply_id not in self._counted:
            self._counted[reply_id] = now
            return replace(usage, **now)
        before = self._counted[reply_id]
        more: dict[str, Any] = {
            key: count - before.get(key, 0) for key, count in now.items() if count > before.get(key, 0)
        }
        before |= {key: now[key] for key in more}
        return Usage(**more) if more else None


def _text(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if isinstance(part, Text))
