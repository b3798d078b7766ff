"""Refusals."""

from stepseal.core.errors import StepsealError


class AccessDenied(StepsealError):
    """The caller may not do this. Nothing was written or returned."""

    code = "forbidden"


class Unauthenticated(AccessDenied):
    """The token is missing, unknown, revoked or expired."""

    code = "unauthenticated"


class ConsentRequired(AccessDenied):
    """A step has a subject, and no grant covers this use of it."""

    code = "consent_required"


class AlreadyDecided(StepsealError):
    """A person has decided this step, and that is final."""

    code = "already_decided"
