"""Where the GenAI conventions, OpenInference, OpenLLMetry, Vercel's AI SDK and Google's ADK put things in a span."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from stepseal.producers.dialects.fields import as_list, as_object, embedded_json, label, lookup
from stepseal.producers.otlp.spans import LABELS, Span

SESSION = ("gen_ai.conversation.id", "session.id", "gcp.vertex.agent.session_id")
_AGENT = ("gen_ai.agent.name", "agent.name", "gen_ai.agent.id", "ai.telemetry.functionId")
MODEL = (
    *("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "embedding.model_name"),
    *("ai.response.model", "ai.model.id", "decision.response.model_name", "decision.model_name"),
    "decision.request.model_name",
)
TOOL_NAME = ("gen_ai.tool.name", "tool.name", "traceloop.entity.name", "ai.toolCall.name")
_TOOL_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id")
INPUT = (
    "gen_ai.tool.call.arguments",
    "tool_arguments",
    "gcp.vertex.agent.tool_call_args",
    "gen_ai.retrieval.query.text",
    "reranker.query",
    "input.value",
    "traceloop.entity.input",
    "ai.toolCall.args",
    "ai.values",
)
OUTPUT = (
    "gen_ai.tool.call.result",
    "tool_response",
    "gcp.vertex.agent.tool_response",
    "gen_ai.retrieval.documents",
    "output.value",
    "traceloop.entity.output",
    "final_result",
    "ai.toolCall.result",
    "ai.ranking",
)
_TOKENS = {
    "input_tokens": (
        *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
        *("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens", "decision.token_count.input"),
    ),
    "output_tokens": (
        *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
        *("ai.usage.outputTokens", "ai.usage.completionTokens", "decision.token_count.output"),
    ),
}
_TOKEN_DETAILS = {
    "cache_read_tokens": (
        *("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
        *("gen_ai.usage.details.cache_read_tokens", "llm.token_count.prompt_details.cache_read"),
        *("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
    ),
    "cache_write_tokens": (
        *("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_write.input_tokens"),
        *("gen_ai.usage.cache_creation_input_tokens", "gen_ai.usage.details.cache_write_tokens"),
        *("llm.token_count.prompt_details.cache_write", "ai.usage.inputTokenDetails.cacheWriteTokens"),
    ),
    "reasoning_tokens": (
        *("gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens", "llm.usage.reasoning_tokens"),
        *("gen_ai.usage.details.reasoning_tokens", "llm.token_count.completion_details.reasoning"),
        *("ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"),
    ),
}
_VERSIONS = {
    "version": ("service.version", "gen_ai.agent.version", "langfuse.release"),
    "prompt_version": (
        *("gen_ai.prompt.version", "llm.prompt_template.version", "traceloop.prompt.version"),
        *("prompt_version", "promptVersion"),
    ),
}
_TAGS = ("tag.tags", "langfuse.trace.tags", "logfire.tags", "tags")
_CUSTOM = re.compile(
    r"(ai\.(telemetry\.metadata|settings\.(context|runtimeContext))|traceloop\.association\.properties)\."
)
_CUSTOM_SESSION = ("session_id", "sessionId", "conversation_id", "conversationId", "thread_id", "threadId")
# Read into steps, or bulk that every call repeats.
_NOT_KEPT = re.compile(
    r"gen_ai\.(input\.messages|output\.messages|system_instructions|prompt|completion|tool\.definitions)"
    r"|llm\.((in|out)put_messages|tools|request\.functions)|(in|out)put\.mime_type|logfire\.json_schema"
    r"|(retrieval|reranker)\.\w*documents|embedding\.embeddings|gcp\.vertex\.agent\.llm_re"
    r"|ai\.(prompt($|\.messages|\.tools)|response\.(text|toolCalls|object|reasoning)$|embeddings?$|schema$)"
    r"|pydantic_ai\.all_messages|model_request_parameters"
)
_CREDENTIAL = re.compile(r"header|authorization|api[_.-]?key", re.IGNORECASE)


def first(attributes: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) is not None), None)


def session(span: Span) -> Any:
    return first(span.attributes, SESSION) or first(_custom(span), _CUSTOM_SESSION)


def agent_name(span: Span) -> str | None:
    named = label(first(span.attributes, _AGENT)) or label(lookup(_metadata(span), "lc_agent_name"))
    if named or span.kind != "agent" or "ai.operationId" in span.attributes:
        return named
    return label(span.name.removeprefix("invoke_agent"))


def labels(attributes: dict[str, Any]) -> dict[str, str]:
    """The fields of a step that consent depends on."""
    return {name: str(value) for name in LABELS if (value := attributes.get(f"stepseal.{name}")) not in (None, "")}


def is_identifying(name: str) -> bool:
    """Whether an attribute gives a step's session, its agent or a label that consent depends on."""
    if found := _CUSTOM.match(name):
        return name[found.end() :] in _CUSTOM_SESSION
    return name in (*SESSION, *_AGENT, "service.name", *(f"stepseal.{each}" for each in LABELS))


def labels_only(span: Span) -> Span:
    """A span that tells nothing, but still labels the others of its trace."""
    kept = {f"stepseal.{name}": value for name, value in labels(span.attributes).items()}
    return replace(span, name="span", kind="other", attributes=kept, events=[], error=None, lost={})


def tokens(span: Span) -> dict[str, int]:
    """The input is the whole prompt, cached tokens included."""
    counts = _counts(span, _TOKENS)
    if counts:
        counts |= {name: count for name, count in _counts(span, _TOKEN_DETAILS).items() if count}
        cached = counts.get("cache_read_tokens", 0) + counts.get("cache_write_tokens", 0)
        if cached > counts.get("input_tokens", cached):  # So it is Anthropic's own count, which leaves them out.
            counts["input_tokens"] += cached
    return counts


def _counts(span: Span, table: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    counts = {name: str(first(span.attributes, names)).removesuffix(".0") for name, names in table.items()}
    return {name: int(count) for name, count in counts.items() if count.isdecimal() and len(count) < 16}


def without_credentials(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not _CREDENTIAL.search(name)}


def other_attributes(span: Span) -> dict[str, Any]:
    return {
        name: value
        for name, value in without_credentials(span.attributes).items()
        if name not in INPUT and name not in OUTPUT and not _NOT_KEPT.match(name)
    }


def about(span: Span) -> dict[str, Any]:
    """The release, prompt version and tags, which hold for the spans below too."""
    known = _custom(span) | as_object(_metadata(span)) | span.attributes
    found: dict[str, Any] = {name: label(first(known, names)) for name, names in _VERSIONS.items()}
    found = {name: text[:1024] for name, text in found.items() if text}
    if tags := [text[:256] for tag in as_list(embedded_json(first(known, _TAGS)))[:100] if (text := label(tag))]:
        found["tags"] = tags
    return found


def tool_call_id(span: Span) -> Any:
    return first(span.attributes, _TOOL_CALL_ID) or lookup(_metadata(span), "lc_tool_call_id")


def is_handoff(span: Span) -> bool:
    """The OpenAI Agents SDK's. It names two agents, and not the tool that the model called."""
    return span.name.startswith("handoff") and first(span.attributes, TOOL_NAME) is None


def failure(error: str) -> tuple[str, str]:
    """What went wrong, and its traceback."""
    what, heading, frames = error.partition("Traceback (most recent call last)")
    return (what.strip(), heading + frames) if heading and what.strip() else (error, "")


def cause(error: str) -> str:
    """What stays the same as an error passes up through spans, each of which words it anew."""
    what = failure(error)[0]
    return what[what.index(": {") :] if ": {" in what and what.endswith("}") else what


def _metadata(span: Span) -> Any:
    return embedded_json(span.attributes.get("metadata"))


def _custom(span: Span) -> dict[str, Any]:
    """What the application gave Vercel's SDK or OpenLLMetry, by its own names."""
    return {name[found.end() :]: value for name, value in span.attributes.items() if (found := _CUSTOM.match(name))}
