"""One caller's checks: its roles, its grants, and the record of what it read or was refused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from stepseal.access.errors import AccessDenied, ConsentRequired
from stepseal.access.identity import RESERVED, ROLES, Identity, Permission
from stepseal.access.policy import LEVELS, Grant, Operation, level_of
from stepseal.access.scope import Scope
from stepseal.core.errors import InvalidInput
from stepseal.core.step import parse_object
from stepseal.ledger.writing import Writing

if TYPE_CHECKING:
    from stepseal.ledger import Ledger
    from stepseal.producers.outgoing import Outgoing
    from stepseal.producers.receipt import Receipt

_SUBJECTS = "SELECT DISTINCT subject_id FROM steps WHERE subject_id IS NOT NULL AND session_id IN ({})"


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

    def require(self, permission: Permission) -> Request:
        if not self.identity.may(permission):
            roles = " or ".join(role for role, permitted in ROLES.items() if permission in permitted)
            self.refuse(AccessDenied(f"{self.identity.name!r} needs the role {roles} for this"))
        return self

    def require_session(self, session_id: str) -> None:
        """The access log names subjects, and has no subject of its own."""
        if isinstance(session_id, str) and session_id.startswith(RESERVED):
            self.require("administer")

    def refuse(self, error: AccessDenied, subjects: Sequence[str] = (), purpose: str | None = None) -> NoReturn:
        name = self.identity.name
        self.gate.record(name, purpose or self.purpose, self.action, self.target, subjects=subjects, refusal=error)
        raise error

    def record(self, grants: Iterable[Grant] = ()) -> None:
        self.gate.record(self.identity.name, self.purpose, self.action, self.target, grants=grants)

    def consent(self, operation: Operation, steps: Iterable[Labels]) -> list[Grant]:
        """The grants that cover these sealed steps. Refuses unless they cover all."""
        policy = self.gate.policy()
        uses = {
            (each.subject_id, self.purpose, policy.classification(each.session_id, each.step_id, each.classification))
            for each in steps
            if each.subject_id is not None
        }
        return self.cover(operation, uses)

    def cover(
        self, operation: Operation, uses: Iterable[tuple[str, str | None, str | None]], *, known: bool = False
    ) -> list[Grant]:
        """Each use is a subject, a purpose and a classification. A refusal names only a `known` subject."""
        policy, now, grants = self.gate.policy(), datetime.now(UTC), []
        for subject_id, purpose, label in uses:
            grant = policy.best_grant(self.identity.name, subject_id, operation, purpose, now)
            if grant is None or level_of(label) > LEVELS[grant.max_classification]:
                whose = f"subject {subject_id!r}" if known else "the subject"
                if grant:
                    why = f"reaches only steps classified up to {grant.max_classification}"
                    message = f"the grant to {operation} the data of {whose} {why}"
                elif purpose is None:
                    message = f"to {operation} the data of {whose}, state a purpose that a grant names"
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
            rows = self.ledger._backend.snapshot_of(session_id).session_rows(session_id)
            steps = rows.select(["kind", *Labels._fields]).to_pylist()
            self.consent(operation, (Labels(**step) for step in steps if step.pop("kind") == "step"))
        policy, view = self.gate.policy(), copy(self.ledger)
        grants = policy.best_grants(self.identity.name, operation, self.purpose, datetime.now(UTC))
        view._scope = Scope(grants, dict(policy.reclassified), whole_sessions)
        return view

    def record_sessions(self, view: Ledger, session_ids: Iterable[str]) -> None:
        """Record a read of the subjects that `view` shows in these sessions."""
        if view._scope and view._scope.grants and (chosen := list(set(session_ids))):
            self._record_subjects(view, view.query(_SUBJECTS.format("SELECT unnest(?::VARCHAR[])"), [chosen]))

    def record_matching(self, view: Ledger, filters: Mapping[str, Any]) -> None:
        """The same, for the sessions that have a matching step."""
        from stepseal.projections.query import fetch

        if view._scope and view._scope.grants:
            with view._filtered(filters, "steps") as (db, chosen):
                where, values = chosen.where(db)
                rows = fetch(db.execute(_SUBJECTS.format(f"SELECT session_id FROM steps WHERE {where}"), values))
            self._record_subjects(view, rows)

    def _record_subjects(self, view: Ledger, rows: list[dict[str, Any]]) -> None:
        if rows and view._scope:
            self.record(view._scope.grants[row["subject_id"]] for row in rows)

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
