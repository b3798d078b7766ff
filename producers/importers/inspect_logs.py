"""Inspect's evaluation logs in JSON. Each sample, in each epoch, is a session."""

from typing import Any

from stepseal.core.errors import InvalidInput
from stepseal.producers.dialects.fields import as_list, as_object, as_text, label, lookup, set_fields
from stepseal.producers.dialects.messages import read_message
from stepseal.producers.dialects.model import Call, Message
from stepseal.producers.dialects.tools import read_call, read_result
from stepseal.producers.dialects.usage import read_usage
from stepseal.producers.importers.runs import time_in
from stepseal.producers.importers.threads import Reader, Thread

_ATTACHMENT = "attachment://"
_MAX_REPEATS, _SPARE_CHARS = 100, 2**20
_OUTCOMES = {"C": "success", "I": "failure", "P": "partial", "N": "failure", "1": "success", "0": "failure"}
_REPEATS = ("model", "tool", "state", "store", "score", "sample_init", "span_begin", "span_end", "step", "error")


class _Attachments:
    """Inspect stores a long text or a picture once in a sample, and refers to it."""

    def __init__(self, texts: Any) -> None:
        self._texts = {_ATTACHMENT + name: as_text(text) for name, text in as_object(texts).items()}
        self._room = _MAX_REPEATS * sum(map(len, self._texts.values()))

    def put_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.put_in(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.put_in(each) for each in value]
        if not (isinstance(value, str) and value in self._texts):
            return value
        self._room -= len(self._texts[value])
        if self._room < -_SPARE_CHARS:
            raise InvalidInput(f"a sample's attachments are repeated more than {_MAX_REPEATS} times over")
        return self._texts[value]


class Inspect(Reader):
    format = "Inspect"

    def knows(self, record: dict[str, Any]) -> bool:
        return lookup(record, "eval.task") is not None and "version" in record and "status" in record

    def _read(self, record: dict[str, Any]) -> None:
        samples = list(map(as_object, as_list(record.pop("samples", None))))
        if not samples:
            raise InvalidInput("the Inspect log has no samples: was it written with --no-log-samples?")
        run, task = record["eval"], str(record["eval"]["task"])[:100]
        run_key = self.key(run.get("eval_id"), run.get("run_id"), run.get("created"))
        began, model = time_in(record, "stats.started_at", "eval.created"), label(run.get("model"))
        for sample in samples:
            mark = self.key(run_key, sample.get("messages"))[:16]
            session_id = label(sample.get("uuid")) or f"{task}-{sample.get('id')}-{sample.get('epoch', 1)}-{mark}"
            thread = Thread(self, session_id, task, None)
            thread.time = time_in(sample, "started_at") or began
            if sample is samples[0]:
                thread.note("eval", record)
            self._sample(thread, sample, _Attachments(sample.pop("attachments", None)), model and model[:1024])

    def _sample(self, thread: Thread, rest: dict[str, Any], attachments: _Attachments, model: str | None) -> None:
        events = list(map(as_object, as_list(rest.pop("events", None))))
        rest.pop("events_data", None)  # The messages of the model events.
        rest = attachments.put_in(rest)
        messages = list(map(read_message, as_list(rest.pop("messages", None))))
        last = max((index for index, each in enumerate(messages) if each.role == "assistant"), default=len(messages))
        for index, message in enumerate(messages[:last]):
            self._say(thread, index, message, model)
        known = {part.id for message in messages for part in message.parts if isinstance(part, Call)}
        for index, event in enumerate(events):
            self._event(thread, ["event", index], event, attachments, known)
        for index, message in enumerate(messages[last:], last):
            self._say(thread, index, message, model)
        thread.time = time_in(rest, "completed_at") or thread.time
        if error := rest.pop("error", None):
            thread.fail("error", lookup(error, "message") or error, as_object(error))
        thread.end_turn()
        spent = as_object(rest.pop("model_usage", None)) or {model or "": lookup(rest, "output.usage")}
        for name, usage in spent.items():
            if isinstance(usage, dict):
                thread.spend(["usage", name], read_usage(usage), name or None)
        scores = as_object(rest.pop("scores", None))
        for name, score in scores.items():
            step = {"step_type": "evaluation", "name": name[:1024], "content": lookup(score, "value"), "output": score}
            thread.add(["score", name, score], step | {"metadata": {}})
        values = {str(lookup(score, "value")).removesuffix(".0") for score in scores.values()}
        outcome = "error" if error else _OUTCOMES.get(values.pop()) if len(values) == 1 else None
        if outcome:
            end = {"step_type": "session_end", "content": outcome, "metadata": set_fields(rest) | {"outcome": outcome}}
            thread.add(["end", end], end)
        else:
            thread.note("sample", rest)

    @staticmethod
    def _say(thread: Thread, index: int, message: Message, model: str | None) -> None:
        if message.role == "assistant":
            message.model = message.model or model
        thread.say(index, message)

    def _event(
        self, thread: Thread, place: Any, event: dict[str, Any], attachments: _Attachments, known: set[str | None]
    ) -> None:
        kind = str(event.pop("event", None))
        if kind == "tool" and label(event.get("id")) not in known:  # A sub-agent's, or cut from the history.
            event = attachments.put_in(event)
            outcome = {name: event.pop(name, None) for name in ("result", "error")}
            call = read_call(event)
            thread.say(place, Message("assistant", [call, read_result(outcome | {"id": call.id, "name": call.name})]))
        elif kind in _REPEATS:
            self.findings.count_left_out(f"{kind} event")
        else:
            thread.note(kind, attachments.put_in(event), place)
