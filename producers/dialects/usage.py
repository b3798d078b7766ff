"""Token counts. Providers differ on whether the prompt includes its cached part, and the reply its reasoning."""

from typing import Any

from stepseal.producers.dialects.fields import lookup, set_fields, take
from stepseal.producers.dialects.model import Usage

_INPUT = ("input_tokens", "prompt_tokens", "prompt_token_count")
_OUTPUT = ("output_tokens", "completion_tokens", "candidates_token_count")
_CAMEL_INPUT = ("inputTokens", "promptTokens", "promptTokenCount")
_CAMEL_OUTPUT = ("outputTokens", "completionTokens", "candidatesTokenCount", "responseTokenCount")
# Counted beside the input by Anthropic, Bedrock and Inspect, and beside the input or the output by Gemini.
_READ_BESIDE = ("cache_read_input_tokens", "cacheReadInputTokens", "input_tokens_cache_read")
_WRITTEN_BESIDE = ("cache_creation_input_tokens", "cacheWriteInputTokens", "input_tokens_cache_write")
_TOOL_PROMPT_BESIDE = ("toolUsePromptTokenCount", "tool_use_prompt_token_count")
_THOUGHTS_BESIDE = ("thoughtsTokenCount", "thoughts_token_count")
_READ = (
    "cache_read_tokens",
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "input_token_details.cache_read",
    "cached_tokens",
    "cached_input_tokens",
    "cachedInputTokens",
    "cachedContentTokenCount",
    "cached_content_token_count",
    "prompt_cache_hit_tokens",
)
_WRITTEN = (
    "cache_write_tokens",
    "prompt_tokens_details.cache_write_tokens",
    "input_tokens_details.cache_write_tokens",
    "input_token_details.cache_creation",
    "cache_write_input_tokens",
)
_REASONING = (
    "reasoning_tokens",
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
    "output_tokens_details.thinking_tokens",
    "output_token_details.reasoning",
    "reasoning_output_tokens",
    "reasoningTokens",
)


def read_usage(fields: dict[str, Any]) -> Usage:
    """A count that is added to another leaves `extra`, so that no reader adds it again."""
    rest = set_fields(fields)
    is_whole = "prompt_tokens" in rest  # A gateway gives OpenAI's total, with Anthropic's parts of it beside.
    usage = Usage(take(rest, *_INPUT), take(rest, *_OUTPUT), extra=rest)
    for key, names in (("input_tokens", _CAMEL_INPUT), ("output_tokens", _CAMEL_OUTPUT)):
        if getattr(usage, key) is None and (count := take(rest, *names)) is not None:
            setattr(usage, key, count)
            usage.revised = True

    def move(names: tuple[str, ...], total: str) -> int | None:
        so_far = whole_number(getattr(usage, total) or 0)
        name = next((name for name in names if _count(rest, name)), None)
        if name is None or so_far is None:
            return None
        count = whole_number(rest.pop(name)) or 0
        setattr(usage, total, so_far + count)
        usage.revised = True
        return count

    if not is_whole:
        usage.cache_read_tokens = move(_READ_BESIDE, "input_tokens")
        usage.cache_write_tokens = move(_WRITTEN_BESIDE, "input_tokens")
    move(_TOOL_PROMPT_BESIDE, "input_tokens")
    usage.cache_read_tokens = usage.cache_read_tokens or _count(rest, *_READ, *_READ_BESIDE)
    usage.cache_write_tokens = usage.cache_write_tokens or _count(rest, *_WRITTEN, *_WRITTEN_BESIDE)
    usage.reasoning_tokens = move(_THOUGHTS_BESIDE, "output_tokens") or _count(rest, *_REASONING)
    return usage


def _count(fields: dict[str, Any], *paths: str) -> int | None:
    return next(filter(None, (whole_number(lookup(fields, path)) for path in paths)), None)


def whole_number(count: Any) -> int | None:
    """Exports also spell 10 as 10.0 or "10"."""
    digits = str(count).removesuffix(".0") if isinstance(count, int | float | str) else ""
    return int(digits) if digits.isdecimal() and len(digits) < 16 else None
