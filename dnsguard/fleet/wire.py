"""The message that a forwarder publishes: a header, then its counts and rows, compressed."""

import enum
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.fleet.columns import (
    LAST_TIME,
    MAX_BYTES,
    MAX_ROWS,
    MAX_TEXT,
    from_columns,
    to_columns,
)
from dnsguard.ingest.stats import LOST, ParseStats
from dnsguard.ingest.stream import zstd

VERSION = 1  # Raise it with any change to the layout, to the outcomes or to a row's meaning.
MAX_MESSAGE = 2**18
_MAGIC = b"DNSG"
_OUTER = struct.Struct("<4sBqI")  # Magic, version, the sender's clock, and a CRC-32 of the rest.
_INNER = struct.Struct("<Bq")  # Flags and `watermark`.
_COUNTS = struct.Struct(f"<{LOST + 1}I")
_WINDOW_LOG = 22
_OWN_BLOCK = 256  # A column of so many bytes earns a code of its own.


class Flags(enum.IntFlag):
    LIVE = 1  # Or else it is from files.
    ENDED = 2  # The files are all sent.
    SOURCE_DOWN = 4  # An interface is down.


class Header(NamedTuple):
    flags: Flags
    watermark: int  # The sensor's promise that nothing earlier is still to come.
    clock: int  # The sensor's, as it published.


class UnknownVersionError(ValueError):
    """The message may be sound, but is not for this release."""


def build_message(body: list[bytes], flags: Flags, until: int) -> bytes:
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: _WINDOW_LOG})
    rest = _INNER.pack(flags, until)
    for part in body:
        rest += packer.compress(
            part, packer.FLUSH_BLOCK if len(part) >= _OWN_BLOCK else packer.CONTINUE
        )
    rest += packer.flush()
    return _OUTER.pack(_MAGIC, VERSION, 0, zlib.crc32(rest)) + rest


def body_of(batch: Batch, stats: ParseStats) -> list[bytes]:
    return [_COUNTS.pack(*np.clip(stats.counts, 0, 2**32 - 1)), *to_columns(batch)]


def pack(batch: Batch, stats: ParseStats, flags: Flags, until: int) -> Iterator[tuple[bytes, int]]:
    """As many messages as the limits call for, each with the records that would be lost with it."""
    if len(batch) <= MAX_ROWS and batch.text_bytes() <= MAX_TEXT:
        message = build_message(body_of(batch, stats), flags, until)
        if len(message) <= MAX_MESSAGE:
            yield message, len(batch) + stats.lost
            return
    half = len(batch) // 2
    yield from pack(batch[:half], ParseStats(), flags, min(until, int(batch.rows["time"][half])))
    yield from pack(batch[half:], stats, flags, until)


def with_clock(message: bytes, clock: int) -> bytes:
    magic, version, _, checksum = _OUTER.unpack_from(message)
    return _OUTER.pack(magic, version, clock, checksum) + message[_OUTER.size :]


def header_of(message: bytes) -> Header:
    """Raise ValueError unless the message is whole, and of this version."""
    if not message.startswith(_MAGIC) or len(message) == len(_MAGIC):
        raise ValueError("it is no batch of dnsguard's")
    if (version := message[len(_MAGIC)]) != VERSION:
        raise UnknownVersionError(f"it is of version {version}, and this dnsguard reads {VERSION}")
    if not _OUTER.size + _INNER.size < len(message) <= MAX_MESSAGE:
        raise ValueError(f"it has {len(message):,} bytes, and the limit is {MAX_MESSAGE:,}")
    _, _, clock, checksum = _OUTER.unpack_from(message)
    flags, until = _INNER.unpack_from(message, _OUTER.size)
    if zlib.crc32(message[_OUTER.size :]) != checksum:
        raise ValueError("its checksum is wrong")
    if not (0 <= until < LAST_TIME and 0 <= clock < LAST_TIME):
        raise ValueError("its times are impossible")
    return Header(Flags(flags & sum(Flags)), until, clock)


def unpack(message: bytes, sensor: int) -> tuple[Batch, ParseStats]:
    """For a message with a sound header. Raise ValueError if the rest is not."""
    unpacker = zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}
    )
    try:
        body = unpacker.decompress(message[_OUTER.size + _INNER.size :], _COUNTS.size + MAX_BYTES)
    except zstd.ZstdError:
        raise ValueError("it cannot be decompressed") from None
    if not unpacker.eof or len(body) < _COUNTS.size:
        raise ValueError("it is cut short, or expands past the limit")
    stats = ParseStats(np.array(_COUNTS.unpack_from(body)))
    return from_columns(np.frombuffer(body, np.uint8)[_COUNTS.size :], sensor), stats
