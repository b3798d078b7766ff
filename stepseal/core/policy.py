"""Keys, grants and reclassifications, as the admin records have left them. No I/O and no clock."""

from datetime import datetime
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from msgspec.structs import asdict, replace

from stepseal.core.errors import InvalidInput

Operation = Literal["ingest", "query", "replay"]
Classification = Literal["public", "internal", "confidential", "restricted"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
CLASSIFICATIONS: tuple[Classification, ...] = get_args(Classification)

HIGHEST = len(CLASSIFICATIONS) - 1
LEVELS = {"": 0} | {label: level for level, name in enumerate(CLASSIFICATIONS) for label in (name, str(level))}


def classification_named(label: str | int) -> Classification:
    if not (text := str(label).strip().lower()) or text not in LEVELS:
        raise InvalidInput(f"a classification is one of: {', '.join(CLASSIFICATIONS)}")
    return CLASSIFICATIONS[LEVELS[text]]


class Labels(NamedTuple):
    """What consent depends on."""

    session_id: str
    step_id: str
    subject_id: str | None
    classification: str | None

    @classmethod
    def of(cls, step: Any) -> "Labels":
        """Of a step, or of a row with the same names."""
        return cls._make(step[name] if isinstance(step, dict) else getattr(step, name) for name in cls._fields)


class ApiKey(msgspec.Struct, frozen=True):
    key_id: str
    name: str
    roles: tuple[str, ...]
    sha256: str
    created_at: datetime
    revoked_at: datetime | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "sha256"} | {"roles": list(self.roles)}


class Grant(msgspec.Struct, frozen=True):
    grant_id: str
    subject_id: str
    grantee: str
    operations: tuple[Operation, ...]
    purpose: str
    max_classification: Classification
    starts_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None = None

    def status(self, now: datetime) -> str:
        if self.revoked_at:
            return "revoked"
        if now < self.starts_at:
            return "not_started"
        return "expired" if self.expires_at and now >= self.expires_at else "active"

    def permits(self, operation: Operation, purpose: str | None, now: datetime) -> bool:
        return operation in self.operations and purpose == self.purpose and self.status(now) == "active"

    def reaches(self, label: str | None) -> bool:
        """A label that we don't know counts as the highest."""
        return LEVELS.get((label or "").strip(" ").lower(), HIGHEST) <= LEVELS[self.max_classification]

    def to_dict(self, now: datetime) -> dict[str, Any]:
        return asdict(self) | {"operations": list(self.operations), "status": self.status(now)}


class Policy:
    """One thread applies records while others read, so readers iterate over copies."""

    def __init__(self) -> None:
        self.keys: dict[str, ApiKey] = {}  # By the token's hash.
        self.grants: dict[str, Grant] = {}
        self.reclassified: dict[tuple[str, str], Classification] = {}  # By session id and step id.
        self._held: dict[str, dict[str, tuple[str, ...]]] = {}  # Grant ids, by grantee and subject.

    def apply(self, type: str, data: dict[str, Any], received_at: datetime) -> None:
        """Take in the next admin record."""
        match type:
            case "api_key":
                self.keys[data["sha256"]] = msgspec.convert(data | {"created_at": received_at}, ApiKey)
            case "api_key_revocation":
                for key in self.live_keys(data["key"]):
                    self.keys[key.sha256] = replace(key, revoked_at=received_at)
            case "grant":
                grant = self.grants[data["grant_id"]] = msgspec.convert(data, Grant)
                held = self._held.setdefault(grant.grantee, {})
                held[grant.subject_id] = (*held.get(grant.subject_id, ()), grant.grant_id)
            case "grant_revocation":
                grant = self.grants[data["grant_id"]]
                self.grants[grant.grant_id] = replace(grant, revoked_at=grant.revoked_at or received_at)
            case "reclassification":
                self.reclassified[data["session_id"], data["step_id"]] = data["classification"]

    def live_keys(self, name_or_id: str) -> list[ApiKey]:
        return [key for key in list(self.keys.values()) if name_or_id in (key.name, key.key_id) and not key.revoked_at]

    def classification(self, step: Labels) -> str | None:
        return self.reclassified.get((step.session_id, step.step_id), step.classification)

    def best_grant(
        self, grantee: str, subject_id: str, operation: Operation, purpose: str | None, now: datetime
    ) -> Grant | None:
        """Of those that permit this use, the one that reaches the highest classification."""
        held = (self.grants[grant_id] for grant_id in self._held.get(grantee, {}).get(subject_id, ()))
        matching = (grant for grant in held if grant.permits(operation, purpose, now))
        return max(matching, key=lambda grant: LEVELS[grant.max_classification], default=None)

    def best_grants(self, grantee: str, operation: Operation, purpose: str | None, now: datetime) -> dict[str, Grant]:
        """By subject."""
        subjects = list(self._held.get(grantee, {}))
        return {each: grant for each in subjects if (grant := self.best_grant(grantee, each, operation, purpose, now))}
