"""Evidence: one JSON file that proves one session, to someone who has only the ledger's key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, cast

import msgspec

from stepseal.audit.findings import Problem, trusted_key
from stepseal.core import merkle
from stepseal.core.checkpoint import Checkpoint
from stepseal.core.control import Keyring, changes_keyring
from stepseal.core.decisions import human_decisions
from stepseal.core.entry import Break, Entry, Header, check_body, parse_header
from stepseal.core.erasure import Erasure, Erasures
from stepseal.core.errors import IntegrityError
from stepseal.core.note import Verifier, b64
from stepseal.core.recorded import Trace, broken, follow_chain
from stepseal.core.results.administration import Decision
from stepseal.core.results.proofs import EvidenceCheckData, ProblemData
from stepseal.core.signatures import documented
from stepseal.core.statement import read_statement
from stepseal.core.step import StepType, parse_object
from stepseal.core.text import as_line


class Proven(msgspec.Struct, forbid_unknown_fields=True):
    header: str
    body: str | None
    proof: list[bytes]


class EvidenceFile(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    stepseal_evidence: Literal[1, 2]
    session_id: str
    checkpoint: str
    statement: str | None
    unsalted_withheld_steps: list[int]
    keys: list[Proven]
    entries: list[Proven]
    erasures: list[Proven] = []


@documented
@dataclass
class EvidenceCheck:
    """True if the file is sound. Only `complete` says that no later steps were left out of it.

    `key` is the root key; with `key_from_evidence`, none was given and anyone could have made the file.
    `trace` is the session and `checkpoint` what it is proven against. `problems` has the faults,
    and `notes` what the check could not show.
    """

    key: str | None = None
    key_from_evidence: bool = False
    checkpoint: str | None = None
    trace: Trace | None = None
    complete: bool = False
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no fault was found."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    @property
    def withheld(self) -> list[int]:
        """The numbers of the steps whose content the file leaves out."""
        steps = self.trace.steps if self.trace and self.ok else []
        return [step.step_number for step in steps if step.body is None and not step.erased]

    @property
    def erased(self) -> list[int]:
        """The numbers of the steps that were erased, on the word of an erasure record in the file."""
        return [step.step_number for step in self.trace.steps if step.erased] if self.trace and self.ok else []

    @property
    def decisions(self) -> list[Decision]:
        """People's decisions, each with whether its attestation holds."""
        return human_decisions(self.trace.steps) if self.trace and self.trace.chain_valid else []

    def to_dict(self) -> EvidenceCheckData:
        """Plain JSON data."""
        return {
            "ok": self.ok,
            "intact": self.ok,
            "complete": self.complete,
            "session_id": self.trace.session_id if self.trace else None,
            "steps": len(self.trace.steps) if self.trace else 0,
            "withheld": self.withheld,
            "erased": self.erased,
            "decisions": self.decisions,
            "key": self.key,
            "key_from_evidence": self.key_from_evidence,
            "checkpoint": self.checkpoint,
            "problems": [cast(ProblemData, vars(problem)) for problem in self.problems],
            "notes": self.notes,
        }


def session_claims(session_id: str, length: int, head: str, checkpoint: Checkpoint) -> dict[str, Any]:
    tree = {"origin": checkpoint.origin, "size": checkpoint.size, "root": b64(checkpoint.root)}
    return {"session_id": session_id, "length": length, "head": head, **tree}


def verify_evidence(evidence: bytes | str | Mapping[str, Any], key: str | None = None) -> EvidenceCheck:
    """Check evidence against the ledger's key, as `stepseal key` prints it. Needs no ledger or network."""
    trusted = trusted_key(key)
    result = EvidenceCheck(key_from_evidence=trusted is None)
    try:
        file = _parse(evidence)
        keyring, checkpoint = _check_keys_and_checkpoint(file, trusted)
        result.key, result.checkpoint = str(keyring.root), file.checkpoint
        result.trace = trace = _check_steps(file, keyring, checkpoint)
        if trace.problem is not None:
            step = (trace.break_index or 0) + 1
            what = trace.problem.partition(": ")[2].partition(" (expected")[0]
            hashes = trace.expected_hash, trace.actual_hash
            result.problems.append(Problem("evidence", what, None, None, file.session_id, step, *hashes))
            return result
        result.problems += [
            Problem("evidence", each["problem"], session_id=file.session_id, step_number=each["step_number"])
            for each in result.decisions
            if each["problem"]
        ]
        if file.statement is not None:
            _check_statement(file.statement, trace, keyring, checkpoint)
            result.complete = True
    except IntegrityError as error:
        result.problems.append(Problem("evidence", str(error)))
        return result
    result.notes = _notes(result, file)
    return result


def _parse(evidence: bytes | str | Mapping[str, Any]) -> EvidenceFile:
    try:
        if not isinstance(evidence, Mapping):
            evidence = parse_object(evidence.encode() if isinstance(evidence, str) else evidence)
        file = msgspec.convert(evidence, EvidenceFile)
        msgspec.json.encode(file)  # Data that someone else parsed may hold half a surrogate pair.
    except ValueError as error:
        raise IntegrityError(f"the file is empty, cut short, or not evidence: {error}") from None
    if not file.entries:
        raise IntegrityError("the file holds no steps: it was emptied")
    if not file.keys:
        raise IntegrityError("the file holds no keys: they were removed")
    return file


def _check_keys_and_checkpoint(file: EvidenceFile, trusted: Verifier | None) -> tuple[Keyring, Checkpoint]:
    headers = [parse_header(each.header.encode()) for each in file.keys]
    bodies = [(each.body or "").encode() for each in file.keys]
    keyring = Keyring.from_records([(header.index, body) for header, body in zip(headers, bodies, strict=True)])
    if trusted and keyring.root != trusted:
        raise IntegrityError(f"it comes from a ledger whose key is {keyring.root}, not the one given")
    checkpoint = keyring.open_checkpoint(file.checkpoint, headers[0].partition)
    for number, (proven, header, body) in enumerate(zip(file.keys, headers, bodies, strict=True)):
        right_kind = changes_keyring(header) if number else (header.kind, header.index) == ("genesis", 0)
        if not right_kind or check_body(header, body) or not _included(proven, header, checkpoint):
            raise IntegrityError(f"the key record in entry {header.index} is not in the signed tree")
    return keyring, checkpoint


def _check_steps(file: EvidenceFile, keyring: Keyring, checkpoint: Checkpoint) -> Trace:
    headers = [parse_header(each.header.encode()) for each in file.entries]
    links = [
        (header, each.header.encode(), None if each.body is None else each.body.encode())
        for header, each in zip(headers, file.entries, strict=True)
    ]
    trace = follow_chain(file.session_id, links, keyring, _check_erasures(file, keyring, checkpoint))
    for number, (proven, header) in enumerate(zip(file.entries, headers, strict=True), 1):
        if header.ledger != keyring.ledger or not _included(proven, header, checkpoint):
            return broken(trace, Break(number, "it is not in the signed tree"))
    return trace


def _check_erasures(file: EvidenceFile, keyring: Keyring, checkpoint: Checkpoint) -> Erasures:
    erasures = []
    for proven in file.erasures:
        header = parse_header((entry := Entry(proven.header.encode(), (proven.body or "").encode())).header)
        if not _included(proven, header, checkpoint) or not (erasure := Erasure.read(header, entry, keyring)):
            raise IntegrityError(f"the erasure record in entry {header.index} is not in the signed tree")
        erasures.append(erasure)
    return Erasures(erasures)


def _included(proven: Proven, header: Header, checkpoint: Checkpoint) -> bool:
    leaf = merkle.leaf_hash(proven.header.encode())
    return merkle.root_from_proof(leaf, header.index, checkpoint.size, proven.proof) == checkpoint.root


def _check_statement(note: str, trace: Trace, keyring: Keyring, checkpoint: Checkpoint) -> None:
    if not keyring.key("attestation", checkpoint.size).signed(note):
        raise IntegrityError("the statement of the session's length is not signed by the attestation key")
    kind, claims = read_statement(note)
    held = len(trace.steps)
    if kind == "session" and claims.get("session_id") == trace.session_id and claims.get("length") != held:
        raise IntegrityError(
            f"session {trace.session_id!r} has {claims.get('length')} steps, "
            f"and the file ends at step {held}: it was cut"
        )
    expected = {"ledger": keyring.ledger, **session_claims(trace.session_id, held, trace.steps[-1].hash, checkpoint)}
    if (kind, claims) != ("session", expected):
        raise IntegrityError("the statement is about another session, head or checkpoint")


def _notes(result: EvidenceCheck, file: EvidenceFile) -> list[str]:
    notes = []
    if not result.complete:
        notes.append(
            "Completeness is unproven: the file has no attested statement of the session's length, "
            "so later steps may have been left out."
        )
    if result.key_from_evidence:
        notes.append("The key came from the evidence itself, so anyone could have made it. Give --key.")
    if result.withheld:
        notes.append(f"The content of these steps is withheld: {', '.join(map(str, result.withheld))}.")
    ends = [step for step in result.trace.steps if step.step_type == StepType.SESSION_END] if result.trace else []
    for earlier, later in pairwise(ends):
        if (was := Trace("", [earlier]).outcome) != Trace("", [later]).outcome:
            whose = f"written by {later.attested_by}" if later.attested_by else "unattested"
            said = (
                f"Step {later.step_number} ({whose}) ended the session again, and replaced its outcome: {as_line(was)}."
            )
            notes.append(as_line(said, 1000))
    erased: dict[tuple[Any, ...], list[str]] = {}
    for step in result.trace.steps if result.trace else ():
        if step.erased:
            erased.setdefault((step.erased_at, step.erased_by, step.metadata["reason"]), []).append(
                str(step.step_number)
            )
    for (when, by, why), numbers in erased.items():
        notes.append(as_line(f"Erased on {when:%Y-%m-%d} by {by} ({why}): step {', '.join(numbers)}.", 2000))
    notes += [
        f"Step {each['step_number']} claims to be a person's decision, but nothing attests who made it."
        for each in result.decisions
        if not each["attributed"] and each["step_number"] not in result.erased
    ]
    if unsalted := file.unsalted_withheld_steps:
        notes.append(
            f"These withheld steps have no salt, so a guess at their content can be tested against their hash: "
            f"{', '.join(map(str, unsalted))}."
        )
    return notes
