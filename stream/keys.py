"""Private keys on disk, and the genesis that names them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepseal.core.control import FORMAT, ROLES, Control, Keyring, Role, ledger_id
from stepseal.core.entry import Entry, Header, body_hash, encode_header
from stepseal.core.errors import ConfigurationError
from stepseal.core.merkle import Frontier
from stepseal.core.note import Signer, Verifier
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.files import sync
from stepseal.stream.tip import Tip, follow


class KeyFolder:
    """One file a key, `<role>-<key id>.key`. A process is given only the files that it needs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._signers: dict[Verifier, Signer] = {}

    def find(self, verifier: Verifier) -> Signer | None:
        if verifier not in self._signers:
            try:
                signer = Signer.parse(self._file(verifier).read_text("utf-8"))
            except (OSError, ValueError):
                return None
            if signer.verifier != verifier:
                return None
            self._signers[verifier] = signer
        return self._signers[verifier]

    def require(self, verifier: Verifier) -> Signer:
        if signer := self.find(verifier):
            return signer
        raise ConfigurationError(
            f"the key {self._file(verifier)} is missing or unreadable; "
            "copy it there, or point STEPSEAL_KEYS at the folder that has it"
        )

    def verifiers(self, role: Role) -> Iterator[Verifier]:
        """Of every key here that has had this role."""
        for file in self.path.glob(f"{role}-*.key"):
            with suppress(OSError, ValueError):
                yield Signer.parse(file.read_text("utf-8")).verifier

    def create(self, ledger: str, role: Role) -> Signer:
        return self._save(Signer(f"stepseal/{ledger}/{role}", secrets.token_bytes(32)))

    def create_genesis(self, partitions: int, steps_topic_id: str | None, limit_bytes: int = MAX_STEP_BYTES) -> Keyring:
        """Make a new ledger's keys, and its identity."""
        seed = secrets.token_bytes(32)
        ledger = ledger_id(Signer("", seed).verifier.public_key)
        root = self._save(Signer(f"stepseal/{ledger}/root", seed))
        data = {
            "root": str(root.verifier),
            "partitions": partitions,
            "format": FORMAT,
            "input_id": steps_topic_id,
            "keys": {role: str(self.create(ledger, role).verifier) for role in ROLES},
        }
        if limit_bytes < MAX_STEP_BYTES:
            data["max_step_bytes"] = limit_bytes
        return Keyring.from_genesis(Control("genesis", 0, data).sign(root, ledger))

    def sign_checkpoint(self, tip: Tip) -> str:
        return self.require(tip.keyring.key("checkpoint")).sign(tip.checkpoint().text)

    def _file(self, verifier: Verifier) -> Path:
        return self.path / f"{verifier.name.rpartition('/')[2]}-{verifier.key_id.hex()}.key"

    def _save(self, signer: Signer) -> Signer:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self._file(signer.verifier), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(signer.export() + "\n")
            sync(self._file(signer.verifier), self.path)
        except OSError as error:
            raise ConfigurationError(f"can't write a key to {self.path}: {error.strerror}") from None
        return signer


def genesis_entry(keyring: Keyring, partition: int, now_ms: int) -> tuple[Entry, Tip]:
    body = keyring.records[0][1]
    header = Header(1, keyring.ledger, partition, 0, "genesis", -1, now_ms, body_hash(body))
    entry = Entry(encode_header(header), body)
    return entry, follow(Tip(partition, keyring, Frontier()), [entry]).tip
