"""The part of `Ledger` that knows who may do what: credentials, consent and classification."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary, proxy

import jiter

from stepseal.access.identity import API_KEY_PREFIX, ROLES, Identity, check_name, choose, token_hash
from stepseal.access.policy import OPERATIONS, Policy, classification_named
from stepseal.core.errors import InvalidInput, NotFound, Unauthenticated
from stepseal.core.ids import MAX_ID_CHARS
from stepseal.core.values import jsonable, to_datetime
from stepseal.ledger.approving import Approving
from stepseal.ledger.auditing import Auditing
from stepseal.ledger.writing import Writing

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from stepseal.access.gate import Gate
    from stepseal.backend.parts import Backend
    from stepseal.ledger import Ledger
    from stepseal.ledger.actor import Actor
    from stepseal.projections.store.manifest import Snapshot

_gates: WeakKeyDictionary[Backend, Gate] = WeakKeyDictionary()
_gates_lock = threading.Lock()


class Governing(Approving, Auditing, Writing):
    _administrator: str | None = None  # Set on the copies that an actor administers through.

    def as_actor(self, name: str, *, purpose: str | None = None, roles: str | Iterable[str] | None = None) -> Actor:
        """This ledger as `name` may use it, under consent. The caller vouches for the name.

        By default the actor may write and read; `roles` gives it those of an API key instead.
        """
        chosen = ("writer", "auditor") if roles is None else choose("roles", roles, ROLES)
        return self._actor(Identity(check_name(name), chosen, authenticated=False), purpose)

    def authenticate(self, token: str, *, purpose: str | None = None) -> Actor:
        """The actor that an API key or OIDC token names. Call it for each request, so that revocation holds."""
        return self._actor(self._gate.identify(token), purpose)

    def decide(self, audit_id: str, decision: str, *, reason: str | None = None, value: Any = None) -> dict[str, Any]:
        """Give a step the decision "approve", "override" or "reject", as the approver in the setting `token`."""
        settings = self._backend.settings
        if not settings.token:
            raise Unauthenticated("a decision needs an approver's token: set STEPSEAL_TOKEN")
        actor = self.authenticate(settings.token, purpose=settings.purpose)
        return actor.decide(audit_id, decision, reason=reason, value=value)

    def create_api_key(self, name: str, roles: str | Iterable[str]) -> str:
        """Returns the token. The ledger keeps only its hash, so it can't be shown again."""
        token = API_KEY_PREFIX + secrets.token_urlsafe(32)
        key = {"name": check_name(name), "roles": choose("roles", roles, ROLES), "sha256": token_hash(token)}
        self._administer("api_key", {"key_id": f"key-{secrets.token_hex(6)}", **key})
        return token

    def revoke_api_key(self, key: str) -> None:
        """Revoke one key by its id, or all the keys of a name."""

        def check(policy: Policy) -> None:
            if not policy.live_keys(key):
                raise NotFound(f"no key in use has the name or id {key!r}; `stepseal keys list` shows them")

        self._administer("api_key_revocation", {"key": key}, check)

    def api_keys(self) -> list[dict[str, Any]]:
        """Every key, revoked ones too, without its token."""
        return [key.to_dict() for key in list(self._gate.policy().keys.values())]

    def grant(
        self,
        *,
        subject_id: str,
        grantee: str,
        operations: str | Iterable[str],
        purpose: str,
        max_classification: str | int = "internal",
        starts_at: datetime | str | None = None,
        expires_at: datetime | str | None = None,
        grant_id: str | None = None,
    ) -> dict[str, Any]:
        """Record a subject's consent to "ingest", "query" or "replay". By default it holds from now until revoked."""
        now = datetime.now(UTC)
        start = now if starts_at is None else to_datetime(starts_at)
        expiry = None if expires_at is None else to_datetime(expires_at)
        if expiry and expiry <= start:
            raise InvalidInput("a grant must expire after it starts; it starts now unless you give a start")
        grant_id = f"grant-{secrets.token_hex(6)}" if grant_id is None else _text("a grant id", grant_id)

        def check(policy: Policy) -> None:
            if grant_id in policy.grants:
                raise InvalidInput(f"there is already a grant {grant_id!r}; an id is used once")

        grant = {
            "grant_id": grant_id,
            "subject_id": _text("a subject id", subject_id),
            "grantee": check_name(grantee),
            "operations": choose("operations", operations, OPERATIONS),
            "purpose": _text("a purpose", purpose),
            "max_classification": classification_named(max_classification),
            "starts_at": start,
            "expires_at": expiry,
        }
        return self._administer("grant", grant, check).grants[grant_id].to_dict(now)

    def revoke_grant(self, grant_id: str) -> dict[str, Any]:
        """It stops counting at once. Steps written under it stay."""
        if not (grant := self._gate.policy().grants.get(grant_id)):
            raise NotFound(f"there is no grant {grant_id!r}; `stepseal grants list` shows them")
        if not grant.revoked_at:
            grant = self._administer("grant_revocation", {"grant_id": grant_id}).grants[grant_id]
        return grant.to_dict(datetime.now(UTC))

    def grants(self, *, subject_id: str | None = None, grantee: str | None = None) -> list[dict[str, Any]]:
        now, every = datetime.now(UTC), list(self._gate.policy().grants.values())
        return [
            each.to_dict(now)
            for each in every
            if subject_id in (None, each.subject_id) and grantee in (None, each.grantee)
        ]

    def reclassify(self, audit_id: str, classification: str | int, *, reason: str | None = None) -> None:
        """Change which grants reach a step. The step itself stays as recorded."""
        label, step = classification_named(classification), self.replay(audit_id)
        if step.subject_id is None:
            raise InvalidInput("the step has no subject, so no grant governs it and a classification would do nothing")
        ids = {"session_id": step.session_id, "step_id": step.step_id, "hash": step.hash}
        self._administer("reclassification", ids | {"classification": label, "reason": reason})

    def current_state(self, subject_id: str) -> dict[str, Any]:
        """The latest value of each of a subject's `facts`, and the `audit_ids` of the steps that asserted them."""
        return self._state(subject_id, self._facts(subject_id))

    def access_log(
        self, *, subject_id: str | None = None, limit: int | None = None, offset: int = 0
    ) -> list[dict[str, Any]]:
        """Reads of subjects' data, and refusals, newest first."""
        from stepseal.projections.sql.filters import page

        return self.query(
            "SELECT * FROM access_log WHERE $subject::VARCHAR IS NULL OR list_contains(subjects, $subject) "
            "ORDER BY session_id DESC, step_number DESC LIMIT $limit OFFSET $offset",
            {"subject": jsonable(subject_id), **page(limit, offset)},
        )

    def _facts(self, subject_id: str) -> list[dict[str, Any]]:
        return self.query("SELECT * FROM subject_facts WHERE subject_id = ? ORDER BY key", [jsonable(subject_id)])

    @staticmethod
    def _state(subject_id: str, facts: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "subject_id": subject_id,
            "facts": {fact["key"]: jiter.from_json((fact["value"] or "null").encode()) for fact in facts},
            "audit_ids": {fact["key"]: fact["audit_id"] for fact in facts},
        }

    def _actor(self, identity: Identity, purpose: str | None) -> Actor:
        from stepseal.ledger.actor import Actor

        return Actor(cast("Ledger", self), identity, None if purpose is None else _text("a purpose", purpose))

    def _administer(self, type: str, data: dict[str, Any], check: Callable[[Policy], None] | None = None) -> Policy:
        gate = self._gate
        # If the policy has got ahead of the records that `append` saw, the sequence number is taken and it retries.
        self._backend.controls.append(
            type, data | {"by": self._administrator}, (lambda _: check(gate.policy())) if check else None
        )
        return gate.policy()

    @property
    def _gate(self) -> Gate:
        from stepseal.access.gate import Gate

        backend = self._backend
        with _gates_lock:
            if backend not in _gates:
                _gates[backend] = Gate(proxy(backend))
            return _gates[backend]

    def _define(self, db: DuckDBPyConnection, snapshots: Sequence[Snapshot], sql: str) -> None:
        if self._scope:  # First, since other parts may copy rows.
            self._scope.narrow(db)
        super()._define(db, snapshots, sql)


def _text(what: str, value: str) -> str:
    if not isinstance(value, str) or not value.strip() or len(text := jsonable(value)) > MAX_ID_CHARS:
        raise InvalidInput(f"{what} is text of 1 to {MAX_ID_CHARS} characters")
    return str(text)
