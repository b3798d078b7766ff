"""A conversation, whoever's dialect it came in.

`extra` holds the fields that have no place here, so that none is lost. `revised` marks what version 0.1.0 read in
another way: an imported step's id is a digest of its content, so the importer has to know.
"""

from dataclasses import dataclass, field
from typing import Any

TOKEN_KEYS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


@dataclass(slots=True, kw_only=True)
class _Piece:
    extra: dict[str, Any] = field(default_factory=dict)
    revised: bool = False


@dataclass(slots=True)
class Text(_Piece):
    text: str


@dataclass(slots=True)
class Thinking(_Piece):
    text: Any
    """Empty if the provider withheld it."""
    block: dict[str, Any] | None = None
    """As it was sent, with its signature, if it was a block."""


@dataclass(slots=True)
class Attachment(_Piece):
    """A picture, a file or any other part that is kept as it is."""

    value: Any


@dataclass(slots=True)
class Call(_Piece):
    name: str | None
    id: str | None
    arguments: Any


@dataclass(slots=True)
class Result(_Piece):
    name: str | None
    call_id: str | None
    content: Any
    error: str | None = None


@dataclass(slots=True)
class Unknown(Attachment):
    """A part that no dialect knows. It may hide a call, so reports count it."""

    kind: str


Part = Text | Thinking | Attachment | Call | Result


@dataclass(slots=True)
class Usage(_Piece):
    """The input includes cached tokens, and the output includes reasoning."""

    input_tokens: Any = None
    output_tokens: Any = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    @property
    def metrics(self) -> dict[str, Any]:
        counts = {key: count for key in TOKEN_KEYS if (count := getattr(self, key)) is not None}
        return counts | {name: value for name, value in self.extra.items() if name not in counts}


@dataclass(slots=True)
class Message(_Piece):
    role: str
    """`system`, `user`, `assistant` or `tool`, or a word of the source's own."""
    parts: list[Part]
    usage: Usage | None = None
    model: str | None = None
    unknown_kind: str | None = None
    """The type of an item that no dialect knows. Its fields are in `extra`."""

    @property
    def unknown_kinds(self) -> list[str]:
        kinds = [part.kind for part in self.parts if isinstance(part, Unknown)]
        return [self.unknown_kind, *kinds] if self.unknown_kind else kinds

    @property
    def is_revised(self) -> bool:
        return self.revised or any(piece and piece.revised for piece in (self.usage, *self.parts))
