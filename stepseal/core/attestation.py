"""Who wrote a step, on the word of the attestation key.

One signature covers a batch: it signs the root of a small tree, and each step carries its own path.
A signature per step would cost more than sealing does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stepseal.core import merkle
from stepseal.core.control import Keyring
from stepseal.core.errors import IntegrityError
from stepseal.core.note import Signer, b64
from stepseal.core.statement import read_statement, sign_statement
from stepseal.core.step import check_size
from stepseal.core.values import dumps

_FIELD = b',"attestation":'
_BATCH_STEPS = 32  # Longer paths would add more bytes than fewer signatures save time.


class _Attestation(msgspec.Struct, forbid_unknown_fields=True):
    note: str
    index: int
    proof: list[bytes]


_decode = msgspec.json.Decoder(_Attestation).decode


def attest(
    bodies: Sequence[bytes], writer: str, signer: Signer, ledger: str, purpose: str | None = None
) -> list[bytes]:
    """Return the steps, each with a last field which says that `writer` wrote all the bytes before it.

    Its `purpose` goes there too, and not among the step's fields, so that a retry for another purpose is no conflict.
    """
    steps = []
    for start in range(0, len(bodies), _BATCH_STEPS):
        batch = bodies[start : start + _BATCH_STEPS]
        root, proofs = _tree([merkle.leaf_hash(body) for body in batch])
        claims = {"writer": writer, "size": len(batch), "root": b64(root)} | ({"purpose": purpose} if purpose else {})
        note = sign_statement(signer, "writer", ledger, claims)
        for index, body in enumerate(batch):
            steps.append(b"%b%b%b}" % (body[:-1], _FIELD, dumps(_Attestation(note, index, proofs[index]))))
            check_size(steps[-1])
    return steps


def _tree(leaves: list[bytes]) -> tuple[bytes, list[list[bytes]]]:
    """The root and every leaf's inclusion proof, in one pass."""
    if len(leaves) == 1:
        return leaves[0], [[]]
    middle = 1 << (len(leaves) - 1).bit_length() - 1
    (left, left_proofs), (right, right_proofs) = _tree(leaves[:middle]), _tree(leaves[middle:])
    for proof in left_proofs:
        proof.append(right)
    for proof in right_proofs:
        proof.append(left)
    return merkle.node_hash(left, right), left_proofs + right_proofs


class Attested(NamedTuple):
    writer: str | None = None
    purpose: str | None = None


def attested(body: bytes, keyring: Keyring, index: int) -> Attested:
    """Who wrote the step in entry `index` and what for, as far as anything valid attests to it."""
    step, found, field = body.rpartition(_FIELD)
    if not found:
        return Attested()
    try:
        attestation = _decode(field[:-1])
        statement = read_statement(attestation.note)
    except (msgspec.DecodeError, IntegrityError):
        return Attested()
    match statement:
        case "writer", {"ledger": keyring.ledger, "writer": str(writer), "size": int(size), "root": root} if (
            keyring.key("attestation", index).signed(attestation.note)
        ):
            leaf = merkle.leaf_hash(step + b"}")
            proven = merkle.root_from_proof(leaf, attestation.index, size, attestation.proof)
            if proven is not None and b64(proven) == root:
                return Attested(writer, purpose if type(purpose := statement[1].get("purpose")) is str else None)
    return Attested()
