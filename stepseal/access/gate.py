"""What every access check needs: the policy as of this moment, the attestation key, and the access log."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stepseal.access.identity import API_KEY_PREFIX, RESERVED, Identity, token_hash
from stepseal.access.policy import Grant, Policy
from stepseal.core.attestation import attest
from stepseal.core.errors import AccessDenied, ConfigurationError, Unauthenticated
from stepseal.core.ids import MAX_ID_CHARS
from stepseal.core.values import jsonable
from stepseal.producers.publishers.outgoing import Outgoing, prepare

if TYPE_CHECKING:
    from stepseal.access.oidc import Issuer
    from stepseal.backend.parts import Backend
    from stepseal.core.control import Keyring
    from stepseal.core.note import Signer

ACCESS = f"{RESERVED}access"

_CONTROL = b'"kind":"control"'  # In a header's text values, the quotes would be escaped.
_MAX_TOKEN_CHARS = 16_384
_MAX_TEXT_CHARS = 2**17  # More than the longest query that a server takes.
_SUBJECTS_PER_RECORD = 5000
_FAILED_LOGIN_INTERVAL_S = 60  # Strangers must not be able to fill the ledger.


def access_session() -> str:
    return f"{ACCESS}:{datetime.now(UTC):%Y-%m-%d}"


class Gate:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._policy = Policy()
        self._keyring: Keyring | None = None
        self._end = self._position = self._applied = 0
        self._failed_at: dict[str, float] = {}

    def policy(self) -> Policy:
        """Holds every admin record sealed before this call.

        Watching the log for control entries costs far less than projecting it, and needs no worker.
        """
        end = self._backend.log.ends()[0]
        with self._lock:
            if self._keyring is None or (end != self._end and self._controls_changed()):
                (snapshot,) = self._backend.projection.catch_up([0])
                if snapshot.manifest.as_of_ms is not None:
                    raise ConfigurationError("access can't be checked on a projection of an earlier time")
                for record in self._backend.controls.read(snapshot)[self._applied :]:
                    self._policy.apply(record.type, record.data, record.received_at)
                    self._applied += 1
                self._keyring, self._position = snapshot.tip.keyring, snapshot.manifest.position
            self._end = end
        return self._policy

    def _controls_changed(self) -> bool:
        anchored = False
        for run in self._backend.log.read(0, self._position):
            if run.note is None:
                break
            if any(_CONTROL in entry.header for entry in run.entries):
                return True
            anchored, self._position = True, run.position
        return not anchored  # The log was cut: let the projector say so.

    def signer(self) -> Signer | None:
        """The attestation key as of the last `policy()`, if this machine has it."""
        assert self._keyring
        return self._backend.keys.find(self._keyring.key("attestation"))

    def require_signer(self) -> Signer:
        self.policy()
        assert self._keyring
        return self._backend.keys.require(self._keyring.key("attestation"))

    def attested(self, steps: Sequence[Outgoing], writer: str, signer: Signer | None) -> Sequence[Outgoing]:
        if signer is None:
            return steps
        bodies = attest([step.body for step in steps], writer, signer, self._backend.log.keyring().ledger)
        return [Outgoing(step.session_id, step.step_id, body) for step, body in zip(steps, bodies, strict=True)]

    def identify(self, token: str) -> Identity:
        name = "unknown"
        try:
            if not isinstance(token, str) or not 0 < len(token := token.strip()) <= _MAX_TOKEN_CHARS:
                raise Unauthenticated("give a token; `stepseal keys create` makes one")
            if self.issuer and not token.startswith(API_KEY_PREFIX):
                return self.issuer.identify(token)
            if not (key := self.policy().keys.get(token_hash(token))):
                raise Unauthenticated("the token is not a key of this ledger")
            name = key.name
            if key.revoked_at:
                raise Unauthenticated("the key was revoked")
            return Identity(key.name, key.roles, authenticated=True)
        except Unauthenticated as error:
            if time.monotonic() - self._failed_at.get(name, float("-inf")) >= _FAILED_LOGIN_INTERVAL_S:
                self._failed_at[name] = time.monotonic()
                self.record(name, None, "authenticate", None, refusal=error)
            raise

    @cached_property
    def issuer(self) -> Issuer | None:
        settings = self._backend.settings
        if not settings.oidc_issuer:
            return None
        try:
            from stepseal.access.oidc import Issuer
        except ImportError:
            raise ConfigurationError("OIDC needs the server extra: pip install 'stepseal[server]'") from None
        return Issuer(settings.oidc_issuer, settings.oidc_audience, settings.oidc_name_claim, settings.oidc_roles_claim)

    def record(
        self,
        actor: str,
        purpose: str | None,
        action: str,
        target: str | None,
        *,
        grants: Iterable[Grant] = (),
        subjects: Sequence[str] = (),
        refusal: AccessDenied | None = None,
    ) -> None:
        """Durable on return. A read is answered only after this, so none goes unrecorded."""
        used = sorted({(grant.subject_id, grant.grant_id) for grant in grants})
        step: dict[str, Any] = {
            "session_id": access_session(),
            "agent_id": actor,
            "step_type": "refused" if refusal else "read",
            "name": action,
            "purpose": purpose and purpose[:MAX_ID_CHARS],
            "content": str(refusal)[:_MAX_TEXT_CHARS] if refusal else None,
            "error": refusal.code if refusal else None,
        }
        target = target and jsonable(target)[:_MAX_TEXT_CHARS]
        subjects = [each[:MAX_ID_CHARS] for each in subjects]
        records = []
        for start in range(0, len(used) or 1, _SUBJECTS_PER_RECORD):
            part = used[start : start + _SUBJECTS_PER_RECORD]
            named = {"subjects": [*subjects, *(each for each, _ in part)], "grants": [each for _, each in part]}
            records.append(prepare(step | {"metadata": {"target": target, **named}}))
        self.policy()
        self._backend.publisher.publish(self.attested(records, ACCESS, self.signer()))
        self._backend.publisher.flush()
