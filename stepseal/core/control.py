"""Control records, and the keyring that they build: which key may sign what, from which entry on."""

from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Literal, get_args

from stepseal.core.checkpoint import Checkpoint, origin
from stepseal.core.entry import Header
from stepseal.core.errors import IntegrityError, InvalidInput
from stepseal.core.ids import CONTROL_SESSION
from stepseal.core.note import Signer, Verifier
from stepseal.core.statement import read_statement, sign_statement
from stepseal.core.step import MAX_STEP_BYTES, parse_object
from stepseal.core.values import dumps

Role = Literal["checkpoint", "attestation", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)

# The root key signs these, and every partition gets a copy, so that each verifies on its own.
# The admin key signs every other type, into partition 0.
ROOT_TYPES = frozenset({"genesis", "key", "resume", "upgrade", "archive"})
_SINCE_FORMAT_2 = ("upgrade", "archive")
FORMAT = 2


def ledger_id(root_public_key: bytes) -> str:
    return sha256(root_public_key).hexdigest()[:32]


@dataclass(frozen=True)
class Control:
    """Root and admin records are numbered separately, and each number is sealed once."""

    type: str
    sequence: int
    data: dict[str, Any]

    @property
    def step_id(self) -> str:
        return f"{'root' if self.type in ROOT_TYPES else 'admin'}-{self.sequence}"

    def sign(self, signer: Signer, ledger: str) -> bytes:
        note = sign_statement(signer, self.type, ledger, {"sequence": self.sequence, "data": self.data})
        return dumps({"session_id": CONTROL_SESSION, "note": note})


def read_control(body: bytes) -> tuple[Control, str, str]:
    """The record, the ledger that it names, and its note. The signature is not checked."""
    try:
        note = parse_object(body).get("note")
    except InvalidInput:
        note = None
    if isinstance(note, str):
        match read_statement(note):
            case kind, {"ledger": str(ledger), "sequence": int(sequence), "data": dict(data)}:
                if 0 <= sequence < 2**63:
                    return Control(kind, sequence, data), ledger, note
    raise IntegrityError("the control session takes only signed control records")


@dataclass(frozen=True)
class Keyring:
    """What one partition's root-signed entries have established so far."""

    ledger: str
    partitions: int
    root: Verifier
    steps_topic_id: str | None
    sequence: int
    keys: tuple[tuple[int, Role, Verifier], ...]  # Each with the index of the entry that authorised it.
    records: tuple[tuple[int, bytes], ...]  # Index and body of those entries: enough to build this again.
    max_step_bytes: int = MAX_STEP_BYTES  # The genesis names it only where it is smaller.
    upgraded_at: int | None = None  # The entry after which format 2 holds; 0 if the genesis says so.
    archive: str | None = None  # Where the archive is.

    @classmethod
    def from_genesis(cls, body: bytes) -> "Keyring":
        try:
            genesis, _, _ = read_control(body)
            root, data = Verifier.parse(genesis.data["root"]), genesis.data
            keys = tuple((0, role, Verifier.parse(data["keys"][role])) for role in ROLES)
            # Format 2 renames a field, so that a version that knows only format 1 stops at the first entry.
            upgraded_at, input_field = {1: (None, "steps_topic_id"), 2: (0, "input_id")}[data.get("format", 1)]
            partitions, topic_id = int(data["partitions"]), data[input_field]
            limit = min(int(data.get("max_step_bytes", MAX_STEP_BYTES)), MAX_STEP_BYTES)
        except (IntegrityError, ValueError, KeyError, TypeError, AttributeError):
            raise IntegrityError("the genesis entry is missing or malformed") from None
        keyring = cls(ledger_id(root.public_key), partitions, root, topic_id, 0, keys, ((0, body),), limit, upgraded_at)
        if keyring.open_control(body, 0).type != "genesis":
            raise IntegrityError("the first entry is not a genesis")
        return keyring

    @classmethod
    def from_records(cls, records: list[tuple[int, bytes]]) -> "Keyring":
        keyring = cls.from_genesis(records[0][1] if records else b"")
        for index, body in records[1:]:
            keyring = keyring.after(body, index)
        return keyring

    def key(self, role: Role, index: int | None = None) -> Verifier:
        """The key in force once the partition has `index` entries; by default, the newest."""
        return next(
            key for since, held, key in reversed(self.keys) if held == role and (index is None or since < max(index, 1))
        )

    def format(self, index: int | None = None) -> int:
        """The format that entry `index` is in; by default, the next one."""
        return 1 if self.upgraded_at is None or (index is not None and index < self.upgraded_at) else FORMAT

    def open_control(self, body: bytes, index: int) -> Control:
        """Check a record that is to be entry `index`."""
        control, ledger, note = read_control(body)
        by_root = control.type in ROOT_TYPES
        if not (self.root if by_root else self.key("admin", index)).signed(note):
            # A reason is hashed, and format 1 took these types for admin records.
            whose = "root" if by_root and (control.type not in _SINCE_FORMAT_2 or self.format(index) > 1) else "admin"
            raise IntegrityError(f"the control record is not signed by the {whose} key")
        if ledger != self.ledger:
            raise IntegrityError("the control record was signed for another ledger")
        return control

    def after(self, body: bytes, index: int) -> "Keyring":
        """The keyring once the control record `body` is entry `index`."""
        control = self.open_control(body, index)
        if control.type not in ROOT_TYPES:
            return self
        if control.sequence <= self.sequence:
            raise IntegrityError("a later root record has superseded this one")
        keyring = replace(self, sequence=control.sequence, records=(*self.records, (index, body)))
        match control.type, control.data:
            case "resume", {"steps_topic_id": str(topic_id)}:
                return replace(keyring, steps_topic_id=topic_id)
            case "upgrade", {"format": 2}:
                return keyring if self.format() == FORMAT else replace(keyring, upgraded_at=index)
            case "archive", {"location": str(location)} if self.format() == FORMAT:
                return replace(keyring, archive=location)
            case "key", {"role": role, "key": str(key)} if role in ROLES:
                try:
                    return replace(keyring, keys=(*self.keys, (index, role, Verifier.parse(key))))
                except InvalidInput:
                    pass
        raise IntegrityError("the root record is malformed")

    def open_checkpoint(self, note: str, partition: int) -> Checkpoint:
        checkpoint = Checkpoint.parse(note)
        if checkpoint.origin != origin(self.ledger, partition):
            raise IntegrityError(f"the checkpoint is for {checkpoint.origin}, another ledger or partition")
        if not self.key("checkpoint", checkpoint.size).signed(note):
            raise IntegrityError(f"the checkpoint at {checkpoint.size:,} entries is not signed by the checkpoint key")
        return checkpoint


def changes_keyring(header: Header) -> bool:
    return header.kind == "control" and (header.step_id or "").startswith("root-")
