"""How entries and checkpoints are laid out as records of the entries topic."""

import re
from collections.abc import Iterable, Iterator

from confluent_kafka import Message

from stepseal.core.entry import Entry
from stepseal.core.errors import IntegrityError
from stepseal.stream.log import MAX_BATCH_STEPS, MAX_RUN_BYTES, Run

_CHECKPOINT = re.compile(rb"checkpoint ([0-9]{1,19})")


def entry_value(entry: Entry) -> bytes:
    return entry.header + b"\n" + entry.body


def checkpoint_value(note: str, next_offset: int) -> bytes:
    return b"checkpoint %d\n%b" % (next_offset, note.encode())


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
