"""Keys, checkpoints, verification, evidence and reports."""

from collections.abc import Collection
from contextlib import suppress

from stepseal.audit import verify as whole
from stepseal.audit.consistency import check_extends
from stepseal.audit.evidence import verify_evidence
from stepseal.audit.findings import Verification
from stepseal.audit.issuing import make_evidence
from stepseal.audit.report import report_from_evidence, report_of_broken
from stepseal.backend import controls
from stepseal.backend.sessions import read_session, replay_session
from stepseal.backend.view import View
from stepseal.core.arguments import Progress
from stepseal.core.control import ROLES, Role
from stepseal.core.errors import IntegrityError, InvalidInput
from stepseal.core.recorded import require_intact
from stepseal.core.results.proofs import Evidence, Report


def key(view: View, checkpoints: bool) -> str:
    return str(view.snapshots([0])[0].tip.keyring.key("checkpoint") if checkpoints else view.backend.log.keyring().root)


def rotate_key(view: View, role: Role) -> str:
    if role not in ROLES:
        raise InvalidInput(f"the keys that can be rotated are: {', '.join(ROLES)}")
    return str(controls.rotate(view.backend, role).verifier)


def checkpoint(view: View, since: str | None) -> str:
    snapshots = view.snapshots()
    if since is not None:
        check_extends(snapshots, since)
    return "\n".join(snapshot.manifest.note for snapshot in snapshots)


def verify(view: View, key: str | None, checkpoint: str | None, progress: Progress) -> Verification:
    backend = view.backend
    with suppress(IntegrityError):  # The check itself names the fault better.
        backend.await_sealing()
    return whole.verify(backend.log, lambda: backend.projection, backend.check_current, key, checkpoint, progress)


def evidence(view: View, session_id: str, withhold: Collection[int]) -> Evidence:
    trace, snapshot, stored = read_session(view, session_id)
    # A projection of an earlier time may stop short of its checkpoint, so it can't vouch for a length.
    current = snapshot.manifest.as_of_ms is None
    attester = view.backend.keys.find(snapshot.tip.keyring.key("attestation")) if current else None
    return make_evidence(snapshot, require_intact(trace).session_id, stored, withhold, attester)


def report(view: View, session_id: str) -> Report:
    try:
        return report_from_evidence(verify_evidence(evidence(view, session_id, ()), key(view, checkpoints=False)))
    except IntegrityError:
        trace = replay_session(view, session_id)
        if trace.chain_valid or not trace.steps:
            raise
        return report_of_broken(trace)
