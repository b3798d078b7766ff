"""The messages that a span holds. This finds them; `dialects` reads them."""

from typing import Any

from stepseal.producers.dialects.fields import as_list, as_object, embedded_json, lookup
from stepseal.producers.dialects.messages import is_message, read_message
from stepseal.producers.dialects.model import Result
from stepseal.producers.dialects.steps import Draft, conclude, part_step, steps_of
from stepseal.producers.dialects.tools import read_call, read_result
from stepseal.producers.otlp import conventions
from stepseal.producers.otlp.conventions import INPUT, OUTPUT, first
from stepseal.producers.otlp.spans import MESSAGE_EVENT, Span

_WRAPPERS = ("message", "tool_call", "message_content", "document")
_MAX_PATH = 12
_MAX_MESSAGES = 20_000  # A longer list is kept whole, as one step.


def documents(span: Span) -> Any:
    found = _indexed(span, "retrieval.documents") or _indexed(span, "reranker.output_documents")
    return found or embedded_json(first(span.attributes, OUTPUT))


def conversation(span: Span) -> tuple[list[Draft], list[Draft]]:
    """What the model, or the agent, was given and what it answered."""
    attributes = span.attributes
    for name, fields in span.events:
        if name == "gen_ai.client.inference.operation.details":
            attributes = fields | attributes
    request = embedded_json(attributes.get("gcp.vertex.agent.llm_request"))
    response = embedded_json(attributes.get("gcp.vertex.agent.llm_response"))
    sent_events, answer_events = _event_messages(span)
    sent = (
        _listed(attributes.get("gen_ai.input.messages"))
        or _indexed(span, "llm.input_messages")
        or _indexed(span, "gen_ai.prompt")
        or sent_events
        or _listed(lookup(request, "contents"))
        or _vercel_prompt(attributes)
        # pydantic-ai puts no messages on a model call that failed.
        or _listed(span.error and attributes.get("pydantic_ai.all_messages"))
    )
    answers = (
        _listed(attributes.get("gen_ai.output.messages"))
        or _indexed(span, "llm.output_messages")
        or _indexed(span, "gen_ai.completion")
        or answer_events
        or _listed(lookup(response, "content"))
        or _vercel_answer(attributes)
    )
    if not answers and (call := embedded_json(attributes.get("llm.function_call"))):
        answers = [{"function_call": call}]
    if not sent and not answers:
        sent = _plain("user", first(attributes, (*INPUT, "gen_ai.prompt")))
        answers = _plain("assistant", first(attributes, (*OUTPUT, "gen_ai.completion")))
    system = embedded_json(attributes.get("gen_ai.system_instructions"))
    if system := system or lookup(request, "config.system_instruction"):
        sent = [{"role": "system", "content": system}, *sent]

    given = [step for message in sent for step in _steps("user", message)]
    answered = [step for message in answers for step in _steps("assistant", message)]
    if span.error:  # LangChain gives a failed call an empty reply.
        answered = [step for step in answered if step["content"] != ""]
    conclude(answered)
    if answered and str(attributes.get("openinference.span.kind")).upper() == "DECISION":
        answered[-1]["step_type"] = "decision"
    return given, answered


def tool_call(span: Span) -> Draft:
    name = first(span.attributes, conventions.TOOL_NAME) or span.name.removeprefix("execute_tool ")
    wrapped = _tool_message(span)
    call_id = conventions.tool_call_id(span) or (wrapped and wrapped.call_id)
    return part_step(read_call({"name": name, "id": call_id, "arguments": first(span.attributes, INPUT)}))


def tool_result(span: Span) -> Draft:
    error = span.error and conventions.failure(span.error)[0]
    if wrapped := _tool_message(span):
        wrapped.error = error or wrapped.error
        return part_step(wrapped)
    returned = first(span.attributes, OUTPUT)
    # Vercel's SDK always gives JSON, even for a text.
    if isinstance(returned, str) and span.attributes.keys() & {"ai.toolCall.result", "gen_ai.execute_tool.duration"}:
        parsed = embedded_json(f"[{returned}]")
        returned = parsed[0] if isinstance(parsed, list) and len(parsed) == 1 else returned
    return part_step(read_result({"content": error if returned is None else returned, "error": error}))


def _tool_message(span: Span) -> Result | None:
    """LangChain's tools return a whole message, and LangGraph's may return a command that ends in one."""
    returned = embedded_json(first(span.attributes, OUTPUT))
    command = as_object(returned) if lookup(returned, "goto") is not None else {}
    message = next(reversed(as_list(lookup(command, "update.messages"))), returned)
    if lookup(message, "tool_call_id", "data.tool_call_id", "kwargs.tool_call_id") is None:
        return None
    if not (is_message(message) or message.get("type") == "tool"):
        return None
    result = read_message(message).parts[0]
    if not isinstance(result, Result):
        return None
    if command:
        result.extra["command"] = command | {
            "update": {k: v for k, v in as_object(command.get("update")).items() if k != "messages"}
        }
    return result


def _steps(role: str, value: Any) -> list[Draft]:
    fields = dict(value) if isinstance(value, dict) else {"content": value}
    if "function_call_name" in fields:  # OpenInference's names for OpenAI's first form of a call.
        name, arguments = fields.pop("function_call_name"), fields.pop("function_call_arguments_json", None)
        fields["function_call"] = {"name": name, "arguments": arguments}
    message = read_message(fields if is_message(fields) else {"role": role} | fields)
    message.usage = None  # The span counts its tokens, and a prompt's history was counted before.
    steps = steps_of(message)
    if message.unknown_kinds:
        steps[0]["metadata"]["unknown_parts"] = message.unknown_kinds
    return steps


def _plain(role: str, value: Any) -> list[Any]:
    return [] if value in (None, "") else [{"role": role, "content": [embedded_json(value)]}]


def _listed(value: Any) -> list[Any]:
    """Text that an SDK cut off at its length limit is no longer JSON, and stays one message."""
    parsed = embedded_json(value)
    if not isinstance(parsed, list):
        return [parsed] if parsed else []
    return [embedded_json(each) for each in parsed] if len(parsed) <= _MAX_MESSAGES else [{"content": [value]}]


def _vercel_prompt(attributes: dict[str, Any]) -> list[Any]:
    if messages := _listed(attributes.get("ai.prompt.messages")):
        return messages
    prompt = embedded_json(attributes.get("ai.prompt"))
    if not isinstance(prompt, dict):
        return _listed(prompt)
    system = as_list(lookup(prompt, "system", "instructions"))
    system = [{"role": "system", "content": each} if isinstance(each, str) else each for each in system]
    return system + _listed(lookup(prompt, "messages", "prompt"))


def _vercel_answer(attributes: dict[str, Any]) -> list[Any]:
    reply = {
        "reasoning": attributes.get("ai.response.reasoning"),
        "content": attributes.get("ai.response.text") or attributes.get("ai.response.object"),
        "tool_calls": _listed(attributes.get("ai.response.toolCalls")),
    }
    return [reply] if any(reply.values()) else []


def _event_messages(span: Span) -> tuple[list[Any], list[Any]]:
    """Earlier versions of the GenAI conventions put each message in an event, or in a log record."""
    sent, answers = [], []
    for name, fields in span.events:
        body = {key: value for key, value in fields.items() if not key.startswith("gen_ai.")}
        content = embedded_json(body.get("content"))
        if name == "gen_ai.choice":
            message = embedded_json(body.pop("message", content))
            answers.append(body | {"content": None} | (message if isinstance(message, dict) else {"content": message}))
        elif (event := MESSAGE_EVENT.fullmatch(name)) and event[1]:
            is_whole = is_message(content) and "parts" in content  # As Google's ADK sends it.
            sent.append(
                {"role": event[1]} | body | {"content": None if is_whole else content} | (content if is_whole else {})
            )
    return sent, answers


def _indexed(span: Span, prefix: str) -> list[Any]:
    """The list that attributes such as `prefix.0.message.role` spell out."""
    tree: dict[str, Any] = {}
    for name, value in span.attributes.items():
        if name.startswith(prefix + "."):
            *path, leaf = name[len(prefix) + 1 :].split(".", _MAX_PATH)
            if not path or not path[0].isdecimal():
                continue
            holder = tree
            for part in path:
                if part not in _WRAPPERS:
                    if not isinstance(holder.get(key := "content" if part == "contents" else part), dict):
                        holder[key] = {}
                    holder = holder[key]
            holder.setdefault(leaf, value)
    return _with_lists(tree) or []


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(key.isdecimal() for key in node):
        return [_with_lists(node[key]) for key in sorted(node, key=lambda key: (len(key), key))]
    return {key: _with_lists(value) for key, value in node.items()}
