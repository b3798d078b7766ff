"""Erasures, holds and retention periods."""

from datetime import datetime
from typing import TypedDict


class ErasureRow(TypedDict):
    """`stores` says "done" or "pending" for each store of this machine, and `pending` why. `record` is as signed."""

    erasure: int
    erased_at: datetime
    erased_by: str
    reason: str
    retention: bool
    entries: int
    status: str
    stores: dict[str, str]
    pending: dict[str, str]
    record: str


class Repeat(TypedDict):
    """A step that stays, although it repeats some of the erased text."""

    audit_id: str
    session_id: str
    step_number: int


class Erased(TypedDict):
    """What went, or in a dry run would go. The lists hold the first 100.

    `unsalted` and `keyed` count the entries whose hash, or whose id, can still confirm a guess. `branches` are those
    that are discarded. `held` counts what a hold kept from retention. Only a dry run looks for `repeats`.
    `unlabelled` counts the steps with no subject that stay in a session which loses a subject's step.
    """

    dry_run: bool
    steps: int
    conflicts: int
    rejected: int
    access_records: int
    session_count: int
    sessions: list[str]
    audit_ids: list[str]
    repeat_count: int
    repeats: list[Repeat]
    unlabelled: int
    unsalted: int
    keyed: int
    held: int
    branches: list[str]
    erasures: list[ErasureRow]


class HoldRow(TypedDict):
    """`status` is "active" or "released"."""

    hold_id: str
    subject_id: str | None
    session_id: str | None
    agent_id: str | None
    reason: str
    by: str
    created_at: datetime
    released_at: datetime | None
    released_by: str | None
    status: str


class Period(TypedDict):
    """How long an agent's steps are kept. With no agent, it is the ledger's own period."""

    agent_id: str | None
    keep_days: float
