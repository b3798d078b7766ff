"""Spans of one trace as steps. Pure: all that it knows of earlier spans is passed in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from stepseal.core.ids import CONTROL_SESSION, MAX_ID_CHARS
from stepseal.producers.dialects.fields import label
from stepseal.producers.dialects.steps import Draft
from stepseal.producers.otlp import conventions
from stepseal.producers.otlp.conventions import first
from stepseal.producers.otlp.history import History, mark
from stepseal.producers.otlp.narrator import MAPPING, Narrator, Recall, TraceMemory
from stepseal.producers.otlp.spans import Span, kind_of
from stepseal.producers.otlp.transcript import conversation
from stepseal.producers.otlp.tree import Node, Place, places

__all__ = ["Recall", "TraceMemory", "trace_steps", "unread_steps"]

_SPEAKERS = ("model", "agent", "chain")
_MAX_AGENTS_COMPARED = 200  # Each is looked for in all the text of its trace; later ones only as whole messages.
_Said = dict[str, tuple[list[Draft], list[Draft]]]


def trace_steps(
    spans: Sequence[Span],
    memory: TraceMemory,
    history: Callable[[str], History],
    recall: Recall | None = None,
) -> list[Draft]:
    """The steps of the spans that `memory` has not seen, in start order. Updates memory and histories."""
    new = {span.span_id: span for span in sorted(spans, key=_start) if span.span_id not in memory.nodes}
    logged = _fold_records(new, memory)
    said = {key: conversation(span) for key, span in new.items() if span.kind in _SPEAKERS}
    for key, span in new.items():
        memory.has_root |= span.parent_id is None
        memory.nodes[key] = Node(
            parent_id=span.parent_id,
            kind=span.kind,
            session=_short_id(conventions.session(span)),
            agent=_short_id(conventions.agent_name(span)),
            has_tokens=bool(conventions.tokens(span)),
            has_messages=any(said.get(key, ())),
            error=span.error and mark(conventions.cause(span.error)),
            labels=conventions.labels(span.attributes),
            about=conventions.about(span),
        )
    placed = places(memory.nodes, set(new))
    any_session = next((node.session for node in memory.nodes.values() if node.session), None)
    any_labels = next((node.labels for node in memory.nodes.values() if "subject_id" in node.labels), {})
    is_agent_trace = any(node.kind != "other" for node in memory.nodes.values())
    has_model_messages = any(node.kind == "model" and node.has_messages for node in memory.nodes.values())

    moments: list[tuple[int, int, Span]] = []
    for key, span in new.items():
        place, node = placed[key], memory.nodes[key]
        in_resource = _short_id(first(span.resource, conventions.SESSION))
        place.session = place.session or any_session or in_resource or span.trace_id
        place.agent = place.agent or _short_id(first(span.resource, ("gen_ai.agent.name", "service.name")))
        # A model's prompt shows what a tool beside it returned, so one subject's span labels the whole trace.
        in_trace = {} if "subject_id" in place.labels else any_labels
        place.labels = conventions.labels(span.resource) | in_trace | place.labels
        if version := span.resource.get("service.version"):
            place.about = place.about | {"version": version}
        if key in logged:  # Its span may have told the prompt, or the answer, and not the other.
            place.tells_messages = True
            if mark(span.parent_id, "answered") in memory.prompts:
                said[key] = said[key][0], []
        if span.kind == "chain":  # Chains are a framework's plumbing, unless they are all that there is.
            place.tells_messages &= not has_model_messages
        if span.kind == "other":
            span = span if is_agent_trace else replace(span, lost={})
            place.tells_error &= is_agent_trace and span.parent_id is None
        node.has_tokens, node.has_messages = place.counts_tokens, place.tells_messages
        # At one instant, what ends comes before what starts, and a model's call before its tool's span.
        moments += [
            (span.start_ns, 1 + (span.kind == "tool") + 2 * place.depth, span),
            (max(span.end_ns, span.start_ns + 1), -place.depth, span),
        ]
    told = {key: messages for key, messages in said.items() if placed[key].tells_messages}
    own = _agents_own(new, placed, said, told)
    narrator = Narrator(memory, history, recall)
    for _, rank, span in sorted(moments, key=lambda moment: moment[:2]):
        place = placed[span.span_id]
        given, answered = told.get(span.span_id, ([], []))
        if span.span_id in own:
            given, answered = (narrator.unheard(place, steps) for steps in own[span.span_id])
        if rank > 0:
            narrator.start(span, place, given, answered)
        else:
            narrator.end(span, place, answered)
    return narrator.steps


def unread_steps(spans: Sequence[Span], error: Exception) -> list[Draft]:
    """An error step for each span of a trace that `trace_steps` failed on, which keeps what the span held."""
    reason = f"this span's trace could not be read: {type(error).__name__}"
    labels = {
        name: text for span in spans for name, text in conventions.labels(span.resource | span.attributes).items()
    }
    return [
        {
            **labels,
            "session_id": span.trace_id,
            "agent_id": "unknown_service",
            "step_type": "error",
            "content": reason,
            "error": reason,
            "input": {"attributes": conventions.without_credentials(span.attributes), "events": span.events},
            "created_at": None,
            "idempotency_key": f"otlp:{span.trace_id}{span.span_id}:unread",
            "metadata": {"trace_id": span.trace_id, "span_id": span.span_id, "mapping": MAPPING},
        }
        for span in sorted(spans, key=_start)
    ]


def _fold_records(new: dict[str, Span], memory: TraceMemory) -> set[str]:
    """Make log records events of their spans. Those whose span is not here become a span, whose id is returned."""
    records = defaultdict(list)
    for key, span in list(new.items()):
        if span.kind == "record":
            records[span.parent_id or ""].append(new.pop(key))
            memory.nodes[key] = Node(span.parent_id, "other", None, None, False, False, None)
        elif span.kind == "other":  # An earlier version, which knew fewer kinds, may have staged it.
            new[key] = replace(span, kind=kind_of(span.attributes))
    alone = set()
    for parent_id, group in records.items():
        group.sort(key=lambda record: (record.start_ns, record.end_ns))
        if not (host := new.get(parent_id)):
            host = replace(group[0], end_ns=group[-1].start_ns, events=[], lost={})
            alone.add(host.span_id)
        attributes = {name: value for record in group for name, value in record.attributes.items()}
        lost: Counter[str] = Counter()
        for each in (host, *group):
            lost.update(each.lost)
        new[host.span_id] = replace(
            host,
            kind=host.kind if host.kind in ("agent", "tool") else "model",
            attributes=attributes | host.attributes,
            events=host.events + [event for record in group for event in record.events],
            lost=dict(lost),
            redacted=any(each.redacted for each in (host, *group)),
        )
    return alone


def _agents_own(new: dict[str, Span], placed: dict[str, Place], said: _Said, told: _Said) -> _Said:
    """An agent's question and answer, where the model calls below it show other words."""
    agents = [key for key in said if new[key].kind == "agent" and key not in told and not placed[key].told_above]
    if not agents:
        return {}
    heard = [
        "\n".join(step["content"] for messages in told.values() for step in messages[side] if _is_text(step))
        for side in (0, 1)
    ]

    def last(steps: list[Draft], role: str, within: str) -> list[Draft]:
        spoken = [step for step in steps[-1:] if _is_text(step) and step["metadata"].get("role") == role]
        return [step for step in spoken if step["content"].strip() not in within]

    own = {}
    for index, key in enumerate(agents):
        asked, answered = heard if index < _MAX_AGENTS_COMPARED else ("", "")
        own[key] = last(said[key][0], "user", asked), last(said[key][1], "assistant", answered)
    return own


def _is_text(step: Draft) -> bool:
    return isinstance(step["content"], str)


def _start(span: Span) -> tuple[int, int, str]:
    return span.start_ns, -span.end_ns, span.span_id


def _short_id(value: Any) -> str | None:
    text = label(value)
    if text and (len(text) > MAX_ID_CHARS or text == CONTROL_SESSION):
        return f"{text[: MAX_ID_CHARS - 17]}-{mark(text)}"
    return text
