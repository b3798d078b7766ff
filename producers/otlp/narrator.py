"""Turns the starts and ends of spans into steps."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import msgspec

from stepseal.core.ids import keyed_step_id
from stepseal.core.values import from_micros
from stepseal.producers.dialects.fields import embedded_json, label
from stepseal.producers.dialects.steps import Draft, name_tool
from stepseal.producers.otlp import conventions, transcript
from stepseal.producers.otlp.conventions import first
from stepseal.producers.otlp.history import Call, History, bare_signature, mark, marks, prompt_marks, signature_of
from stepseal.producers.otlp.spans import Span
from stepseal.producers.otlp.tree import Node, Place

MAPPING = 2
"""In each step's metadata. Version 0.1.0, which wrote none, gave the same keys to steps with fewer fields."""

Recall = Callable[[str], Iterable[str]]
"""The idempotency keys that a ledger has for a session."""


class TraceMemory(msgspec.Struct):
    nodes: dict[str, Node] = {}
    prompts: set[str] = set()
    has_root: bool = False
    sessions: set[str] = set()

    def forget(self) -> bool:
        """Drop all that came from content, and say if there was any. The spans' ids stay, so a retry adds nothing."""
        telling = [node for node in self.nodes.values() if node.error or node.about]
        for node in telling:
            node.error, node.about = None, {}
        prompts, self.prompts = self.prompts, set()
        return bool(telling or prompts)


class Narrator:
    """For the spans of one trace that are released together."""

    def __init__(self, memory: TraceMemory, history: Callable[[str], History], recall: Recall | None) -> None:
        self._memory, self._history, self._recall = memory, history, recall
        self.steps: list[Draft] = []
        self._running: dict[str, Call] = {}
        # Steps of this release that a later span may still complete, by the identity of their call.
        self._requests: dict[int, tuple[Call, Draft]] = {}
        self._empty_results: dict[str | None, Draft] = {}
        self._shown_results: dict[str | None, Draft] = {}

    def unheard(self, place: Place, steps: list[Draft]) -> list[Draft]:
        return [step for step in steps if not self._of(place).counts.keys() & marks(step)]

    def start(self, span: Span, place: Place, given: list[Draft], answered: list[Draft]) -> None:
        if span.kind == "tool":
            self._tool_call(span, place)
            return
        self._prompt(span, place, given)
        if span.kind == "model":  # Told now, since a tool may start before a streamed answer has ended.
            self._answer(span, place, answered)

    def end(self, span: Span, place: Place, answered: list[Draft]) -> None:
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
                step["output"] = transcript.documents(span)
            self._add(span, place, "end", _measured(step | {"error": span.error}, span, place), span.end_ns)
        elif span.kind != "model":
            self._answer(span, place, answered)
        if span.lost:
            counts = " and ".join(f"{count} {what}" for what, count in span.lost.items())
            text = f"{counts} of the span {span.name!r} were dropped by its SDK, so its steps may be incomplete"
            note = {"step_type": "note", "content": text, "metadata": {"dropped": span.lost}}
            self._add(span, place, "lost", note, span.end_ns)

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
        asked = max((index for index, step in enumerate(prompt) if step["metadata"].get("role") == "user"), default=-1)
        met: Counter[str] = Counter()
        so_far = ""
        for index, (step, step_marks) in enumerate(zip(prompt, all_marks, strict=True)):
            met.update(step_marks)
            so_far = mark(so_far, step_marks)
            seen = any(met[each] <= history.counts.get(each, 0) for each in step_marks)
            call = None
            if step["step_type"] == "tool_call" and not seen:
                call = history.open(step, span, past=True)
            elif step["step_type"] == "tool_result" and (index > last_spoken or not seen):
                seen = self._has_result(span, history, step, seen)
            elif step["metadata"].get("role") == "user":
                if index == len(prompt) - 1:  # With a shortened history, a second "yes" looks like the first.
                    seen = so_far in self._memory.prompts
                self._memory.prompts.add(so_far)
            if not seen:
                is_newest = index > last_spoken and (index == asked or step["step_type"] == "tool_result")
                if last_spoken >= 0 and not is_newest:
                    step["metadata"]["resent"] = True
                step_id = self._add(span, place, f"in{index}", step, span.start_ns, step_marks)
                if call:
                    call.step_id = step_id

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
            if call.step_id:
                self._shown_results[call.step_id] = step
            return False
        return seen

    def _answer(self, span: Span, place: Place, answered: list[Draft]) -> None:
        history = self._of(place)
        steps: list[tuple[Draft, list[str], Call | None]] = []
        if answered:
            self._memory.prompts.add(mark(span.span_id, "answered"))
        for step in answered:
            call = None
            if step["step_type"] == "tool_call":
                ran_already = history.match(step, span, "requested")
                call = ran_already or history.open(step, span, past=False)
                call.requested = True
                if ran_already:
                    history.count(each for each in marks(step) if each not in history.counts)
                    continue
                self._requests[id(call)] = call, step
            elif step["step_type"] == "tool_result" and (call := history.match(step, span, "answered")):
                call.ran = call.answered = True  # The provider ran this tool.
                _link(step, call)
            steps.append((step, marks(step, call), call))
        if place.tells_error and span.error:
            error = conventions.failure(span.error)[0]
            steps.append(({"step_type": "error", "content": error, "error": error, "metadata": {}}, [], None))
        if not steps and place.counts_tokens:
            steps.append(({"step_type": "model_call", "content": span.name, "metadata": {}}, [], None))
        model = label(first(span.attributes, conventions.MODEL))
        for index, (step, step_marks, call) in enumerate(steps):
            if index == 0:
                _measured(step, span, place)
            if model:
                step["provenance"] = {"model_id": model}
            if call and step["step_type"] == "tool_result":
                _link(step, call)  # Its call has an id by now.
            step_id = self._add(span, place, f"out{index}", step, span.end_ns, step_marks)
            if call and step["step_type"] == "tool_call":
                call.step_id = step_id

    def _tool_call(self, span: Span, place: Place) -> None:
        history = self._of(place)
        step = transcript.tool_call(span)
        asked = history.handoff(span) if conventions.is_handoff(span) else None
        if call := asked or history.match(step, span, "ran"):
            _, request = self._requests.get(id(call), (call, None))
            if request and not asked and _ran_otherwise(step, call):
                request["metadata"]["requested_input"] = request["input"]
                request |= {"input": step["input"], "content": step["content"]}
        else:
            call = history.open(step, span, past=True)
            call.step_id = self._add(span, place, "call", step, span.start_ns, marks(step))
        call.ran = True
        self._running[span.span_id] = call
        self._memory.nodes[span.span_id].call_step_id = call.step_id

    def _tool_result(self, span: Span, place: Place) -> None:
        call = self._running.pop(span.span_id)
        step = transcript.tool_result(span)
        if call.answered:  # The span came late, or its clock is coarse, and a prompt has shown its result.
            if shown := self._shown_results.pop(call.step_id, None):
                _measured(shown, span, place).update({"error": step["error"]} if "error" in step else {})
            return
        call.answered = True
        _link(step, call)
        if step["content"] is None or conventions.is_handoff(span):
            self._empty_results[call.id or call.name] = step
        self._add(span, place, "result", _measured(step, span, place), span.end_ns, marks(step, call))

    def _of(self, place: Place) -> History:
        return self._history(place.session or "")

    def _add(
        self, span: Span, place: Place, slot: str, step: Draft, time_ns: int, step_marks: Sequence[str] = ()
    ) -> str:
        """Gives the id that the step will have."""
        if step_marks:
            self._of(place).count(step_marks)
        about = dict(place.about)
        noted = {"tags": about.pop("tags", None), "parent_session_id": place.parent_session, "redacted": span.redacted}
        step["metadata"] |= {"trace_id": span.trace_id, "span_id": span.span_id, "mapping": MAPPING}
        step["metadata"] |= {name: value for name, value in noted.items() if value}
        if about:
            step["provenance"] = about | step.get("provenance", {})
        if place.tool and (call_step_id := self._memory.nodes[place.tool].call_step_id):
            step.setdefault("parent_id", call_step_id)
        key = ":".join(["otlp", span.trace_id + span.span_id, slot, *step_marks])
        step |= {
            **place.labels,
            "session_id": place.session,
            "agent_id": place.agent or "unknown_service",
            "created_at": from_micros(time_ns // 1000).isoformat() if time_ns else None,
            "idempotency_key": key,
        }
        self.steps.append(step)
        self._memory.sessions.add(place.session or "")
        return keyed_step_id(place.session or "", key)


def _ran_otherwise(ran: Draft, call: Call) -> bool:
    """Whether a tool's span has other arguments than the model asked for."""
    if ran["input"] is None or signature_of(ran) == call.signature:
        return False
    return bare_signature({"": ran["input"]}) != call.bare


def _link(result: Draft, call: Call) -> None:
    name_tool(result, call.name)
    result.pop("tool_call_id", None)
    if call.id:
        result["tool_call_id"] = call.id
    if call.step_id:
        result["parent_id"] = call.step_id


def _measured(step: Draft, span: Span, place: Place) -> Draft:
    """One step of each span carries its latency, its tokens and its other attributes."""
    tokens = conventions.tokens(span) if place.counts_tokens else {}
    step["metrics"] = {**tokens, "latency_ms": (span.end_ns - span.start_ns) / 1e6}
    step["metadata"] |= {"span_name": span.name, "attributes": conventions.other_attributes(span)}
    if span.error and (traceback := conventions.failure(span.error)[1]):
        step["metadata"]["traceback"] = traceback
    if span.parent_id:
        step["metadata"]["parent_span_id"] = span.parent_id
    return step
