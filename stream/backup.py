"""The backup file: a ledger's signed entries, the same from either back end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from stepseal.core.control import Keyring
from stepseal.core.errors import IntegrityError, InvalidInput
from stepseal.core.merkle import Frontier
from stepseal.files import publish
from stepseal.stream.log import MAX_RUN_BYTES, Log, Run
from stepseal.stream.tip import Tip, follow, require_bodies

# Then frames, each a length and MessagePack of a partition and a run. A length of zero ends the file.
_MAGIC = b"stepseal backup 1\n"
_decode = msgspec.msgpack.Decoder(tuple[int, Run]).decode


class Backup(NamedTuple):
    genesis: Keyring
    entries: int
    partitions: Iterator[tuple[int, Iterator[Run]]]


def back_up(log: Log, path: Path, progress: Callable[[int], None]) -> tuple[int, list[str]]:
    """Returns how many entries were saved, and why any partition was saved only in part."""
    if path.exists():  # It may be the only copy of what the log has since lost.
        raise InvalidInput(f"{path} exists; choose a new name")
    genesis, draft = log.keyring(), path.with_name(f"{path.name}.partial")
    count, problems = 0, []
    try:
        draft.touch(0o600)
        with draft.open("wb") as file:
            file.write(_MAGIC)
            for partition in range(genesis.partitions):
                try:
                    for run in _verified(genesis, partition, log.read(partition)):
                        frame = msgspec.msgpack.encode((partition, run))
                        file.write(len(frame).to_bytes(8) + frame)
                        count += len(run.entries)
                        progress(len(run.entries))
                except IntegrityError as error:
                    problems.append(str(error))
            file.write(bytes(8))
        publish(draft, path)
    except OSError as error:
        raise InvalidInput(f"can't write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
    return count, problems


@contextmanager
def checked(path: Path) -> Iterator[Backup]:
    """Verifies the whole file before it gives any of it. Needs no key."""
    try:
        with path.open("rb") as file:
            yield Backup(*_check(file), _partitions(file))
    except OSError as error:
        raise InvalidInput(f"can't read {path}: {error.strerror}") from None


def _verified(genesis: Keyring, partition: int, runs: Iterable[Run]) -> Iterator[Run]:
    tip = Tip(partition, genesis, Frontier())
    for run in runs:
        if run.note is None:
            break
        tip, headers, _, _ = follow(tip, run.entries)
        tip.check(run.note)
        require_bodies(headers, run.entries)
        yield run
    if not tip.size:
        raise IntegrityError(f"partition {partition} is empty")


def _check(file: BinaryIO) -> tuple[Keyring, int]:
    first = next((run for _, run in _frames(file)), None)
    genesis = Keyring.from_genesis(first.entries[0].body if first and first.entries else b"")
    sizes = [
        (partition, sum(len(run.entries) for run in _verified(genesis, partition, runs)))
        for partition, runs in _partitions(file)
    ]
    if [partition for partition, _ in sizes] != list(range(genesis.partitions)):
        raise IntegrityError("the backup lacks a partition; use an earlier one")
    return genesis, sum(size for _, size in sizes)


def _partitions(file: BinaryIO) -> Iterator[tuple[int, Iterator[Run]]]:
    for partition, frames in groupby(_frames(file), lambda frame: frame[0]):
        yield partition, (run for _, run in frames)


def _frames(file: BinaryIO) -> Iterator[tuple[int, Run]]:
    file.seek(0)
    if file.read(len(_MAGIC)) != _MAGIC:
        raise InvalidInput(f"{file.name} was not written by `stepseal backup`")
    while (length := file.read(8)) != bytes(8):
        try:
            frame = _decode(file.read(min(int.from_bytes(length), 2 * MAX_RUN_BYTES)))
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise IntegrityError(f"{file.name} is cut short or damaged; use another copy") from None
        if frame[1].note is None:
            raise IntegrityError(f"{file.name} holds entries that nobody signed")
        yield frame
