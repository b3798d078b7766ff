"""The part of `Ledger` that proves things: keys, checkpoints, verification, evidence, rebuilding."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepseal.core.errors import IntegrityError, InvalidInput
from stepseal.core.values import to_datetime, to_micros
from stepseal.ledger.reading import Reading

if TYPE_CHECKING:
    from stepseal.audit.findings import Verification
    from stepseal.core.control import Role


class Auditing(Reading):
    def key(self, *, checkpoints: bool = False) -> str:
        """The one verifier key that an auditor needs; or else the checkpoint key, for other C2SP tools."""
        if checkpoints:
            return str(self._backend.snapshots([0])[0].tip.keyring.key("checkpoint"))
        return str(self._backend.log.keyring().root)

    def rotate_key(self, role: Role) -> str:
        """Replace the "checkpoint", "attestation" or "admin" key. Needs the root key."""
        from stepseal.core.control import ROLES

        if role not in ROLES:
            raise InvalidInput(f"the keys that can be rotated are: {', '.join(ROLES)}")
        return str(self._backend.controls.rotate(role).verifier)

    def checkpoint(self, *, since: str | None = None) -> str:
        """Each partition's signed note, to keep somewhere else. Raises unless they extend the ones in `since`."""
        from stepseal.audit.consistency import check_extends

        snapshots = self._backend.snapshots()
        if since is not None:
            check_extends(snapshots, since)
        return "\n".join(snapshot.manifest.note for snapshot in snapshots)

    def verify(
        self,
        *,
        key: str | None = None,
        checkpoint: str | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> Verification:
        """Check the whole log and its projection. `key` and `checkpoint` are what those methods gave earlier."""
        from stepseal.audit.verify import verify

        backend = self._backend
        with suppress(IntegrityError):  # The check itself names the fault better.
            backend.await_sealing()
        return verify(backend.log, lambda: backend.projection, backend.check_current, key, checkpoint, progress)

    def evidence(self, session_id: str, *, withhold: Collection[int] = ()) -> dict[str, Any]:
        """Proof of one session, as JSON data. `withhold` has the numbers of steps to leave the content out of."""
        from stepseal.audit.evidence import make_evidence

        trace, snapshot, stored = self._read_session(session_id)
        if not trace.chain_valid:
            raise IntegrityError(f"session {session_id!r} is broken at {trace.problem}")
        # A projection of an earlier time may stop short of its checkpoint, so it can't vouch for a length.
        current = snapshot.manifest.as_of_ms is None
        attester = self._backend.keys.find(snapshot.tip.keyring.key("attestation")) if current else None
        return make_evidence(snapshot, trace.session_id, stored, withhold, attester)

    def report(self, session_id: str) -> dict[str, Any]:
        """The session's audit report, as JSON data."""
        from stepseal.audit.evidence import verify_evidence
        from stepseal.audit.report import report_from_evidence, report_of_broken

        try:
            return report_from_evidence(verify_evidence(self.evidence(session_id), self.key()))
        except IntegrityError:
            trace = self.replay_session(session_id)
            if trace.chain_valid or not trace.steps:
                raise
            return report_of_broken(trace)

    def rebuild(
        self,
        *,
        into: str | Path | None = None,
        as_of: datetime | str | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> int:
        """Make the projection again from the log. Returns how many entries it holds."""
        from stepseal.projections.store.projection import Projection

        backend = self._backend
        own = backend.projection_folder()
        folder = own if into is None else Path(into).expanduser().resolve()
        if as_of is not None and folder == own:
            raise InvalidInput("a projection as of an earlier time needs a folder of its own: give --into")
        as_of_ms = None if as_of is None else to_micros(to_datetime(as_of)) // 1000
        backend.await_sealing()
        snapshots = Projection(backend.log, folder, backend.settings.grace_s).rebuild(as_of_ms, progress)
        if folder == own:
            backend.upkeep.mend()
        return sum(snapshot.manifest.rows for snapshot in snapshots)
