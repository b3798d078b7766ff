"""Where the GenAI conventions, OpenInference, OpenLLMetry and Google's ADK each put things in a span."""

import re
from typing import Any

from msgspec.structs import replace

from stepseal.producers.importers.messages import Draft, conclude, message_steps
from stepseal.producers.importers.record import embedded_json, label, lookup
from stepseal.producers.otlp.spans import LABELS, Span

SESSION = ("gen_ai.conversation.id", "session.id", "gcp.vertex.agent.session_id")
MODEL = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "embedding.model_name")
TOOL_NAME = ("gen_ai.tool.name", "tool.name", "traceloop.entity.name")
TOOL_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "tool_call.id")
INPUT = (
    "gen_ai.tool.call.arguments",
    "tool_arguments",
    "gcp.vertex.agent.tool_call_args",
    "gen_ai.retrieval.query.text",
    "reranker.query",
    "input.value",
    "traceloop.entity.input",
)
OUTPUT = (
    "gen_ai.tool.call.result",
    "tool_response",
    "gcp.vertex.agent.tool_response",
    "gen_ai.retrieval.documents",
    "output.value",
    "traceloop.entity.output",
    "final_result",
)
_TOKENS = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": (
        "gen_ai.usage.output_tokens",
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
    ),
}
# Read into steps, or bulk that every call repeats, or likely to hold credentials.
_NOT_KEPT = re.compile(
    r"gen_ai\.(input\.messages|output\.messages|system_instructions|prompt|completion|tool\.definitions)"
    r"|llm\.((in|out)put_messages|tools|request\.functions)|(in|out)put\.mime_type|logfire\.json_schema"
    r"|(retrieval|reranker)\.\w*documents|embedding\.embeddings|gcp\.vertex\.agent\.llm_re"
    r"|pydantic_ai\.all_messages|model_request_parameters|(?i:.*(header|authorization|api[_.-]?key))"
)
_WRAPPERS = ("message", "tool_call", "message_content", "document")
_MAX_PATH = 12


def first(attributes: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) is not None), None)


def agent_name(span: Span) -> str | None:
    named = label(first(span.attributes, ("gen_ai.agent.name", "agent.name", "gen_ai.agent.id")))
    return named or (label(span.name.removeprefix("invoke_agent")) if span.kind == "agent" else None)


def labels(attributes: dict[str, Any]) -> dict[str, str]:
    """The fields of a step that consent depends on."""
    return {name: str(value) for name in LABELS if (value := attributes.get(f"stepseal.{name}")) not in (None, "")}


def labels_only(span: Span) -> Span:
    """A span that tells nothing, but still labels the others of its trace."""
    kept = {f"stepseal.{name}": value for name, value in labels(span.attributes).items()}
    return replace(span, name="span", kind="other", attributes=kept, events=[], error=None)


def tokens(span: Span) -> dict[str, int]:
    counts = {name: str(first(span.attributes, names)).removesuffix(".0") for name, names in _TOKENS.items()}
    return {name: int(count) for name, count in counts.items() if count.isdecimal() and len(count) < 16}


def other_attributes(span: Span) -> dict[str, Any]:
    return {
        name: value
        for name, value in span.attributes.items()
        if name not in INPUT and name not in OUTPUT and not _NOT_KEPT.match(name)
    }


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
    )
    answers = (
        _listed(attributes.get("gen_ai.output.messages"))
        or _indexed(span, "llm.output_messages")
        or _indexed(span, "gen_ai.completion")
        or answer_events
        or _listed(lookup(response, "content"))
    )
    if not sent and not answers:
        sent = _plain("user", first(attributes, (*INPUT, "gen_ai.prompt")))
        answers = _plain("assistant", first(attributes, (*OUTPUT, "gen_ai.completion")))
    system = embedded_json(attributes.get("gen_ai.system_instructions"))
    if system := system or lookup(request, "config.system_instruction"):
        sent = [{"role": "system", "content": system}, *sent]

    given = [step for message in sent for step in _steps("user", message)]
    answered = [step for message in answers for step in _steps("assistant", message)]
    conclude(answered)
    return given, answered


def _steps(role: str, message: Any) -> list[Draft]:
    return message_steps({"role": role} | (message if isinstance(message, dict) else {"content": message}))


def _plain(role: str, value: Any) -> list[Any]:
    return [] if value in (None, "") else [{"role": role, "content": [embedded_json(value)]}]


def _listed(value: Any) -> list[Any]:
    """Text that an SDK cut off at its length limit is no longer JSON, and stays one message."""
    value = embedded_json(value)
    return [embedded_json(each) for each in value] if isinstance(value, list) else [value] if value else []


def _event_messages(span: Span) -> tuple[list[Any], list[Any]]:
    """Earlier versions of the GenAI conventions put each message in an event."""
    sent, answers = [], []
    for name, fields in span.events:
        body = {key: value for key, value in fields.items() if not key.startswith("gen_ai.")}
        if name == "gen_ai.choice":
            message = embedded_json(body.pop("message", None))
            answers.append(body | (message if isinstance(message, dict) else {"content": message}))
        elif role := re.fullmatch(r"gen_ai\.(system|user|assistant|tool)\.message", name):
            sent.append({"role": role[1]} | body | {"content": embedded_json(body.get("content"))})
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
