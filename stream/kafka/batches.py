"""Unpacking Kafka's record batches a piece at a time.

Kafka limits a batch as it is compressed, and both of our clients unpack one whole, so a few kilobytes from any
producer could take gigabytes. The layout is "Record Batch" in Kafka's documentation of its message format.
"""

import gzip
import io
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import cramjam
import lz4.frame
import zstandard
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch

from stepseal.core.errors import ConfigurationError, LogUnavailable
from stepseal.core.step import MAX_STEP_BYTES
from stepseal.stream.log import MAX_BATCH_STEPS
from stepseal.stream.sequencer import OVERSIZE_KEPT_BYTES, Input, Oversize, Record

Reserve = Callable[[int], None]
"""Told of bytes before they are held. It may wait for room."""

_HEADER = struct.Struct(">qi4xb4xhiqq14xi")
_UNCOUNTED_BYTES = 12  # A batch's length leaves out its offset, and itself.
_CODEC, _APPEND_TIME, _CONTROL = 0x07, 0x08, 0x20
_CODEC_AT = 22
_PIECE_BYTES, _SMALL_BYTES = 2**16, 2**20
_RECORD_BYTES = 1024  # What sealing holds for a record, besides its value.
_JAVA_SNAPPY = b"\x82SNAPPY\x00"
_MALFORMED = (EOFError, OSError, RuntimeError, IndexError, zlib.error, zstandard.ZstdError, cramjam.DecompressionError)


class Batch(NamedTuple):
    """Records as one producer sent them, still compressed."""

    start: int
    end: int  # The offset after its last record.
    count_records: int
    attributes: int
    first_ms: int
    last_ms: int
    data: bytes

    def records(self, reserve: Reserve) -> Iterable[Input]:
        if self.attributes & _CONTROL:  # A transaction's marker takes an offset, and is no step.
            return ()
        if not DefaultRecordBatch(self.data).validate_crc():
            raise LogUnavailable(f"the steps at offset {self.start} were damaged on the broker or on the way")
        return self._at_once(reserve) or self._streamed(reserve)

    def _at_once(self, reserve: Reserve) -> list[Input]:
        """A small and ordinary batch, through aiokafka's far quicker parser. Nothing for any other."""
        if self.count_records <= MAX_BATCH_STEPS:
            with suppress(*_MALFORMED, ValueError, CorruptRecordException):
                read = _unpacked(self.attributes & _CODEC, self.data[_HEADER.size :], reserve).read
                if len(body := read(_PIECE_BYTES)) == _PIECE_BYTES:  # A large read costs as much with little in it.
                    body += read(_SMALL_BYTES - _PIECE_BYTES)
                if len(body) < _SMALL_BYTES:
                    reserve(len(body) + _RECORD_BYTES * self.count_records)
                    plain = bytearray(self.data[: _HEADER.size])
                    plain[_CODEC_AT] &= ~_CODEC
                    return list(DefaultRecordBatch(b"".join((plain, body))))
        return []

    def _streamed(self, reserve: Reserve) -> Iterator[Record]:
        offset, stamped = self.start - 1, self.attributes & _APPEND_TIME
        try:
            read = _unpacked(self.attributes & _CODEC, self.data[_HEADER.size :], reserve).read
            for _ in range(self.count_records):
                after_ms, number, key, value = _record(read, reserve)
                offset = self.start + number
                yield Record(offset, self.last_ms if stamped else self.first_ms + after_ms, key, value)
        except _MALFORMED:  # The broker's unpacking is laxer than ours. These are sealed as rejected.
            for unread in range(offset + 1, self.end):
                reserve(_RECORD_BYTES)
                yield Record(
                    unread, self.last_ms, None, self.data[:OVERSIZE_KEPT_BYTES] if unread == offset + 1 else b""
                )


def split(fetched: bytes) -> list[Batch]:
    """The whole batches in a broker's answer, which may end in part of one."""
    batches, at = [], 0
    while at + _HEADER.size <= len(fetched):
        start, length, magic, attributes, last, first_ms, last_ms, count = _HEADER.unpack_from(fetched, at)
        if magic != 2:
            raise ConfigurationError(f"the steps topic holds message format {magic}, from before Kafka 0.11")
        data = fetched[at : (at := at + _UNCOUNTED_BYTES + max(length, 0))]
        if at <= len(fetched):
            batches.append(Batch(start, start + last + 1, count, attributes, first_ms, last_ms, data))
    return batches


def _record(read: Callable[[int], bytes], reserve: Reserve) -> tuple[int, int, bytes | None, bytes | None]:
    """Its time and offset within the batch, its key and its value."""
    length, _ = _varint(read)
    read(1)  # Attributes, of which none is defined.
    after_ms, time_bytes = _varint(read)
    number, number_bytes = _varint(read)
    key_size, key_bytes = _varint(read)
    key = None
    if key_size >= 0:  # No session id is nearly this long, so the rest of a key can't change what is sealed.
        key = read(min(key_size, _PIECE_BYTES))
        _pass(read, key_size - len(key))
        key_bytes += key_size
    size, value_bytes = _varint(read)
    value: bytes | None = None
    reserve(_RECORD_BYTES + (OVERSIZE_KEPT_BYTES if size > MAX_STEP_BYTES else max(size, 0)))
    if size > MAX_STEP_BYTES:
        digest = sha256(start := read(OVERSIZE_KEPT_BYTES))
        _pass(read, size - len(start), digest.update)
        value = Oversize.of(start, size, digest.hexdigest())
    elif size >= 0 and len(value := read(size)) < size:
        raise EOFError
    _pass(read, length - 1 - time_bytes - number_bytes - key_bytes - value_bytes - max(size, 0))  # Its headers.
    return after_ms, number, key, value


def _varint(read: Callable[[int], bytes]) -> tuple[int, int]:
    """A zigzag number, and how many bytes it took."""
    number, count = read(1)[0], 1
    while number >> 7 * count:
        number += (read(1)[0] - 1) << 7 * count  # The 1 is the last byte's "more follows" bit.
        count += 1
    return number >> 1 ^ -(number & 1), count


def _pass(read: Callable[[int], bytes], size: int, see: Callable[[bytes], object] = len) -> None:
    while size > 0:
        if not (piece := read(min(size, _PIECE_BYTES))):
            raise EOFError
        see(piece)
        size -= len(piece)


def _unpacked(codec: int, data: bytes, reserve: Reserve) -> io.BufferedIOBase:
    packed = io.BytesIO(data)
    stream: Any
    match codec:
        case 0:
            return packed
        case 1:
            stream = gzip.GzipFile(fileobj=packed)
        case 2:
            stream = _Snappy(data, reserve)
        case 3:
            stream = lz4.frame.LZ4FrameFile(packed)
        case _:
            stream = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
    return io.BufferedReader(stream, _PIECE_BYTES)


class _Snappy(io.RawIOBase):
    """Java writes a header and then blocks, and others one bare block. A block is at most 22 times its packed size."""

    def __init__(self, data: bytes, reserve: Reserve) -> None:
        self._framed = data.startswith(_JAVA_SNAPPY)
        self._packed = io.BytesIO(data[16:] if self._framed else data)
        self._block: Any = io.BytesIO()
        self._reserve = reserve

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._block.readinto(buffer)):
            if not (block := self._packed.read(int.from_bytes(self._packed.read(4)) if self._framed else -1)):
                break
            self._reserve(cramjam.snappy.decompress_raw_len(block))
            self._block = io.BytesIO(cramjam.snappy.decompress_raw(block))
        return int(size)
