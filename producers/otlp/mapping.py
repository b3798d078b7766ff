"""Spans of one trace as steps. Pure: all that it knows of earlier spans is passed in."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from stepseal.core.ids import CONTROL_SESSION, MAX_ID_CHARS
from stepseal.core.values import from_micros
from stepseal.producers.importers.messages import Draft, call_step, name_tool, result_step
from stepseal.producers.importers.record import embedded_json, label
from stepseal.producers.otlp import conventions
from stepseal.producers.otlp.conventions import first
from stepseal.producers.otlp.history import Call, History, mark, marks, prompt_marks, signature_of
from stepseal.producers.otlp.spans import Span
from stepseal.producers.otlp.tree import Node, Place, places

Recall = Callable[[str], Iterable[str]]
"""The idempotency keys that a ledger has for a session."""

_SPEAKERS = ("model", "agent", "chain")


class TraceMemory(msgspec.Struct):
    nodes: dict[str, Node] = {}
    prompts: set[str] = set()
    has_root: bool = False


def trace_steps(
    spans: Sequence[Span],
    memory: TraceMemory,
    history: Callable[[str], History],
    recall: Recall | None = None,
) -> list[Draft]:
    """The steps of the spans that `memory` has not seen, in start order. Updates memory and histories."""
    new = {span.span_id: span for span in sorted(spans, key=_start) if span.span_id not in memory.nodes}
    said = {key: conventions.conversation(span) for key, span in new.items() if span.kind in _SPEAKERS}
    for key, span in new.items():
        memory.has_root |= span.parent_id is None
        memory.nodes[key] = Node(
            parent_id=span.parent_id,
            kind=span.kind,
            session=_short_id(first(span.attributes, conventions.SESSION)),
            agent=_short_id(conventions.agent_name(span)),
            has_tokens=bool(conventions.tokens(span)),
            has_messages=any(said.get(key, ())),
            error=span.error and mark(span.error),
            labels=conventions.labels(span.attributes),
        )
    placed = places(memory.nodes, set(new))
    any_session = next((node.session for node in memory.nodes.values() if node.session), None)
    any_labels = next((node.labels for node in memory.nodes.values() if "subject_id" in node.labels), {})
    is_agent_trace = any(node.kind != "other" for node in memory.nodes.values())
    has_model_messages = any(node.kind == "model" and node.has_messages for node in memory.nodes.values())

    release = _Release(memory, history, recall)
    moments: list[tuple[int, int, Span]] = []
    for key, span in new.items():
        place, node = placed[key], memory.nodes[key]
        in_resource = _short_id(first(span.resource, conventions.SESSION))
        place.session = place.session or any_session or in_resource or span.trace_id
        place.agent = place.agent or _short_id(first(span.resource, ("gen_ai.agent.name", "service.name")))
        # A model's prompt shows what a tool beside it returned, so one subject's span labels the whole trace.
        in_trace = {} if "subject_id" in place.labels else any_labels
        place.labels = conventions.labels(span.resource) | in_trace | place.labels
        if span.kind == "chain":  # Chains are a framework's plumbing, unless they are all that there is.
            place.tells_messages &= not has_model_messages
        if span.kind == "other":
            place.tells_error &= is_agent_trace and span.parent_id is None
        node.has_tokens, node.has_messages = place.counts_tokens, place.tells_messages
        # At one instant, what ends comes before what starts, and a model's call before its tool's span.
        moments += [
            (span.start_ns, 1 + (span.kind == "tool"), span),
            (max(span.end_ns, span.start_ns + 1), 0, span),
        ]
    for _, starts, span in sorted(moments, key=lambda moment: moment[:2]):
        place = placed[span.span_id]
        messages = said[span.span_id] if place.tells_messages else ([], [])
        (release.start if starts else release.end)(span, place, *messages)
    return release.steps


def _start(span: Span) -> tuple[int, int, str]:
    return span.start_ns, -span.end_ns, span.span_id


def _short_id(value: Any) -> str | None:
    text = label(value)
    if text and (len(text) > MAX_ID_CHARS or text == CONTROL_SESSION):
        return f"{text[: MAX_ID_CHARS - 17]}-{mark(text)}"
    return text


class _Release:
    """Turns the starts and ends of spans into steps."""

    def __init__(self, memory: TraceMemory, history: Callable[[str], History], recall: Recall | None) -> None:
        self._memory, self._history, self._recall = memory, history, recall
        self.steps: list[Draft] = []
        self._running: dict[str, Call] = {}
        # Steps of this release that a later span may still complete, by the identity of their call.
        self._requests: dict[int, tuple[Call, Draft]] = {}
        self._empty_results: dict[str | None, Draft] = {}

    def start(self, span: Span, place: Place, given: list[Draft], answered: list[Draft]) -> None:
        if span.kind == "tool":
            self._tool_call(span, place)
            return
        self._prompt(span, place, given)
        if span.kind == "model":  # Told now, since a tool may start before a streamed answer has ended.
            self._answer(span, place, answered)

    def end(self, span: Span, place: Place, given: list[Draft], answered: list[Draft]) -> None:
        if span.kind == "tool":
            self._tool_result(span, place)
        elif span.kind in ("retrieval", "embedding", "evaluation"):
            asked = embedded_json(first(span.attributes, conventions.INPUT))
            step: Draft = {
                "step_type": span.kind,
                "name": span.name,
                "content": asked or span.name,
                "metadata": {},
            }
            if span.kind != "embedding":
                step["output"] = conventions.documents(span)
            self._add(span, place, "end", _measured(step | {"error": span.error}, span, place), span.end_ns)
        elif span.kind != "model":
            self._answer(span, place, answered)

    def _prompt(self, span: Span, place: Place, prompt: list[Draft]) -> None:
        """Record the messages that are not history."""
        if not prompt:
            return
        history = self._of(place)
        all_marks = prompt_marks(prompt)
        spoken = [step["step_type"] in ("reasoning", "tool_call") for step in prompt]
        if self._recall and any(
            was_said and not history.counts.keys() & each for was_said, each in zip(spoken, all_marks, strict=True)
        ):
            history.recall(self._recall(place.session or ""))
        last_spoken = max((index for index, was_said in enumerate(spoken) if was_said), default=-1)
        met: Counter[str] = Counter()
        so_far = ""
        for index, (step, step_marks) in enumerate(zip(prompt, all_marks, strict=True)):
            met.update(step_marks)
            so_far = mark(so_far, step_marks)
            seen = any(met[each] <= history.counts.get(each, 0) for each in step_marks)
            if step["step_type"] == "tool_call" and not seen:
                history.open(step, span, past=True)
            elif step["step_type"] == "tool_result" and (index > last_spoken or not seen):
                seen = self._has_result(span, history, step, seen)
            elif step["metadata"].get("role") == "user":
                if index == len(prompt) - 1:  # With a shortened history, a second "yes" looks like the first.
                    seen = so_far in self._memory.prompts
                self._memory.prompts.add(so_far)
            if not seen:
                self._add(span, place, f"in{index}", step, span.start_ns, step_marks)

    def _has_result(self, span: Span, history: History, step: Draft, seen: bool) -> bool:
        """Whether a result in a prompt is recorded already. It may answer a call that has none yet."""
        if empty := self._empty_results.pop(step.get("tool_call_id") or step.get("name"), None):
            empty["content"] = step["content"]
            return True
        if seen and "tool_call_id" not in step:
            return True
        if call := history.match(step, span, "answered"):
            call.answered = True
            _link(step, call)
            return False
        return seen

    def _answer(self, span: Span, place: Place, answered: list[Draft]) -> None:
        history = self._of(place)
        steps: list[tuple[Draft, list[str]]] = []
        for step in answered:
            step_marks = marks(step)
            if step["step_type"] == "tool_call":
                ran_already = history.match(step, span, "requested")
                call = ran_already or history.open(step, span, past=False)
                call.requested = True
                if ran_already:
                    history.count(each for each in step_marks if each not in history.counts)
                    continue
                self._requests[id(call)] = call, step
            steps.append((step, step_marks))
        if place.tells_error:
            steps.append(({"step_type": "error", "content": span.error, "error": span.error, "metadata": {}}, []))
        if not steps and place.counts_tokens:
            steps.append(({"step_type": "model_call", "content": span.name, "metadata": {}}, []))
        model = label(first(span.attributes, conventions.MODEL))
        for index, (step, step_marks) in enumerate(steps):
            if index == 0:
                _measured(step, span, place)
            if model:
                step["provenance"] = {"model_id": model}
            self._add(span, place, f"out{index}", step, span.end_ns, step_marks)

    def _tool_call(self, span: Span, place: Place) -> None:
        history = self._of(place)
        step = _call_of(span)
        if call := history.match(step, span, "ran"):
            _, request = self._requests.get(id(call), (call, None))
            if request and step["input"] is not None and signature_of(step) != call.signature:
                request["metadata"]["requested_input"] = request["input"]
                request |= {"input": step["input"], "content": step["content"]}
        else:
            call = history.open(step, span, past=True)
            self._add(span, place, "call", step, span.start_ns, marks(step))
        call.ran = True
        self._running[span.span_id] = call

    def _tool_result(self, span: Span, place: Place) -> None:
        call = self._running.pop(span.span_id)
        if call.answered:  # The span came late, after a prompt that showed its result.
            return
        call.answered = True
        returned = first(span.attributes, conventions.OUTPUT)
        step = result_step({"content": span.error if returned is None else returned, "error": span.error})
        _link(step, call)
        if step["content"] is None:
            self._empty_results[call.id or call.name] = step
        self._add(span, place, "result", _measured(step, span, place), span.end_ns, marks(step, call))

    def _of(self, place: Place) -> History:
        return self._history(place.session or "")

    def _add(
        self, span: Span, place: Place, slot: str, step: Draft, time_ns: int, step_marks: Sequence[str] = ()
    ) -> None:
        if step_marks:
            self._of(place).count(step_marks)
        step["metadata"] |= {"trace_id": span.trace_id, "span_id": span.span_id}
        step |= {
            **place.labels,
            "session_id": place.session,
            "agent_id": place.agent or "unknown_service",
            "created_at": from_micros(time_ns // 1000).isoformat() if time_ns else None,
            "idempotency_key": ":".join(["otlp", span.trace_id + span.span_id, slot, *step_marks]),
        }
        self.steps.append(step)


def _call_of(span: Span) -> Draft:
    return call_step(
        {
            "name": first(span.attributes, conventions.TOOL_NAME) or span.name.removeprefix("execute_tool "),
            "id": first(span.attributes, conventions.TOOL_CALL_ID),
            "arguments": first(span.attributes, conventions.INPUT),
        }
    )


def _link(result: Draft, call: Call) -> None:
    name_tool(result, call.name)
    result.pop("tool_call_id", None)
    if call.id:
        result["tool_call_id"] = call.id


def _measured(step: Draft, span: Span, place: Place) -> Draft:
    """One step of each span carries its latency, its tokens and its other attributes."""
    tokens = conventions.tokens(span) if place.counts_tokens else {}
    step["metrics"] = {**tokens, "latency_ms": (span.end_ns - span.start_ns) / 1e6}
    step["metadata"] |= {"span_name": span.name, "attributes": conventions.other_attributes(span)}
    if span.parent_id:
        step["metadata"]["parent_span_id"] = span.parent_id
    return step
