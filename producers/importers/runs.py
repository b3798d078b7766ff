"""A whole run of an agent as a session: chat transcripts, request and response bodies, and ATIF."""

import re
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from stepseal.core.errors import InvalidInput
from stepseal.core.times import AmbiguousDate, read_time
from stepseal.producers.dialects.bodies import SYSTEM_FIELDS, gemini_system, read_reply, reply_error, take_answer
from stepseal.producers.dialects.fields import as_list, as_object, embedded_json, keep, label, lookup, take
from stepseal.producers.dialects.messages import is_message, read_message
from stepseal.producers.dialects.model import Message
from stepseal.producers.dialects.steps import Draft, conclude, pair_results, steps_of
from stepseal.producers.dialects.tools import read_result
from stepseal.producers.dialects.usage import read_usage
from stepseal.producers.importers import events
from stepseal.producers.importers.earlier import keep_released_usage
from stepseal.producers.importers.numbers import read_number

_MESSAGE_LISTS = ("messages", "traj", "history", "conversation", "trajectory", "transcript", "contents")
_SESSION_IDS = ("session_id", "conversation_id", "thread_id")
_OTHER_IDS = ("id", "run_id", "instance_id", "task_id")
_MODELS = ("model", "model_name", "agent.model_name", "info.agent_info.llm", "replay_config.agent.model.name")
_OUTCOMES = ("exit_status", "info.exit_status", "termination_reason")
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


class Run(NamedTuple):
    format: str
    name: str
    """The session's id if `unique`; else only the start of one, since other runs may share it."""
    unique: bool
    steps: list[Draft]
    revised_from: int
    """The index of the first step that version 0.1.0 made in another way, or else the number of steps."""
    unknown_kinds: list[str]


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def holds_messages(record: dict[str, Any]) -> bool:
    return any(_is_messages(record.get(name)) for name in _MESSAGE_LISTS)


def is_atif(record: dict[str, Any]) -> bool:
    version = record.get("schema_version")
    return isinstance(version, str) and version.upper().startswith("ATIF") and type(record.get("steps")) is list


def read_run(record: dict[str, Any], outer: dict[str, Any], date_order: str | None) -> Run | None:
    """The run that a record holds, if it holds one. `outer` is the object around a list of runs."""
    rest, failure = dict(record), None
    if is_atif(rest):
        if not re.match(r"ATIF-v?1\b", rest["schema_version"], re.IGNORECASE):
            raise InvalidInput(f"{rest['schema_version']!r:.40} is not supported: only ATIF 1.x is")
        form, said = "ATIF", [_atif_messages(step) for step in rest.pop("steps")]
    elif (messages := _take_messages(rest)) is not None:
        form, said = "chat", [[message] for message in messages]
        if messages and (failure := _failure(record)):
            messages[-1].revised = True
    else:
        return None
    if not said:
        raise InvalidInput("the run has no messages")

    unchanged = next((n for n, turn in enumerate(said) if any(each.is_revised for each in turn)), len(said))
    for turn in said[:unchanged]:
        keep_released_usage(turn[0])
    turns = [[step for message in turn for step in steps_of(message)] for turn in said]
    steps = [step for turn in turns for step in turn]
    pair_results(steps)
    conclude(next((turn for turn in reversed(turns) if any(map(_is_the_agents, turn))), []))
    if model := label(lookup(rest, *_MODELS, "request.model") or lookup(outer, *_MODELS)):
        for step in filter(_is_the_agents, steps):
            step.setdefault("provenance", {"model_id": model})
    if failure:
        steps.append({"step_type": "error", "content": failure, "error": failure, "metadata": {}})
        if usage := read_reply(_reply_body(rest)).message.usage:  # An answer would have taken it.
            steps[-1] |= {"metrics": usage.metrics} if usage.metrics else {}
    _add_run_fields(steps, rest)
    _add_times(steps, rest, date_order)
    shared = {"agent_id": lookup(rest, "agent_id", "agent.name", "agent", "agent_name")}
    if label(lookup(outer | rest, "subject_id")):  # Without one, a classification may be a model's answer.
        shared |= {field: lookup(outer | rest, field) for field in ("subject_id", "purpose", "classification")}
    shared = {field: text for field, value in shared.items() if (text := label(value))}
    for step in steps:
        step |= shared
    revised_from = len(steps) if unchanged == len(said) else sum(map(len, turns[:unchanged]))
    unknown = [kind for turn in said for message in turn for kind in message.unknown_kinds]
    if form == "chat" and not failure and _has_unread_reply(record):
        unknown.append("response")
    return Run(form, *_name(form, rest), steps, revised_from, unknown)


def _name(form: str, rest: dict[str, Any]) -> tuple[str, bool]:
    # ATIF's session ids are not unique: tools write one placeholder into every file.
    if form != "ATIF" and (session_id := label(lookup(rest, *_SESSION_IDS))):
        return session_id, True
    name = label(lookup(rest, "session_id", *_OTHER_IDS)) or ""
    if _UUID.fullmatch(name):
        return name, True
    return name[:100] if name and not name.isdigit() else f"run-{name[:20]}".rstrip("-"), False


def _is_the_agents(step: Draft) -> bool:
    return step["step_type"] in ("reasoning", "conclusion", "tool_call")


def _take_messages(rest: dict[str, Any]) -> list[Message] | None:
    """Remove the system prompt, the messages and the reply from a run's fields."""
    holder = rest
    for name in ("request", "body"):
        if isinstance(rest.get(name), dict) and any(key in rest[name] for key in (*_MESSAGE_LISTS, "input")):
            holder = rest[name] = dict(rest[name])
    revised = False
    for name in _MESSAGE_LISTS if holder is rest else (*_MESSAGE_LISTS, "input"):
        if _is_messages(found := embedded_json(holder.get(name))):
            messages = list(map(_read_gemini_message if name == "contents" else read_message, found))
            del holder[name]
            break
    else:
        if rest.get("object") in ("chat.completion", "response"):
            return _take_reply(rest) or ([Message("assistant", [], revised=True)] if reply_error(rest) else [])
        if not (other := _other_history(holder, rest)):
            return _take_reply(rest) if _is_other_reply(rest) else [] if rest.get("messages") == [] else None
        messages, revised = [read_message(item, "user") for item in as_list(holder.pop(other))], True
    if system := take(holder, *SYSTEM_FIELDS):
        messages.insert(0, read_message({"role": "system", "content": system}))
    elif instructions := gemini_system(holder):
        messages, revised = [instructions, *messages], True
    if is_message(rest.get("response")):
        messages.append(read_message(rest.pop("response")))
    elif isinstance(rest.get("response"), dict):
        response = rest["response"] = dict(rest["response"])
        if in_batch := isinstance(response.get("body"), dict):
            response = rest["response"]["body"] = dict(response["body"])
        is_other = in_batch or _is_other_reply(response) or _has_only_later_items(response)
        reply = _take_reply(response, rest.get("latency_sec"))
        messages, revised = messages + reply, revised or (is_other and bool(reply))
    if revised:
        messages[0].revised = True
    return messages


def _read_gemini_message(value: Any) -> Message:
    """One without a role is the user's."""
    message = read_message(value, "user")
    message.revised |= isinstance(value, dict) and lookup(value, "role", "type") is None
    return message


def _other_history(holder: dict[str, Any], run: dict[str, Any]) -> str | None:
    """A Responses request, or Gemini's with no roles. Logs have an `input` too, so the rest has to fit."""
    is_logged = events.has_fields(run, "step_type") or events.has_fields(run, "session_id")
    if is_message(run) or (is_logged and holder is run):
        return None
    if any(isinstance(lookup(each, "parts"), list) for each in as_list(holder.get("contents"))):
        return "contents"
    given = holder.get("input")
    if _is_messages(given) and ("model" in holder or holder.keys() <= {"input", "instructions", "tools"}):
        return "input"
    is_answered = lookup(run, "response.object") == "response"
    is_request = is_answered or ("model" in holder and holder.keys() & {"instructions", "tools"})
    return "input" if given and isinstance(given, str) and is_request else None


def _is_other_reply(body: dict[str, Any]) -> bool:
    """Gemini's and Bedrock's replies don't say what they are."""
    if events.has_fields(body, "session_id"):
        return False
    is_gemini = any(lookup(each, "content.parts") for each in as_list(body.get("candidates")))
    return is_gemini or ("stopReason" in body and is_message(lookup(body, "output.message")))


def _has_only_later_items(response: dict[str, Any]) -> bool:
    """Version 0.1.0 saw no reply in such a body, and kept it among the run's fields."""
    items = as_list(response.get("output"))
    known = ("function_call", "function_call_output", "reasoning", "human", "ai")
    return bool(items) and not any(lookup(item, "role") or lookup(item, "type") in known for item in items)


def _take_reply(response: dict[str, Any], seconds: Any = None) -> list[Message]:
    is_other = _is_other_reply(response) or _has_only_later_items(response)
    if not (answer := take_answer(response)):
        return []
    if isinstance(seconds, int | float):
        answer["usage"] = answer["usage"] | {"latency_ms": seconds * 1000}
    message = read_message(answer)
    message.revised |= is_other
    return [message]


def _failure(record: dict[str, Any]) -> str | None:
    """What a provider's reply says went wrong. A run's own `error` field is no reply's."""
    reply = _reply_body(record)
    return None if is_message(reply) else reply_error(reply)


def _reply_body(record: dict[str, Any]) -> dict[str, Any]:
    return record if record.get("object") == "response" else as_object(lookup(record, "response.body", "response"))


def _has_unread_reply(record: dict[str, Any]) -> bool:
    """It stays among the run's fields, where a call in it would go unseen."""
    reply = _reply_body(record)
    return bool(reply) and not is_message(reply) and not take_answer(dict(reply))


def _atif_messages(source: Any) -> list[Message]:
    if not isinstance(source, dict):
        return [read_message(source)]
    rest = dict(source)
    results = lookup(rest, "observation.results")
    if isinstance(results, list):
        rest["observation"] = {key: value for key, value in rest["observation"].items() if key != "results"} or None
    metrics = rest.pop("metrics") if isinstance(rest.get("metrics"), dict) else None
    named = {
        "role": take(rest, "source"),
        "content": take(rest, "message"),
        "atif_step": take(rest, "step_id"),
    }
    message = read_message(rest | named)
    if metrics:
        message.usage = read_usage(metrics)
    listed = results if isinstance(results, list) else []
    returned = [each if isinstance(each, dict) else {"content": each} for each in listed]
    return [message, *(Message("tool", [read_result(each)]) for each in returned)]


def _add_run_fields(steps: list[Draft], rest: dict[str, Any]) -> None:
    """They go on one step only, so that sums and averages over them count each run once."""
    fields = {name: value for name, value in rest.items() if value is not None}
    if (reward := lookup(rest, "reward", "reward_info.reward")) is not None:
        if isinstance(reward, str) and (number := read_number(reward, ".")) is not None:
            reward = number
        fields["reward"] = reward
    outcome = label(rest.get("outcome"))
    if not outcome and isinstance(reward, int | float):
        outcome = "success" if reward >= 1 else "failure" if reward <= 0 else "partial"
    if outcome := outcome or label(lookup(rest, *_OUTCOMES)):
        steps.append({"step_type": "session_end", "content": outcome, "metadata": {"outcome": outcome}})
    keep(steps[-1 if outcome else 0]["metadata"], fields)


def _add_times(steps: list[Draft], rest: dict[str, Any], date_order: str | None) -> None:
    """A step without a time has that of the step before it. One that is no date stays in metadata."""
    first_time = partial(time_in, date_order=date_order)
    own = [
        first_time(rest, "end_time", "ended_at")
        if step["step_type"] == "session_end"
        else first_time(step["metadata"], "timestamp", "created_at")
        for step in steps
    ]
    latest = first_time(rest, "start_time", "started_at") or next(filter(None, own), None)
    latest = latest or first_time(rest, "created_at", "timestamp", "created", "response.created")
    for step, moment in zip(steps, own, strict=True):
        if latest := moment or latest:
            step["created_at"] = latest


def time_in(fields: dict[str, Any], *names: str, date_order: str | None = None) -> datetime | None:
    """From the first of these fields that holds one."""
    for name in names:
        if (value := lookup(fields, name)) is not None:
            try:
                return read_time(value, date_order)
            except AmbiguousDate:
                raise
            except InvalidInput:
                continue
    return None
