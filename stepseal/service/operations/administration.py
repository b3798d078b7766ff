"""Credentials, consent and classification."""

import logging
import secrets
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from stepseal.backend import controls
from stepseal.backend.sessions import replay
from stepseal.backend.view import View
from stepseal.core.errors import InvalidInput, NotFound
from stepseal.core.identity import API_KEY_PREFIX, ROLES, check_name, check_text, choose, token_hash
from stepseal.core.policy import OPERATIONS, Policy, classification_named
from stepseal.core.values import to_datetime

logger = logging.getLogger(__name__)


def create_api_key(view: View, name: str, roles: str | Iterable[str]) -> str:
    token = API_KEY_PREFIX + secrets.token_urlsafe(32)
    key = {"name": check_name(name), "roles": choose("roles", roles, ROLES), "sha256": token_hash(token)}
    _administer(view, "api_key", {"key_id": f"key-{secrets.token_hex(6)}", **key})
    return token


def revoke_api_key(view: View, key: str) -> None:

    def check(policy: Policy) -> None:
        if not policy.live_keys(key):
            raise NotFound(f"no key in use has the name or id {key!r}; `stepseal keys list` shows them")

    _administer(view, "api_key_revocation", {"key": key}, check)


def api_keys(view: View) -> list[dict[str, Any]]:
    return [key.to_dict() for key in list(view.backend.records.policy().keys.values())]


def grant(
    view: View,
    subject_id: str | None,
    all_subjects: bool,
    grantee: str,
    operations: str | Iterable[str],
    purpose: str,
    max_classification: str | int,
    starts_at: datetime | str | None,
    expires_at: datetime | str | None,
    grant_id: str | None,
) -> dict[str, Any]:
    if (subject_id is None) != (all_subjects is True):
        raise InvalidInput("a grant names one subject, or says that it is for all subjects")
    if subject_id == "*":
        logger.warning("this grant is for one subject whose id is *; --all-subjects makes one for every subject")
    now = datetime.now(UTC)
    start = now if starts_at is None else to_datetime(starts_at)
    expiry = None if expires_at is None else to_datetime(expires_at)
    if expiry and expiry <= start:
        raise InvalidInput("a grant must expire after it starts; it starts now unless you give a start")
    grant_id = f"grant-{secrets.token_hex(6)}" if grant_id is None else check_text("a grant id", grant_id)

    def check(policy: Policy) -> None:
        if grant_id in policy.grants:
            raise InvalidInput(f"there is already a grant {grant_id!r}; an id is used once")

    grant = {
        "grant_id": grant_id,
        "subject_id": None if subject_id is None else check_text("a subject id", subject_id),
        "grantee": check_name(grantee),
        "operations": choose("operations", operations, OPERATIONS),
        "purpose": check_text("a purpose", purpose),
        "max_classification": classification_named(max_classification),
        "starts_at": start,
        "expires_at": expiry,
    }
    return _administer(view, "grant_to_all" if all_subjects else "grant", grant, check).grants[grant_id].to_dict(now)


def revoke_grant(view: View, grant_id: str) -> dict[str, Any]:
    if not (grant := view.backend.records.policy().grants.get(grant_id)):
        raise NotFound(f"there is no grant {grant_id!r}; `stepseal grants list` shows them")
    if not grant.revoked_at:
        grant = _administer(view, "grant_revocation", {"grant_id": grant_id}).grants[grant_id]
    return grant.to_dict(datetime.now(UTC))


def grants(view: View, subject_id: str | None, grantee: str | None) -> list[dict[str, Any]]:
    now, every = datetime.now(UTC), list(view.backend.records.policy().grants.values())
    return [
        each.to_dict(now)
        for each in every
        if (subject_id is None or each.subject_id in (None, subject_id)) and grantee in (None, each.grantee)
    ]


def reclassify(view: View, audit_id: str, classification: str | int, reason: str | None) -> None:
    label, step = classification_named(classification), replay(view, audit_id)
    if step.subject_id is None:
        raise InvalidInput("the step has no subject, so no grant governs it and a classification would do nothing")
    ids = {"session_id": step.session_id, "step_id": step.step_id, "hash": step.hash}
    _administer(view, "reclassification", ids | {"classification": label, "reason": reason})


def _administer(view: View, type: str, data: dict[str, Any], check: Callable[[Policy], None] | None = None) -> Policy:
    policy = view.backend.records.policy
    controls.append(view.backend, type, data | {"by": view.caller}, check and (lambda: check(policy())))
    return policy()
