"""The setting `redact`, for spans: before they are staged, and before any digest of their messages."""

from typing import Any

from msgspec.structs import replace

from stepseal.core.redaction import Redact, redact_value
from stepseal.core.values import dumps
from stepseal.producers.dialects.fields import embedded_json
from stepseal.producers.otlp.conventions import is_identifying
from stepseal.producers.otlp.spans import Span


def redacted(span: Span, redact: Redact | None) -> Span:
    """Attributes keep their names, and those that say whose the span is keep their values."""
    if redact is None:
        return span

    def text(value: str) -> str:
        """JSON is parsed first: an escape could hide a secret, and a replacement could break the JSON."""
        if (parsed := embedded_json(value)) is value:
            return redact(value)
        return value if (changed := redact_value(parsed, text)) is parsed else dumps(changed).decode()

    def each(attributes: dict[str, Any]) -> dict[str, Any]:
        return {key: value if is_identifying(key) else redact_value(value, text) for key, value in attributes.items()}

    clean = replace(
        span,
        name=redact(span.name),
        attributes=each(span.attributes),
        resource=each(span.resource),
        events=[(redact(name), each(fields)) for name, fields in span.events],
        error=span.error and redact(span.error),
    )
    return span if clean == span else replace(clean, redacted=True)
