"""An entry: a small header, and the bytes that it seals."""

from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from stepseal.core.errors import IntegrityError

Kind = Literal["genesis", "step", "rejected", "conflict", "control"]
Outcome = Literal["sealed", "duplicate", "conflict", "rejected"]
BodyState = Literal["present", "withheld", "erased", "altered"]
ERASABLE = ("step", "conflict", "rejected")
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Header(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Holds no content, so a body can be withheld while its chain still verifies."""

    v: Literal[1]
    ledger: str
    partition: _Count
    index: _Count
    kind: Kind
    offset: Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]  # In the steps topic; -1 if never there.
    received_ms: Annotated[int, msgspec.Meta(ge=0, le=253_402_300_799_999)]
    body_sha256: str
    session_id: str | None = None
    step_id: str | None = None
    step_number: _Count | None = None
    prev_hash: str | None = None
    reason: str | None = None


class Entry(msgspec.Struct, frozen=True, gc=False):
    """Exactly as stored. These bytes are what gets hashed; nothing is serialised again to verify."""

    header: bytes
    body: bytes


encode_header = msgspec.json.Encoder().encode
_decode_header = msgspec.json.Decoder(Header).decode


def parse_header(raw: bytes) -> Header:
    try:
        return _decode_header(raw)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise IntegrityError(f"an entry's header is not format 1: {error}") from None


def body_hash(body: bytes) -> str:
    return sha256(body).hexdigest()


class Break(msgspec.Struct, frozen=True):
    """Where and how a session's chain fails."""

    step_number: int
    what: str
    expected: str | None = None
    actual: str | None = None

    def __str__(self) -> str:
        hashes = f" (expected {self.expected}, found {self.actual})" if self.expected or self.actual else ""
        return f"step {self.step_number}: {self.what}{hashes}"


def check_link(header: Header, length: int, head: str | None) -> Break | None:
    """Whether a step follows a session that has `length` steps and ends in the hash `head`."""
    if header.step_number != length + 1:
        what = f"it is missing or out of order, and step {header.step_number} stands in its place"
        return Break(length + 1, what, header.prev_hash, head)
    if header.prev_hash != head:
        return Break(max(length, 1), "its hash is not the one that the chain records", header.prev_hash, head)
    return None


def body_state(header: Header, body: bytes | None, erased: object = False) -> BodyState:
    """Every reader of a stored body asks this, and nothing else compares a body with its header.

    `erased` is whether an erasure covers the entry. Its body then counts as gone, even where it is still stored.
    """
    if body is not None and (body or not erased) and sha256(body).hexdigest() != header.body_sha256:
        return "altered"
    return "erased" if erased else "withheld" if body is None else "present"


def check_body(header: Header, body: bytes | None, erased: object = False) -> Break | None:
    if body_state(header, body, erased) == "altered":
        what = "its content was altered" if body else "its content was removed, and no erasure covers it"
        return Break(header.step_number or 0, what, header.body_sha256, body_hash(body or b""))
    return None
