"""Verify an evidence file from docs/format.md alone. Needs `cryptography`, and nothing of stepseal.

python verify_evidence.py FILE KEY
"""

import json
import sys
from base64 import b64decode, b64encode
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def public_key(key):
    return b64decode(key.split("+", 2)[2])[1:]


def open_note(note, key):
    """The lines of a signed note's text."""
    text, _, signatures = note.rpartition("\n\n")
    name, key_id, _ = key.split("+", 2)
    for line in signatures.split("\n")[:-1]:
        _, signer, encoded = line.split(" ")
        signature = b64decode(encoded)
        if (signer, signature[:4].hex()) == (name, key_id):
            Ed25519PublicKey.from_public_bytes(public_key(key)).verify(signature[4:], (text + "\n").encode())
            return text.split("\n")
    raise ValueError(f"a note is not signed by {name}")


def open_statement(note, key, ledger):
    first, claims = open_note(note, key)
    claims = json.loads(claims)
    require(first.startswith("stepseal/1 ") and claims.pop("ledger") == ledger, "a statement is for another ledger")
    return first.removeprefix("stepseal/1 "), claims


def tree_root(leaf, index, size, proof):
    """Where an RFC 6962 inclusion proof leads. The proof's last hash is the one nearest the root."""
    if size == 1:
        require(index == 0 and not proof, "a proof has the wrong shape")
        return leaf
    require(proof and 0 <= index < size, "a proof has the wrong shape")
    left = 1 << (size - 1).bit_length() - 1
    if index < left:
        return sha256(b"\x01" + tree_root(leaf, index, left, proof[:-1]) + proof[-1]).digest()
    return sha256(b"\x01" + proof[-1] + tree_root(leaf, index - left, size - left, proof[:-1])).digest()


def open_entry(item, ledger, size, root):
    """An entry's header and hash, once it is shown to be in the tree."""
    header, leaf = json.loads(item["header"]), sha256(b"\x00" + item["header"].encode()).digest()
    proof = [b64decode(each) for each in item["proof"]]
    require(header["v"] == 1 and header["ledger"] == ledger, "an entry is of another format or ledger")
    require(b64encode(tree_root(leaf, header["index"], size, proof)).decode() == root, "an entry is not in the tree")
    if item["body"] is not None:
        require(sha256(item["body"].encode()).hexdigest() == header["body_sha256"], "an entry's body was altered")
    return header, leaf.hex()


def current_keys(records, root_key, ledger):
    """The checkpoint and attestation keys, from the genesis and the root records after it."""
    keys, sequence = {}, -1
    for item in records:
        kind, claims = open_statement(json.loads(item["body"])["note"], root_key, ledger)
        require((kind == "genesis") == (sequence < 0) and claims["sequence"] > sequence, "key records are out of order")
        sequence, data = claims["sequence"], claims["data"]
        if kind == "genesis":
            keys = data["keys"]
        elif kind == "key":
            keys[data["role"]] = data["key"]
    return keys


def erased_ranges(evidence, root_key, ledger, size, root):
    """The entries that the file's erasure records name. Each is signed by the admin key of its time."""
    for item in evidence.get("erasures", ()):
        header, _ = open_entry(item, ledger, size, root)
        earlier = [each for each in evidence["keys"] if json.loads(each["header"])["index"] < header["index"]]
        admin = current_keys(earlier, root_key, ledger)["admin"]
        kind, claims = open_statement(json.loads(item["body"])["note"], admin, ledger)
        require(
            (header["kind"], kind) == ("control", "erasure_copy" if header["partition"] else "erasure"), "no erasure"
        )
        yield from claims["data"]["partitions"][str(header["partition"])]["ranges"]


def verify(evidence, root_key):
    """Returns the number of steps, how many were erased, and whether the session is attested to have no more."""
    require(evidence["stepseal_evidence"] in (1, 2) and evidence["entries"], "the file holds no steps")
    ledger, session_id = sha256(public_key(root_key)).hexdigest()[:32], evidence["session_id"]
    keys = current_keys(evidence["keys"], root_key, ledger)
    origin, size, root, *_ = open_note(evidence["checkpoint"], keys["checkpoint"])
    for item in evidence["keys"]:
        header, _ = open_entry(item, ledger, int(size), root)
        require(origin == f"stepseal/{ledger}/{header['partition']}", "the checkpoint is of another tree")

    ranges = list(erased_ranges(evidence, root_key, ledger, int(size), root))
    head, erased = None, 0
    for number, item in enumerate(evidence["entries"], 1):
        header, entry_hash = open_entry(item, ledger, int(size), root)
        link = (header["kind"], header["session_id"], header["step_number"], header.get("prev_hash"))
        require(link == ("step", session_id, number, head), f"the chain breaks at step {number}")
        head, erased = entry_hash, erased + any(start <= header["index"] < end for start, end in ranges)

    if evidence["statement"] is None:
        return number, erased, False
    expected = {"session_id": session_id, "length": number, "head": head}
    expected |= {"origin": origin, "size": int(size), "root": root}
    stated = open_statement(evidence["statement"], keys["attestation"], ledger)
    require(stated == ("session", expected), "the session is not the one attested: steps are missing")
    return number, erased, True


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        steps, erased, complete = verify(json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, InvalidSignature) as error:
        sys.exit(f"FAILED: {error!r}")
    gone = f", {erased} erased" if erased else ""
    print(f"{steps} steps intact{gone}; {'complete' if complete else 'completeness unproven'}")
