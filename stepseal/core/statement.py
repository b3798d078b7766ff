"""Statements: signed notes whose text is a type and one JSON object."""

from typing import Any

from stepseal.core.errors import IntegrityError, InvalidInput
from stepseal.core.note import Signer, split_note
from stepseal.core.step import parse_object
from stepseal.core.values import dumps

# The space keeps a statement from ever being read as a checkpoint's origin.
_PREFIX = "stepseal/1 "


def sign_statement(signer: Signer, kind: str, ledger: str, claims: dict[str, Any]) -> str:
    return signer.sign(f"{_PREFIX}{kind}\n{dumps({'ledger': ledger, **claims}).decode()}\n")


def read_statement(note: str) -> tuple[str, dict[str, Any]]:
    """The type and the claims. The caller checks the signature and the ledger."""
    first, _, rest = split_note(note)[0].partition("\n")
    try:
        if first.startswith(_PREFIX):
            return first.removeprefix(_PREFIX), parse_object(rest.encode())
    except InvalidInput:
        pass
    raise IntegrityError("a signed statement is malformed")
