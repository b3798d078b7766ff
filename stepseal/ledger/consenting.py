"""One caller's checks: its roles, its grants, and the record of what it read or was refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from stepseal.access.identity import RESERVED, ROLES, Identity, Permission
from stepseal.access.policy import Grant, Operation
from stepseal.access.scope import Scope
from stepseal.core.errors import AccessDenied, ConsentRequired, InvalidInput
from stepseal.core.step import parse_object
from stepseal.ledger.actor_backend import ActorBackend
from stepseal.ledger.writing import Writing

if TYPE_CHECKING:
    from stepseal.ledger import Ledger
    from stepseal.producers.publishers.outgoing import Outgoing
    from stepseal.producers.publishers.receipt import Receipt

_SUBJECTS = "SELECT DISTINCT subject_id FROM steps WHERE session_id IN (SELECT session_id FROM steps WHERE {})"

Use = tuple[str, str | None, str | None]  # A subject, a purpose and a classification.


class Labels(NamedTuple):
    """What consent depends on."""

    session_id: str
    step_id: str
    subject_id: str | None
    classification: str | None

    @classmethod
    def of(cls, step: Any) -> Labels:
        return cls(step.session_id, step.step_id, step.subject_id, step.classification)


class Request:
    """One call by one caller. `action` and `target` are what the access log will say."""

    def __init__(
        self, ledger: Ledger, identity: Identity, purpose: str | None, action: str, target: str | None = None
    ) -> None:
        self.ledger, self.identity, self.purpose = ledger, identity, purpose
        self.action, self.target = action, target
        self.gate = ledger._gate

    def reader(self, session_id: str | None = None) -> Ledger:
        """The whole ledger, to answer from. The access log is for admins: it names subjects, and has none."""
        if isinstance(session_id, str) and session_id.startswith(RESERVED):
            self.require("administer")
            return self.ledger
        view = copy(self.ledger)
        view._open_backend = ActorBackend(self.ledger._backend)
        return view

    def require(self, permission: Permission) -> Request:
        if not self.identity.may(permission):
            roles = " or ".join(role for role, permitted in ROLES.items() if permission in permitted)
            self.refuse(AccessDenied(f"{self.identity.name!r} needs the role {roles} for this"))
        return self

    def refuse(self, error: AccessDenied, subjects: Sequence[str] = (), purpose: str | None = None) -> NoReturn:
        name = self.identity.name
        self.gate.record(name, purpose or self.purpose, self.action, self.target, subjects=subjects, refusal=error)
        raise error

    def record(self, grants: Iterable[Grant] = ()) -> None:
        self.gate.record(self.identity.name, self.purpose, self.action, self.target, grants=grants)

    def consent(self, operation: Operation, steps: Iterable[Labels]) -> list[Grant]:
        """The grants that cover these sealed steps. Refuses unless they cover all."""
        return self.cover(operation, self._uses(steps))

    def consent_to_session(self, operation: Operation, session_id: str) -> list[Grant]:
        rows = self.reader()._backend.snapshot_of(session_id).session_rows(session_id)
        steps = rows.select(["kind", *Labels._fields]).to_pylist()
        return self.consent(operation, (Labels(**step) for step in steps if step.pop("kind") == "step"))

    def permits(self, operation: Operation, steps: Iterable[Labels]) -> bool:
        """Asks without trying, so there is no refusal to record."""
        policy, now = self.gate.policy(), datetime.now(UTC)
        return all(
            (grant := policy.best_grant(self.identity.name, subject_id, operation, purpose, now))
            and grant.reaches(label)
            for subject_id, purpose, label in self._uses(steps)
        )

    def _uses(self, steps: Iterable[Labels]) -> set[Use]:
        policy = self.gate.policy()
        return {
            (each.subject_id, self.purpose, policy.classification(each.session_id, each.step_id, each.classification))
            for each in steps
            if each.subject_id is not None
        }

    def cover(self, operation: Operation, uses: Iterable[Use], *, known: bool = False) -> list[Grant]:
        """A refusal names only a subject that is `known` to the caller."""
        policy, now, grants = self.gate.policy(), datetime.now(UTC), []
        for subject_id, purpose, label in uses:
            grant = policy.best_grant(self.identity.name, subject_id, operation, purpose, now)
            if grant is None or not grant.reaches(label):
                whose = f"subject {subject_id!r}" if known else "the subject"
                if grant:
                    why = f"reaches only steps classified up to {grant.max_classification}"
                    message = f"the grant to {operation} the data of {whose} {why}"
                elif purpose is None:
                    message = (
                        f"to {operation} the data of {whose}, state a purpose that a grant names "
                        "(in the API, as the header Stepseal-Purpose; for a command, as STEPSEAL_PURPOSE)"
                    )
                else:
                    message = (
                        f"{self.identity.name!r} has no active grant to {operation} the data of {whose} "
                        f"for the purpose {purpose!r}; an admin makes one with `stepseal grants create`"
                    )
                self.refuse(ConsentRequired(message), [subject_id], purpose)
            grants.append(grant)
        return grants

    def read(self, operation: Operation, steps: Iterable[Labels]) -> None:
        if grants := self.consent(operation, steps):
            self.record(grants)

    def narrowed(self, operation: Operation, named: Iterable[str] | None, *, whole_sessions: bool) -> Ledger:
        """The ledger with only what the grants cover. A session that is `named` is refused, not shown in part."""
        for session_id in named or ():
            self.consent_to_session(operation, session_id)
        policy, view = self.gate.policy(), self.reader()
        grants = policy.best_grants(self.identity.name, operation, self.purpose, datetime.now(UTC))
        view._scope = Scope(grants, dict(policy.reclassified), whole_sessions)
        return view

    def record_sessions(self, view: Ledger, session_ids: Iterable[str]) -> None:
        """Record a read of the subjects of these sessions. Not in SQL: a second database would double the cost."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from stepseal.projections.store.segments import groups

        if view._scope and view._scope.grants and (chosen := list(set(session_ids))):
            wanted, subjects = pa.array(chosen), set()
            for snapshot in view._backend.projection.snapshots():
                for segment in snapshot.manifest.segments:
                    for rows in groups(snapshot.folder, segment, ["session_id", "subject_id"], once=False):
                        subjects.update(rows["subject_id"].filter(pc.is_in(rows["session_id"], wanted)).to_pylist())
            self._record_subjects(view._scope, subjects)

    def record_matching(self, view: Ledger, filters: Mapping[str, Any]) -> None:
        """The same, for the sessions that have a matching step."""
        if view._scope and view._scope.grants:
            with view._filtered(filters, "steps") as (db, chosen):
                where, values = chosen.where(db)
                rows = db.execute(_SUBJECTS.format(where), values).fetchall()
            self._record_subjects(view._scope, (subject_id for (subject_id,) in rows))

    def _record_subjects(self, scope: Scope, subjects: Iterable[str | None]) -> None:
        if grants := [scope.grants[each] for each in subjects if each in scope.grants]:
            self.record(grants)

    def write(self, steps: Sequence[tuple[Outgoing, dict[str, Any]]]) -> list[Receipt]:
        """Publish all the steps, attested, or none. Each comes with its fields."""
        uses = set()
        for step, fields in steps:
            if step.session_id.startswith(RESERVED):
                raise InvalidInput(f"a session id can't start with {RESERVED!r}")
            if (subject_id := fields.get("subject_id")) is not None:
                uses.add((subject_id, fields.get("purpose") or self.purpose, fields.get("classification")))
        self.cover("ingest", uses, known=True)
        attested = self.gate.attested([step for step, _ in steps], self.identity.name, self.gate.signer())
        return self.ledger._publish(attested)


class Pen(Writing):
    """The ledger's writing methods, with each step checked and attested."""

    def __init__(self, ledger: Ledger, identity: Identity, purpose: str | None) -> None:
        super().__init__(None)
        self._caller = ledger, identity, purpose

    def _publish(self, steps: Sequence[Outgoing]) -> list[Receipt]:
        # We encoded these ourselves, so the key has no other spelling.
        labelled = [(step, parse_object(step.body) if b'"subject_id"' in step.body else {}) for step in steps]
        return Request(*self._caller, "ingest").require("write").write(labelled)
