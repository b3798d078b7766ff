"""What a session has recorded, so that a message or a call seen again is not recorded again."""

from collections import Counter, deque
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, Literal

import msgspec

from stepseal.producers.dialects.fields import as_text, embedded_json
from stepseal.producers.dialects.steps import Draft, name_tool
from stepseal.producers.otlp.spans import Span

_MAX_CALLS = 500
_MAX_MARKS = 50_000


def mark(*values: Any) -> str:
    return sha256(as_text(values).encode()).hexdigest()[:16]


def marks(step: Draft, call: "Call | None" = None) -> list[str]:
    """Each way to know a step again. Frameworks change a call's id, or reformat its arguments."""
    kind = step["step_type"]
    if kind not in ("tool_call", "tool_result"):
        content = step["content"]
        return [mark(step["metadata"].get("role"), content.strip() if isinstance(content, str) else content)]
    by_id = [mark(kind, step["tool_call_id"])] if "tool_call_id" in step else []
    signature = call.signature if call else signature_of(step) if kind == "tool_call" else step["content"]
    return [*by_id, mark(kind, step.get("name"), signature)]


def signature_of(call: Draft) -> str:
    return mark(call.get("input") or None)


def bare_signature(arguments: Any) -> str:
    """LangChain's span of a tool with one argument has its value, as text, and not its name."""
    if isinstance(arguments, dict) and len(arguments) == 1:
        [arguments] = arguments.values()
    return mark(as_text(embedded_json(arguments)))


class Call(msgspec.Struct, array_like=True):
    """One tool call, which a model's answer, a tool span and later prompts may each show."""

    id: str | None
    name: str | None
    signature: str
    trace_id: str
    made_by_ns: int | None = None  # If it is known to be past, no span that starts later is this call.
    requested: bool = False
    ran: bool = False
    answered: bool = False
    bare: str = ""
    step_id: str | None = None


class History(msgspec.Struct):
    counts: dict[str, int] = {}
    calls: list[Call] = []

    def count(self, step_marks: Iterable[str]) -> None:
        for each in step_marks:
            self.counts[each] = self.counts.pop(each, 0) + 1

    def recall(self, keys: Iterable[str]) -> None:
        """Learn from the idempotency keys of steps in the ledger, which end in their marks."""
        for each, count in Counter(each for key in keys for each in key.split(":")[3:]).items():
            self.counts[each] = max(self.counts.get(each, 0), count)

    def trim(self) -> None:
        self.counts = dict(list(self.counts.items())[-_MAX_MARKS:])

    def open(self, step: Draft, span: Span, *, past: bool) -> Call:
        made_by_ns = span.start_ns if past else None
        call = Call(step.get("tool_call_id"), step.get("name"), signature_of(step), span.trace_id, made_by_ns)
        call.bare = bare_signature(step.get("input"))
        self.calls = [*self.calls[-_MAX_CALLS:], call]
        return call

    def match(self, step: Draft, span: Span, without: Literal["requested", "ran", "answered"]) -> Call | None:
        """The call that a span's step shows, among those that still lack this stage."""
        calls = [call for call in self.calls if not getattr(call, without)]
        if without != "answered":
            calls = [call for call in calls if call.made_by_ns is None or span.start_ns < call.made_by_ns]
        calls.sort(key=lambda call: (call.trace_id != span.trace_id, call.answered))
        call_id = step.get("tool_call_id")
        if same_id := next((call for call in calls if call_id and call.id == call_id), None):
            return same_id
        named = [
            call
            for call in calls
            if call.trace_id == span.trace_id and call.name == step.get("name") and not (call_id and call.id)
        ]
        signature, bare = signature_of(step), bare_signature(step.get("input"))
        waiting = (call for call in named if not call.answered)
        return next((call for call in named if call.signature == signature or call.bare == bare), next(waiting, None))

    def handoff(self, span: Span) -> Call | None:
        """The call that asked for a handoff. Its tool has the default name, or is the one that no span has run."""
        waiting = [c for c in self.calls if c.trace_id == span.trace_id and c.requested and not (c.ran or c.answered)]
        named = [call for call in waiting if (call.name or "").startswith("transfer_to_")]
        return next(iter(named or waiting), None)


def prompt_marks(prompt: list[Draft]) -> list[list[str]]:
    """The marks of a prompt's steps. A result is known by its call, found by id or else by position."""
    found = []
    by_id: dict[str | None, Call] = {}
    waiting: deque[Call] = deque()
    for step in prompt:
        call = None
        if step["step_type"] == "tool_call":
            waiting.append(Call(step.get("tool_call_id"), step.get("name"), signature_of(step), ""))
            by_id[waiting[-1].id or ""] = waiting[-1]
        elif step["step_type"] == "tool_result":
            while waiting and waiting[0].answered:
                waiting.popleft()
            if call := by_id.get(step.get("tool_call_id")) or (waiting[0] if waiting else None):
                call.answered = True
                name_tool(step, call.name)
        found.append(marks(step, call))
    return found
