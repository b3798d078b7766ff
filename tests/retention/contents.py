"""Looking for a text in everything that a ledger keeps on disk."""

import lzma
import zlib
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard


def decompressed(path):
    """A file's bytes, and whatever they hold once unpacked."""
    yield (raw := path.read_bytes())
    if raw.startswith(b"PAR1"):
        yield repr(pq.read_table(path, partitioning=None).to_pylist()).encode()
    elif raw.startswith(b"ARROW1"):
        yield repr(pa.ipc.open_file(path).read_all().to_pylist()).encode()
    elif raw.startswith(zstandard.FRAME_HEADER):
        yield zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True).read()
    else:
        for unpack in (lzma.decompress, lambda data: zlib.decompress(data, 47)):
            with suppress(lzma.LZMAError, zlib.error):
                yield unpack(raw)


def holding(folder, *texts):
    """The files under `folder` that hold any of the texts, in any letter case."""
    wanted = [text.lower().encode() for text in texts]
    found = []
    for path in sorted(each for each in folder.rglob("*") if each.is_file()):
        with suppress(FileNotFoundError):
            if any(text in data.lower() for data in decompressed(path) for text in wanted):
                found.append(path.relative_to(folder).as_posix())
    return found
