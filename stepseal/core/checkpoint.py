"""A checkpoint: the signed size and root of one partition's tree, in C2SP form."""

import base64
import re
from dataclasses import dataclass

from stepseal.core.errors import IntegrityError, InvalidInput
from stepseal.core.note import b64, split_note

_TEXT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n(?:[^\n]+\n)*")
_NOTE = re.compile(r"(?:[^\n]+\n)+?\n(?:— [^\n]+\n)+")


def origin(ledger: str, partition: int) -> str:
    return f"stepseal/{ledger}/{partition}"


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    @classmethod
    def parse(cls, note: str) -> "Checkpoint":
        """Read a note's claim. `Keyring.open_checkpoint` also checks who made it."""
        match = _TEXT.fullmatch(split_note(note)[0])
        if not match:
            raise IntegrityError("a checkpoint is malformed")
        return cls(match[1], int(match[2]), base64.b64decode(match[3]))

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{b64(self.root)}\n"


def split_checkpoints(text: str) -> list[str]:
    """The notes in what `stepseal checkpoint` printed, once or many times."""
    rest, notes, start = text.strip() + "\n", [], 0
    while match := _NOTE.match(rest, start):
        notes.append(match[0])
        start = match.end()
        while rest.startswith("\n", start):
            start += 1
    if not notes or start < len(rest):
        raise InvalidInput("the kept checkpoints are not as `stepseal checkpoint` prints them")
    return notes
