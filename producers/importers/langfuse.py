"""Langfuse's traces and observations, as its API, its interface or an export gives them."""

import re
from collections import Counter, defaultdict, deque
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.core.redaction import Redact
from stepseal.producers.dialects.bodies import read_reply, read_request
from stepseal.producers.dialects.fields import as_list, as_object, as_text, embedded_json, label, lookup, set_fields
from stepseal.producers.dialects.messages import is_message, read_message
from stepseal.producers.dialects.model import Attachment, Call, Message, Result, Text, Usage
from stepseal.producers.dialects.steps import Draft, part_step, steps_of
from stepseal.producers.dialects.tools import read_result
from stepseal.producers.dialects.usage import whole_number
from stepseal.producers.importers.findings import Findings
from stepseal.producers.importers.runs import time_in
from stepseal.producers.importers.source import MAX_DOCUMENT_CHARS
from stepseal.producers.importers.threads import Reader, Thread, digest

_TYPES = ("GENERATION", "SPAN", "EVENT", "TOOL", "AGENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_STEP_TYPES = {"RETRIEVER": "retrieval", "EVALUATOR": "evaluation", "GUARDRAIL": "evaluation", "EMBEDDING": "embedding"}
_SNAKE = re.compile(r"_([a-z])")
_NEVER = datetime.min.replace(tzinfo=UTC)


class Langfuse(Reader):
    """A trace's observations may be anywhere in the file, so none is told before its end."""

    format = "Langfuse"

    def __init__(self, findings: Findings, redact: Redact | None) -> None:
        super().__init__(findings, redact)
        self._traces: dict[str, dict[str, Any]] = defaultdict(dict)
        self._observations: dict[str, dict[str, tuple[int | None, dict[str, Any]]]] = defaultdict(dict)
        self._size = 0

    def knows(self, record: dict[str, Any]) -> bool:
        if _is_observation(record) or any(map(_is_observation, as_list(record.get("observations")))):
            return True
        trace = as_object(record.get("trace")) if "observations" in record else record
        marks = trace.keys() & {"htmlPath", "html_path", "bookmarked"}
        return "id" in trace and "timestamp" in trace and (bool(marks) or trace is not record)

    def _read(self, record: dict[str, Any]) -> None:
        self._size += len(as_text(record))
        if self._size > MAX_DOCUMENT_CHARS:
            raise InvalidInput("a Langfuse export is limited to 256 MiB: export a shorter time")
        trace_id, inside = None, [record]
        if not _is_observation(record):
            trace = _camel(as_object(record.pop("trace", None)) | record)
            inside = [each for each in as_list(trace.pop("observations", None)) if isinstance(each, dict)]
            trace_id = label(trace.get("id"))
            if trace_id:
                self._traces[trace_id] |= trace
        for each in map(_camel, inside):
            if not (own_trace := label(each.get("traceId")) or trace_id):
                raise InvalidInput("a Langfuse observation names no trace")
            self._traces.setdefault(own_trace, {})
            self._observations[own_trace][digest(label(each.get("id")) or self.key(each))] = self.line, each

    def finish(self, *, is_whole: bool) -> None:
        def began(trace_id: str) -> datetime:
            starts = [_start(each) for _, each in self._observations[trace_id].values()]
            return min(starts, default=_start(self._traces[trace_id]))

        for trace_id in sorted(self._traces, key=began):
            _Trace(self, trace_id, self._traces[trace_id], self._observations[trace_id]).tell()


def _is_observation(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and value.get("type") in _TYPES
        and "id" in value
        and (value.keys() >= {"traceId", "startTime"} or value.keys() >= {"trace_id", "start_time"})
    )


def _camel(fields: dict[str, Any]) -> dict[str, Any]:
    """Exports to storage, and the Python SDK, write `trace_id`."""
    named = {_SNAKE.sub(lambda found: found[1].upper(), name): value for name, value in fields.items()}
    return {name: embedded_json(value) for name, value in named.items() if value not in (None, "", [], {})}


def _start(fields: dict[str, Any]) -> datetime:
    moment = time_in(fields, "startTime", "timestamp") or _NEVER
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class _Trace:
    def __init__(
        self, reader: Reader, trace_id: str, trace: dict[str, Any], inside: dict[str, tuple[int | None, dict[str, Any]]]
    ) -> None:
        self._reader, self._id, self._trace = reader, digest(trace_id), trace
        self._inside = sorted(inside.items(), key=lambda item: (_start(item[1][1]), item[1][1].get("type") == "TOOL"))
        everything = [trace, *(each for _, each in inside.values())]

        def anywhere(*names: str) -> str | None:
            return next((found for each in everything if (found := label(lookup(each, *names)))), None)

        self._session = anywhere("sessionId")
        agent = label(trace.get("name")) or anywhere("traceName") or "langfuse"
        self._thread = Thread(reader, self._session or trace_id, agent, None)
        self._thread.provenance["version"] = anywhere("release", "version")
        self._told: Counter[str] = Counter()
        self._waiting: dict[str | None, deque[Draft]] = defaultdict(deque)  # Requested calls, by tool.
        self._unreported: Counter[str | None] = Counter()  # Results that tools gave and no prompt has shown, by tool.
        self._tools: dict[str | None, str | None] = {}

    def tell(self) -> None:
        thread, trace = self._thread, self._trace
        thread.time = time_in(trace, "timestamp") or next((_time(each) for _, (_, each) in self._inside), None)
        has_generations = any(each.get("type") == "GENERATION" for _, (_, each) in self._inside)
        if trace:
            thread.note("trace", trace)
        if not has_generations:  # Nothing else has the question and the answer.
            self._prompt([self._id, "in"], trace.get("input"))
        for place, (line, fields) in self._inside:
            self._reader.line, rest = line, dict(fields)
            thread.time = _time(rest) or thread.time
            tell = {"GENERATION": self._generation, "TOOL": self._tool}.get(str(rest.get("type")), self._other)
            tell([self._id, place], rest)
        if "output" in trace and not has_generations:
            thread.say([self._id, "out"], _answer(trace["output"]))
        thread.end_turn()

    def _generation(self, place: Any, rest: dict[str, Any]) -> None:
        history = self._prompt([place, "in"], rest.pop("input", None))
        model, usage, failure = label(lookup(rest, "model", "providedModelName")), _usage(rest), _failure(rest)
        self._thread.time = time_in(rest, "endTime") or self._thread.time
        answer = _answer(output) if (output := rest.pop("output", None)) is not None else None
        extra = set_fields(rest | {"history": history or None})
        if answer:
            answer.usage, answer.model = usage or answer.usage, model or answer.model
            answer.extra |= extra
            self._reader.findings.count_unknown(answer.unknown_kinds)
            for index, step in enumerate(steps_of(answer)):
                self._told[_mark(step)] += 1
                self._add([place, "out", index], step)
        elif usage:
            self._thread.spend([place, "usage"], usage, model)
        if failure:
            self._thread.fail([place, "error"], failure, None if answer else extra)
        elif not answer:
            self._thread.note("generation", extra, place)

    def _prompt(self, place: Any, given: Any) -> list[Any]:
        """Tell what is new in it. Gives the contents of the turns that are an earlier trace's to tell."""
        if given is None:
            return []
        messages = read_request({"messages": given} if isinstance(given, list) else given)
        messages = messages or [read_message(given, "user") if is_message(given) else Message("user", [_whole(given)])]
        turns = [index for index, each in enumerate(messages) if each.role == "assistant"]
        earlier = turns[-1] if turns and self._session and not self._told else -1
        met: Counter[str] = Counter()
        history = []
        for index, message in enumerate(messages):
            is_new = False
            for number, step in enumerate(steps_of(message)):
                met[mark := _mark(step)] += 1
                if met[mark] <= self._told[mark]:
                    continue
                self._told[mark], is_new = met[mark], True
                if index <= earlier and message.role != "system":
                    history.append(step["content"])
                elif step["step_type"] != "tool_result" or self._is_first_word(step):
                    step.pop("metrics", None)  # A message in a prompt was counted when it was an answer.
                    self._add([place, index, number], step)
            self._reader.findings.count_unknown(message.unknown_kinds if is_new else ())
        return history

    def _is_first_word(self, result: Draft) -> bool:
        name = result.get("name") or self._tools.get(result.get("tool_call_id"))
        if self._unreported[name] > 0:
            self._unreported[name] -= 1
            return False
        if self._waiting[name]:
            self._waiting[name].popleft()
        return True

    def _add(self, place: Any, step: Draft) -> None:
        if step["step_type"] == "tool_call":
            self._waiting[step.get("name")].append(step)
            self._tools[step.get("tool_call_id")] = step.get("name")
        self._thread.add(place, step)

    def _tool(self, place: Any, rest: dict[str, Any]) -> None:
        name, given = label(rest.pop("name", None)), rest.pop("input", None)
        if waiting := self._waiting[name]:  # Tools that run side by side start in any order.
            index = next((n for n, each in enumerate(islice(waiting, 100)) if each["input"] == given), 0)
            call_id = waiting[index].get("tool_call_id")
            rest["input"] = None if waiting[index]["input"] == given else given
            del waiting[index]
        else:
            call_id = label(rest.get("id"))
            self._thread.add([place, "call"], part_step(Call(name, call_id, given)))
        self._unreported[name] += 1
        output = rest.pop("output", None)
        unwrapped = read_message(output).parts[0] if lookup(output, "type") == "tool" else None  # LangChain's.
        result = unwrapped if isinstance(unwrapped, Result) else read_result({"content": output})
        result.name, result.call_id, result.error = name, call_id, _failure(rest) or result.error
        result.extra |= rest
        self._thread.time = time_in(rest, "endTime") or self._thread.time
        self._thread.add([place, "result"], part_step(result))

    def _other(self, place: Any, rest: dict[str, Any]) -> None:
        kind = str(rest.pop("type", "SPAN"))
        if kind not in _STEP_TYPES:
            self._thread.note(kind.lower(), rest, place)
            return
        given, usage = rest.pop("input", None), _usage(rest)
        step = {"step_type": _STEP_TYPES[kind], "content": given or rest.get("name"), "error": _failure(rest)}
        step |= {"output": rest.pop("output", None), "metrics": usage and usage.metrics, "metadata": rest}
        self._thread.add(place, set_fields(step) | {"content": step["content"]})


def _time(observation: dict[str, Any]) -> datetime | None:
    return time_in(observation, "startTime")


def _whole(value: Any) -> Text | Attachment:
    return Text(value) if isinstance(value, str) else Attachment(value)


def _answer(output: Any) -> Message:
    """A message, a provider's whole reply, the items of one, or any other value."""
    is_items = isinstance(output, list) and any(map(is_message, output))
    message = read_reply({"output": output} if is_items else output).message
    return message if message.parts else Message("assistant", [_whole(output)])


def _mark(step: Draft) -> str:
    if step["step_type"] in ("tool_call", "tool_result") and "tool_call_id" in step:
        return digest(step["step_type"], step["tool_call_id"])
    return digest(step["step_type"], step["metadata"].get("role"), step["content"])


def _failure(observation: dict[str, Any]) -> str | None:
    return as_text(observation.get("statusMessage") or "failed") if observation.get("level") == "ERROR" else None


def _usage(observation: dict[str, Any]) -> Usage | None:
    """Langfuse counts a token under one key only, so the prompt is the sum of the keys that say `input`."""
    details = as_object(observation.get("usageDetails")) or as_object(observation.get("usage"))
    counts = {name: count for name, value in details.items() if (count := whole_number(value))}

    def total(*words: str) -> int | None:
        named = [count for name, count in counts.items() if all(word in name for word in words)]
        return sum(named) or None

    if details.get("unit") not in (None, "TOKENS"):
        return None
    counts = {name: count for name, count in counts.items() if "priority" not in name and "Cost" not in name}
    usage = Usage(
        total("input") or total("prompt"),
        total("output") or total("completion"),
        total("cache_read") or total("cached"),
        total("cache_creation") or total("cache_write"),
        total("reasoning"),
    )
    cost = lookup(observation, "costDetails.total", "totalCost", "calculatedTotalCost")
    usage.extra = {"cost_usd": cost} if isinstance(cost, int | float) and cost else {}
    return usage if usage.metrics else None
