"""Making evidence from the projection. An auditor's check loads none of this."""

from collections.abc import Collection
from typing import cast

import msgspec

from stepseal.audit.evidence import EvidenceFile, Proven, session_claims
from stepseal.core import merkle
from stepseal.core.control import Keyring
from stepseal.core.entry import Entry, Header
from stepseal.core.errors import InvalidInput, ProjectionAltered
from stepseal.core.ids import CONTROL_SESSION
from stepseal.core.note import Signer
from stepseal.core.results.proofs import Evidence
from stepseal.core.statement import sign_statement
from stepseal.core.step import parse_object
from stepseal.projections.store.manifest import Snapshot
from stepseal.projections.store.replay import Stored


def make_evidence(
    snapshot: Snapshot, session_id: str, steps: Stored, withhold: Collection[int], attester: Signer | None
) -> Evidence:
    """`steps` must be a verified session of the snapshot. Reads O(log n) nodes for each."""
    if unknown := sorted(set(withhold) - set(range(1, len(steps.entries) + 1))):
        raise InvalidInput(f"can't withhold step {unknown[0]}: the session has steps 1 to {len(steps.entries)}")
    known = steps.erasures(snapshot)
    covering = {header.step_number: found for header in steps.headers if (found := known.covering(header))}
    tip, withheld = snapshot.tip, set(withhold).difference(covering)
    keys = [Stored.find(snapshot, "genesis", "")]
    keys += [Stored.find(snapshot, "control", CONTROL_SESSION, step_id) for step_id in _root_step_ids(tip.keyring)]

    with snapshot.tree() as node:

        def proven(header: Header, entry: Entry) -> Proven:
            proof = merkle.inclusion_proof(node, header.index, tip.size)
            leaf = merkle.leaf_hash(entry.header)
            if merkle.root_from_proof(leaf, header.index, tip.size, proof) != root:
                raise ProjectionAltered(f"entry {header.index} is not in the signed tree")
            hidden = header.step_number in withheld or header.step_number in covering
            return Proven(entry.header.decode(), None if hidden else entry.body.decode(), proof)

        root = tip.frontier.root()
        key_entries = [proven(*pair) for each in keys for pair in zip(each.headers, each.entries, strict=True)]
        entries = [proven(*pair) for pair in zip(steps.headers, steps.entries, strict=True)]
        used = sorted(set(covering.values()), key=lambda each: each.header.index)
        erasures = [proven(each.header, each.entry) for each in used]
    if len(key_entries) != len(tip.keyring.records):
        raise ProjectionAltered("an entry that authorises a key is missing")

    claims = session_claims(session_id, len(entries), steps.leaves[-1].hex(), tip.checkpoint())
    statement = sign_statement(attester, "session", tip.keyring.ledger, claims) if attester else None
    unsalted = [n for n in sorted(withheld) if len(parse_object(steps.entries[n - 1].body).get("salt") or "") < 16]
    file = EvidenceFile(
        2 if erasures else 1, session_id, snapshot.manifest.note, statement, unsalted, key_entries, entries, erasures
    )
    return cast(Evidence, msgspec.to_builtins(file))


def _root_step_ids(keyring: Keyring) -> list[str]:
    return [keyring.open_control(body, index).step_id for index, body in keyring.records[1:]]
