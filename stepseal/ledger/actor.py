"""A ledger as one caller may use it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

from stepseal.access.decisions import check_verdict, decision_step, decision_step_id
from stepseal.access.identity import APPROVER, Identity, Permission
from stepseal.core.errors import AccessDenied, AlreadyDecided, IntegrityError, LogUnavailable, NotFound
from stepseal.core.ids import split_audit_id
from stepseal.core.values import jsonable
from stepseal.ledger.approving import Awaiting
from stepseal.ledger.consenting import Labels, Pen, Request
from stepseal.producers.publishers.outgoing import Outgoing, prepare

if TYPE_CHECKING:
    from stepseal.core.recorded import RecordedStep, Trace
    from stepseal.ledger import Ledger

Rows = list[dict[str, Any]]

_SEALING_S = 5


class Actor(Awaiting):
    """From `Ledger.as_actor` or `Ledger.authenticate`. Its methods are the ledger's, under roles and consent.

    It has only the methods listed here, so that none added to `Ledger` can go round the checks.
    """

    def __init__(self, ledger: Ledger, identity: Identity, purpose: str | None) -> None:
        self._ledger, self._identity, self._purpose = ledger, identity, purpose
        pen = Pen(ledger, identity, purpose)
        self.log_step, self.log_steps, self.session = pen.log_step, pen.log_steps, pen.session
        self.alog_step, self.alog_steps = pen.alog_step, pen.alog_steps
        self.flush, self.aflush, self.wait = ledger.flush, ledger.aflush, ledger.wait

    @property
    def name(self) -> str:
        return self._identity.name

    @property
    def roles(self) -> tuple[str, ...]:
        return self._identity.roles

    @property
    def purpose(self) -> str | None:
        return self._purpose

    def replay(self, audit_id: str) -> RecordedStep:
        request = self._request("read", "replay", audit_id)
        step = request.reader(split_audit_id(audit_id)[0]).replay(audit_id)
        request.read("replay", [Labels.of(step)])
        return step

    def replay_session(self, session_id: str) -> Trace:
        request = self._request("read", "replay_session", session_id)
        trace = request.reader(session_id).replay_session(session_id)
        request.read("replay", map(Labels.of, trace.steps))
        return trace

    def evidence(self, session_id: str, *, withhold: Collection[int] = ()) -> dict[str, Any]:
        """A withheld step needs a grant too: its id, time and hash are shown, and a hash can confirm a guess."""
        request = self._request("read", "evidence", session_id)
        reader = request.reader(session_id)
        if isinstance(session_id, str):  # First, since an error would tell of the session too.
            request.consent_to_session("replay", jsonable(session_id))
        evidence = reader.evidence(session_id, withhold=withhold)
        # The session may have grown meanwhile. Its columns were verified with the evidence.
        if grants := request.consent_to_session("replay", evidence["session_id"]):
            request.record(grants)
        return evidence

    def report(self, session_id: str) -> dict[str, Any]:
        request = self._request("read", "report", session_id)
        report = request.reader(session_id).report(session_id)
        request.read("replay", (Labels._make(map(step.get, Labels._fields)) for step in report["steps"]))
        return report

    def export(self, target: Any, format: str | None = None, *, progress: Any = None, **options: Any) -> int:
        request = self._request("read", "export", options.get("session"))
        view = request.narrowed("replay", _named_sessions(options), whole_sessions=False)
        request.record_matching(view, options)  # First: an export streams.
        return view.export(target, format, progress=progress, **options)

    def sessions(self, **options: Any) -> Rows:
        return self._listing("sessions", options, lambda view: view.sessions(**options), whole_sessions=True)

    def flags(self, **options: Any) -> Rows:
        return self._listing("flags", options, lambda view: view.flags(**options), whole_sessions=True)

    def search(self, text: str, **options: Any) -> Rows:
        return self._listing("search", options, lambda view: view.search(text, **options), whole_sessions=False)

    def analyze(self, *, terms: Sequence[str] = (), top: int = 20, **options: Any) -> dict[str, Any]:
        request = self._request("read", "analyze", options.get("session"))
        view = request.narrowed("query", _named_sessions(options), whole_sessions=True)
        analysis = view.analyze(terms=terms, top=top, **options)
        request.record_matching(view, options)
        return analysis

    def current_state(self, subject_id: str) -> dict[str, Any]:
        """A fact whose latest value is classified too high is left out: an older value would mislead."""
        request = self._request("read", "current_state", subject_id)
        (grant,) = request.cover("query", [(jsonable(subject_id), self._purpose, None)], known=True)
        facts, policy = request.reader()._facts(subject_id), request.gate.policy()
        labels = (policy.classification(fact["session_id"], fact["step_id"], fact["classification"]) for fact in facts)
        shown = [fact for fact, label in zip(facts, labels, strict=True) if grant.reaches(label)]
        request.record([grant])
        return self._ledger._state(subject_id, shown)

    def key(self, *, checkpoints: bool = False) -> str:
        self._request("read", "key")
        return self._ledger.key(checkpoints=checkpoints)

    def checkpoint(self) -> str:
        self._request("read", "checkpoint")
        return self._ledger.checkpoint()

    def approvals(self, *, status: str = "pending", limit: int | None = None, offset: int = 0) -> Rows:
        return self._listing(
            "approvals",
            {},
            lambda view: view.approvals(status=status, limit=limit, offset=offset),
            whole_sessions=False,
        )

    def decision(self, audit_id: str) -> dict[str, Any] | None:
        """A writer gets the answer to a step that it wrote, under the grant that let it write."""
        request = Request(self._ledger, self._identity, self._purpose, "decision", audit_id)
        if not self._identity.may("write"):
            request.require("read")
        reader = request.reader()
        try:
            decided = reader.replay(audit_id)
        except NotFound:
            request.require("read")  # A writer must not learn which steps exist.
            raise
        own = decided.attested_by == self.name and self._identity.may("write")
        if own:
            request.purpose = decided.purpose or self._purpose
            grants = request.consent("ingest", [Labels.of(decided)])
        else:
            grants = request.require("read").consent("query", [Labels.of(decided)])
        if not (found := reader._decision_on(decided)):
            return None
        if grants:
            request.read("ingest" if own else "query", [Labels.of(found[0])])
        return found[1]

    def decide(self, audit_id: str, decision: str, *, reason: str | None = None, value: Any = None) -> dict[str, Any]:
        """Record "approve", "override" (with a `value`, if any) or "reject". The last two need a reason."""
        request = self._request("decide", "decide", audit_id)
        if not self._identity.authenticated:
            request.refuse(AccessDenied("a decision needs a proven identity: use `ledger.authenticate(token)`"))
        verdict = check_verdict(decision, reason, value)
        ledger, gate = request.reader(), request.gate
        decided = ledger.replay(audit_id)
        # The approver sees the step, and writes one about the same subject.
        request.consent("query", [Labels.of(decided)])
        request.consent("ingest", [Labels.of(decided)])
        if (decided.attested_by or "").casefold() == self.name.casefold():
            request.refuse(AccessDenied(f"{self.name!r} wrote this step, so someone else must decide it"))
        if ledger._decision_on(decided) is None:
            signer = gate.require_signer()
            step = decision_step(decided, self.name, verdict, reason, value) | {
                "step_id": decision_step_id(decided, signer, ledger._backend.log.keyring().ledger),
                "purpose": self._purpose,
                "classification": gate.policy().classification(
                    decided.session_id, decided.step_id, decided.classification
                ),
            }
            (receipt,) = self._ledger._publish(gate.attested([prepare(step)], APPROVER + self.name, signer))
            if receipt.wait() == "sealed":
                if found := ledger._decision_on(decided):
                    return found[1]
                raise IntegrityError("the attestation key was replaced while the decision was written; decide again")
        raise AlreadyDecided("the step has been decided, and a decision is final")

    def _accept(self, steps: Sequence[tuple[Outgoing, dict[str, Any]]], wait: bool) -> Rows:
        """Write steps that came as JSON, durably, and say what is known of each."""
        receipts = self._request("write", "ingest").write(steps)
        self._ledger.flush()
        if wait:
            with suppress(LogUnavailable):  # They are durable, whether or not a worker is running.
                self._ledger.wait(receipts, _SEALING_S)
        return [
            {"audit_id": each.audit_id, "outcome": each.outcome or "accepted", "reason": each.reason}
            for each in receipts
        ]

    def _administering(self, action: str, target: str | None = None) -> Ledger:
        """The whole ledger, for an admin. Its admin records will name this actor."""
        self._request("administer", action, target)
        ledger = copy(self._ledger)
        ledger._administrator = self.name
        return ledger

    def _request(self, permission: Permission, action: str, target: Any = None) -> Request:
        target = None if target is None else str(target)
        return Request(self._ledger, self._identity, self._purpose, action, target).require(permission)

    def _may_query(self, steps: Iterable[RecordedStep]) -> bool:
        return self._request("read", "query").permits("query", map(Labels.of, steps))

    def _listing(
        self, action: str, options: Mapping[str, Any], run: Callable[[Ledger], Rows], *, whole_sessions: bool
    ) -> Rows:
        request = self._request("read", action, options.get("session"))
        view = request.narrowed("query", _named_sessions(options), whole_sessions=whole_sessions)
        rows = run(view)
        request.record_sessions(view, (row["session_id"] for row in rows))
        return rows


def _named_sessions(options: Mapping[str, Any]) -> list[str] | None:
    from stepseal.projections.sql.filters import Filters

    return Filters.read({"session": options.get("session")}).names.get("session")
