"""Who is calling, and what each role permits."""

from collections.abc import Iterable
from datetime import datetime
from hashlib import sha256
from typing import Literal, NamedTuple, get_args

from stepseal.core.errors import InvalidInput
from stepseal.core.ids import MAX_ID_CHARS
from stepseal.core.values import jsonable

Role = Literal["writer", "auditor", "approver", "analyst", "admin"]
Permission = Literal["write", "read", "decide", "sql", "administer"]

ROLES: dict[str, frozenset[Permission]] = {
    "writer": frozenset({"write"}),
    "auditor": frozenset({"read"}),
    "approver": frozenset({"read", "decide"}),
    "analyst": frozenset({"read", "sql"}),
    "admin": frozenset(get_args(Permission)),
}

API_KEY_PREFIX = "stepseal_"

# Attestations that no principal can earn by writing: a person's decision, and the ledger's own records.
APPROVER = "approver:"
RESERVED = "stepseal:"
ERASED = f"{RESERVED}erased:"  # Starts the label that stands in for an erased step's subject.
ACCESS = f"{RESERVED}access"  # The writer of the access log, and the start of its sessions' ids.


class Identity(NamedTuple):
    name: str
    roles: tuple[str, ...]
    authenticated: bool  # By a token, as against on the word of the calling program.

    def may(self, permission: Permission) -> bool:
        return any(permission in ROLES[role] for role in self.roles)


def check_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_ID_CHARS or not name.isprintable() or name != name.strip():
        raise InvalidInput(f"a name is 1 to {MAX_ID_CHARS} printable characters, with no space at either end")
    if name.lower().startswith((APPROVER, RESERVED)):
        raise InvalidInput(f"a name can't start with {APPROVER!r} or {RESERVED!r}")
    return name


def choose(what: str, given: str | Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    """One or more of the known words, in any letter case, as a list or separated by commas."""
    parts = [given] if isinstance(given, str) else given
    chosen = {word.strip().lower() for part in parts for word in str(part).split(",")} - {""}
    if not chosen or not chosen <= set(known):
        raise InvalidInput(f"give one or more of these {what}: {', '.join(known)}")
    return tuple(word for word in known if word in chosen)


def check_text(what: str, value: str) -> str:
    if not isinstance(value, str) or not value.strip() or len(text := jsonable(value)) > MAX_ID_CHARS:
        raise InvalidInput(f"{what} is text of 1 to {MAX_ID_CHARS} characters")
    return str(text)


def access_session(now: datetime) -> str:
    return f"{ACCESS}:{now:%Y-%m-%d}"


def token_hash(token: str) -> str:
    """A key is 256 random bits, so a slow hash would add nothing."""
    return sha256(token.encode(errors="replace")).hexdigest()
