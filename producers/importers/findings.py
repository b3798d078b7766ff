"""What the person should be told about how a file was read."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_MAX_KINDS = 100


@dataclass
class Findings:
    """How a file was read.

    Attributes:
        formats: The formats that were found in the file.
        zoneless_times: Times that named no zone, and were read in that of `timezone`.
        unnamed_agents: Steps that named no agent, and were given `agent_id` or "imported".
        without_content: Lines of a flat log in which no content was found.
        spans: OpenTelemetry spans that were read.
        spans_without_genai: Those of them that said nothing of a model, a tool or an agent.
        unknown_parts: By kind, the parts of messages that no dialect knows. They are kept as they are.
        left_out: By kind, the records that were not imported, because they repeat others or belong to no session.
        moved_sessions: For each session that version 0.1.0 imported in another way, the new one that has its steps.
        runs_read_differently: Runs without an id of their own that version 0.1.0 read in another way, where the
            ledger has imports that it may have made. If it imported them, they are now second sessions.
    """

    formats: list[str] = field(default_factory=list)
    zoneless_times: int = 0
    unnamed_agents: int = 0
    without_content: int = 0
    spans: int = 0
    spans_without_genai: int = 0
    unknown_parts: dict[str, int] = field(default_factory=dict, kw_only=True)
    left_out: dict[str, int] = field(default_factory=dict, kw_only=True)
    moved_sessions: dict[str, str] = field(default_factory=dict, kw_only=True)
    runs_read_differently: int = field(default=0, kw_only=True)

    def count_unknown(self, kinds: Iterable[str]) -> None:
        """Add to `unknown_parts`."""
        for kind in kinds:
            _count(self.unknown_parts, kind)

    def count_left_out(self, kind: object) -> None:
        """Add to `left_out`."""
        _count(self.left_out, str(kind)[:64])


def _count(counts: dict[str, int], kind: str) -> None:
    kind = kind if kind in counts or len(counts) < _MAX_KINDS else "other"
    counts[kind] = counts.get(kind, 0) + 1
