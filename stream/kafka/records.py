"""How entries and checkpoints are laid out as records of the entries topic."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from confluent_kafka import Message

from stepseal.core.control import Keyring, read_control
from stepseal.core.entry import Entry
from stepseal.core.errors import IntegrityError
from stepseal.stream.log import MAX_BATCH_STEPS, MAX_RUN_BYTES, Run

_CHECKPOINT = re.compile(rb"checkpoint ([0-9]{1,19})")


def entry_value(entry: Entry) -> bytes:
    return entry.header + b"\n" + entry.body


def checkpoint_value(note: str, next_offset: int) -> bytes:
    return b"checkpoint %d\n%b" % (next_offset, note.encode())


class Signpost(NamedTuple):
    """What a reader needs when the topic no longer starts with the genesis."""

    genesis: Keyring
    archive: str


def signpost_headers(keyring: Keyring | None) -> list[tuple[str, str | bytes | None]]:
    """Kafka headers for a checkpoint: the genesis, and the root record that says where the archive is."""
    if keyring is None or keyring.archive is None:
        return []
    record = next(body for _, body in reversed(keyring.records) if read_control(body)[0].type == "archive")
    return [("genesis", keyring.records[0][1]), ("archive", record)]


def signpost_of(message: Message) -> Signpost | None:
    match dict(message.headers() or ()):
        case {"genesis": bytes(first), "archive": bytes(record)}:
            genesis = Keyring.from_genesis(first)
            if (control := genesis.open_control(record, 0)).type == "archive":
                return Signpost(genesis, str(control.data.get("location")))
    return None


def runs(messages: Iterable[Message]) -> Iterator[Run]:
    entries: list[Entry] = []
    size_bytes = 0
    for message in messages:
        first, _, rest = (message.value() or b"").partition(b"\n")
        if first[:1] == b"c" and (match := _CHECKPOINT.fullmatch(first)):
            yield Run(entries, rest.decode(errors="replace"), message.offset() or 0, int(match[1]))
            entries, size_bytes = [], 0
            continue
        entries.append(Entry(first, rest))
        size_bytes += len(rest)
        if len(entries) > 2 * MAX_BATCH_STEPS or size_bytes > MAX_RUN_BYTES:
            raise IntegrityError(f"the checkpoints before offset {message.offset()} are missing")
    if entries:
        yield Run(entries, None)
