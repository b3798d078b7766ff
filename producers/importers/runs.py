"""A whole run of an agent as a session: chat transcripts, request and response bodies, and ATIF."""

import re
from datetime import datetime
from typing import Any, NamedTuple

from stepseal.core.errors import InvalidInput
from stepseal.core.times import AmbiguousDate, read_time
from stepseal.producers.dialects.fields import embedded_json, keep, label, lookup, take
from stepseal.producers.dialects.messages import is_message, message_steps
from stepseal.producers.dialects.steps import Draft, conclude, pair_results, part_step
from stepseal.producers.dialects.tools import read_result
from stepseal.producers.dialects.usage import read_usage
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


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def holds_messages(record: dict[str, Any]) -> bool:
    return any(_is_messages(record.get(name)) for name in _MESSAGE_LISTS)


def is_atif(record: dict[str, Any]) -> bool:
    version = record.get("schema_version")
    return isinstance(version, str) and version.upper().startswith("ATIF") and type(record.get("steps")) is list


def read_run(record: dict[str, Any], outer: dict[str, Any], date_order: str | None) -> Run | None:
    """The run that a record holds, if it holds one. `outer` is the object around a list of runs."""
    rest = dict(record)
    if is_atif(rest):
        if not re.match(r"ATIF-v?1\b", rest["schema_version"], re.IGNORECASE):
            raise InvalidInput(f"{rest['schema_version']!r:.40} is not supported: only ATIF 1.x is")
        form, turns = "ATIF", [_atif_steps(step) for step in rest.pop("steps")]
    elif (messages := _take_messages(rest)) is not None:
        form, turns = "chat", [message_steps(message) for message in messages]
    else:
        return None
    if not turns:
        raise InvalidInput("the run has no messages")

    steps = [step for turn in turns for step in turn]
    pair_results(steps)
    conclude(next((turn for turn in reversed(turns) if any(map(_is_the_agents, turn))), []))
    if model := label(lookup(rest, *_MODELS, "request.model") or lookup(outer, *_MODELS)):
        for step in filter(_is_the_agents, steps):
            step.setdefault("provenance", {"model_id": model})
    _add_run_fields(steps, rest)
    _add_times(steps, rest, date_order)
    shared = {"agent_id": lookup(rest, "agent_id", "agent.name", "agent", "agent_name")}
    if label(lookup(outer | rest, "subject_id")):  # Without one, a classification may be a model's answer.
        shared |= {field: lookup(outer | rest, field) for field in ("subject_id", "purpose", "classification")}
    shared = {field: text for field, value in shared.items() if (text := label(value))}
    for step in steps:
        step |= shared

    # ATIF's session ids are not unique: tools write one placeholder into every file.
    if form != "ATIF" and (session_id := label(lookup(rest, *_SESSION_IDS))):
        return Run(form, session_id, True, steps)
    name = label(lookup(rest, "session_id", *_OTHER_IDS)) or ""
    if _UUID.fullmatch(name):
        return Run(form, name, True, steps)
    return Run(form, name[:100] if name and not name.isdigit() else f"run-{name[:20]}".rstrip("-"), False, steps)


def _is_the_agents(step: Draft) -> bool:
    return step["step_type"] in ("reasoning", "conclusion", "tool_call")


def _take_messages(rest: dict[str, Any]) -> list[Any] | None:
    """Remove the system prompt, the messages and the reply from a run's fields."""
    holder = rest
    for name in ("request", "body"):
        if isinstance(rest.get(name), dict) and any(key in rest[name] for key in (*_MESSAGE_LISTS, "input")):
            holder = rest[name] = dict(rest[name])
    for name in _MESSAGE_LISTS if holder is rest else (*_MESSAGE_LISTS, "input"):
        if _is_messages(found := embedded_json(holder.get(name))):
            del holder[name]
            break
    else:
        if rest.get("object") not in ("chat.completion", "response"):
            return [] if rest.get("messages") == [] else None
        return _take_reply(rest)
    system = take(holder, "system", "instructions", "system_prompt")
    messages = [{"role": "system", "content": system}, *found] if system else list(found)
    if is_message(rest.get("response")):
        messages.append(rest.pop("response"))
    elif isinstance(rest.get("response"), dict):
        rest["response"] = dict(rest["response"])
        if reply := _take_reply(rest["response"]):
            messages += reply
            if isinstance(seconds := rest.get("latency_sec"), int | float):
                reply[-1]["usage"] = reply[-1]["usage"] | {"latency_ms": seconds * 1000}
    return messages


def _take_reply(response: dict[str, Any]) -> list[Any]:
    """From a Chat Completions or Responses body. Choices after the first stay among the run's fields."""
    choices, output = response.get("choices"), response.get("output")
    if isinstance(choices, list) and choices and is_message(lookup(choices[0], "message")):
        reply = [choices[0]["message"] | {"finish_reason": choices[0].get("finish_reason")}]
        response["choices"] = choices[1:]
    elif _is_messages(output):
        reply = [{"role": "assistant", "content": _output_blocks(response.pop("output"))}]
    else:
        return []
    usage = response.pop("usage") if isinstance(response.get("usage"), dict) else {}
    return [reply[0] | {"usage": usage, "model": response.get("model")}]


def _output_blocks(items: list[Any]) -> list[Any]:
    blocks: list[Any] = []
    for item in items:
        spoken = lookup(item, "role") and isinstance(item.get("content"), list)
        blocks += item["content"] if spoken else [item]
    return blocks


def _atif_steps(source: Any) -> list[Draft]:
    if not isinstance(source, dict):
        return message_steps(source)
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
    steps = message_steps(rest | named)
    if metrics:
        steps[0]["metrics"] = read_usage(metrics).metrics
    for result in results if isinstance(results, list) else []:
        steps.append(part_step(read_result(result if isinstance(result, dict) else {"content": result})))
    return steps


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

    def first_time(fields: dict[str, Any], *names: str) -> datetime | None:
        for name in names:
            if (value := lookup(fields, name)) is not None:
                try:
                    return read_time(value, date_order)
                except AmbiguousDate:
                    raise
                except InvalidInput:
                    continue
        return None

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
