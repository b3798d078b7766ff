"""Importing a trace again that version 0.1.0 has sealed."""

from collections.abc import Iterable, Sequence
from typing import Literal

from stepseal.producers.dialects.steps import Draft

EARLIER_KEYS = """SELECT idempotency_key FROM steps WHERE session_id IN (SELECT unnest(?))
    AND idempotency_key LIKE 'otlp:%' AND json_extract(metadata, '$.mapping') IS NULL"""


def sessions_to_search(steps: Iterable[Draft]) -> list[str]:
    """Where 0.1.0 would have put these steps. It named a session after its trace if it found no other id."""
    return sorted({name for step in steps if (trace := trace_of(step)) for name in (trace, step["session_id"])})


def trace_of(step: Draft) -> str | None:
    metadata = step.get("metadata")
    is_mapped = isinstance(metadata, dict) and "mapping" in metadata and "trace_id" in metadata
    return _trace_in(key) if is_mapped and (key := str(step.get("idempotency_key"))).startswith("otlp:") else None


def standings(steps: Sequence[Draft], earlier_keys: Iterable[str]) -> list[Literal["new", "sealed", "changed"]]:
    """A `sealed` step has more fields now, so it would conflict. A `changed` one would mix two readings of a trace."""
    keys = set(earlier_keys)
    traces = set(map(_trace_in, keys))
    return [
        "new" if trace_of(step) not in traces else "sealed" if step["idempotency_key"] in keys else "changed"
        for step in steps
    ]


def _trace_in(key: str) -> str:
    return key[5:37]
