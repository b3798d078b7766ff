"""Gemini CLI's chats: one JSON document, or JSON Lines in which a message comes again whenever it changes."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from stepseal.core.redaction import Redact
from stepseal.producers.dialects.fields import as_list, as_object, label, lookup, set_fields
from stepseal.producers.dialects.messages import read_message
from stepseal.producers.dialects.model import Call, Message, Result, Text, Thinking
from stepseal.producers.dialects.parts import read_parts
from stepseal.producers.dialects.steps import part_step
from stepseal.producers.dialects.usage import read_usage
from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.runs import time_in
from stepseal.producers.importers.threads import Reader, Thread, digest

_TOKENS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
    "total": "total_tokens",
}


@dataclass
class _Chat:
    header: dict[str, Any]
    records: dict[str, tuple[int | None, dict[str, Any]]] = field(default_factory=dict)


class GeminiCli(Reader):
    format = "Gemini CLI"
    grows = True

    def __init__(self, findings: Findings, redact: Redact | None) -> None:
        super().__init__(findings, redact)
        self._chats: list[_Chat] = []

    def knows(self, record: dict[str, Any]) -> bool:
        if not label(record.get("sessionId")):
            return False
        first = as_object(next(iter(as_list(record.get("messages"))), None))
        is_its_own = first.get("type") in ("user", "gemini", "info", "warning", "error") and "role" not in first
        return "projectHash" in record or ("startTime" in record and is_its_own)

    def goes_on_with(self, record: dict[str, Any]) -> bool:
        return "id" in record or any(name.startswith("$") for name in record)

    def _read(self, record: dict[str, Any]) -> None:
        if self.knows(record):
            if not (self._chats and self._chats[-1].header["sessionId"] == record["sessionId"]):
                self._chats.append(_Chat({name: record.pop(name, None) for name in ("sessionId", "startTime")}))
        elif isinstance(record.get("$set"), dict):
            record = dict(record["$set"])
        else:
            return self._keep(record)
        messages = as_list(record.pop("messages", None))
        if settings := {name: value for name, value in record.items() if name != "lastUpdated"}:
            self._keep(settings)
        for message in messages:
            self._keep(message if isinstance(message, dict) else {"content": message})
        return None

    def _keep(self, record: dict[str, Any]) -> None:
        self._chats[-1].records[digest(label(record.get("id")) or self.key(record))] = self.line, record

    def finish(self, *, is_whole: bool) -> None:
        for chat in self._chats:
            thread = self.thread(str(chat.header["sessionId"]), "gemini-cli")
            thread.time = time_in(chat.header, "startTime")
            records = [record for _, record in chat.records.values()]
            listed = {label(lookup(call, "id")) for each in records for call in as_list(each.get("toolCalls"))} - {None}
            for (place, (self.line, record)), following in zip_longest(chat.records.items(), records[1:]):
                if following is None and not is_whole:  # The bad line may be this message again, with more in it.
                    break
                is_last = following is None or (
                    following.get("type") == "user" and bool(_said(following, listed).parts)
                )
                _tell(thread, place, record, listed, is_last)
        super().finish(is_whole=is_whole)


def _said(record: dict[str, Any], listed: set[str | None]) -> Message:
    """Without the calls and results that `toolCalls` has too."""
    rest = {name: value for name, value in record.items() if name not in ("toolCalls", "thoughts", "tokens", "type")}
    message = read_message(rest | {"role": "assistant" if record.get("type") == "gemini" else "user"})
    message.parts = [
        part
        for part in message.parts
        if (part.id if isinstance(part, Call) else part.call_id if isinstance(part, Result) else "") not in listed
        and not (isinstance(part, Text) and not part.text)
    ]
    return message


def _tell(thread: Thread, place: str, record: dict[str, Any], listed: set[str | None], is_last: bool) -> None:
    kind = record.get("type")
    thread.time = time_in(record, "timestamp") or thread.time
    if kind not in ("user", "gemini", "error"):
        return thread.note(label(kind) or "session", record, place)
    if kind == "error":
        return thread.fail(place, record.get("content") or "failed")
    said, calls = _said(record, listed), list(map(as_object, as_list(record.get("toolCalls"))))
    if kind == "user" and said.parts:
        thread.end_turn()
    for index, thought in enumerate(map(as_object, as_list(record.get("thoughts")))):
        text = ": ".join(str(each) for name in ("subject", "description") if (each := thought.get(name)))
        thread.say([place, "thought", index], Message("assistant", [Thinking(text)], model=said.model))
    # The file keeps no order between a message's text and its calls. With nothing after them, the text is the answer.
    is_answer = is_last and all(call.get("status") == "success" for call in calls)
    if said.parts and not is_answer:
        thread.say(place, said)
    for index, call in enumerate(calls):
        _tell_call(thread, [place, "call", index], call, said.model)
    if said.parts and is_answer:
        thread.say(place, said)
    if isinstance(tokens := record.get("tokens"), dict):
        usage = read_usage({_TOKENS.get(name) or name: count for name, count in tokens.items()})
        thread.spend([place, "tokens"], usage, said.model)
    return None


def _tell_call(thread: Thread, place: Any, rest: dict[str, Any], model: str | None) -> None:
    call = Call(label(rest.pop("name", None)), label(rest.pop("id", None)), rest.pop("args", None))
    thread.say(place, Message("assistant", [call], model=model))
    if (status := rest.get("status")) not in ("success", "error", "cancelled") and not rest.get("result"):
        return
    blocks = as_list(rest.pop("result", None))
    first = read_parts(blocks[0])[0] if blocks else None
    result = first if isinstance(first, Result) else Result(None, None, blocks[0] if blocks else None)
    if isinstance(result.content, dict) and list(result.content) == ["output"]:
        result.content = result.content["output"]
    result.name, result.call_id = call.name, call.id
    result.error = result.error or (status if status in ("error", "cancelled") else None)
    result.extra |= set_fields(rest | {"parts": blocks[1:] or None})
    thread.add([place, "result"], part_step(result))
