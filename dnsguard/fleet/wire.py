"""Encodes and decodes a forwarder's message: a header, then compressed counts and rows."""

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

VERSION = 1  # Increase this with any change to the layout, to OUTCOMES or to a row's meaning.
MAX_MESSAGE = 2**18
_MAGIC = b"DNSG"
_OUTER = struct.Struct("<4sBqI")  # Magic, version, the sender's clock, and a CRC-32 of the rest.
_INNER = struct.Struct("<Bq")  # Flags and `watermark`.
_COUNTS = struct.Struct(f"<{LOST + 1}I")
_WINDOW_LOG = 22
# A column of at least this many bytes ends a zstd block, so that it gets its own entropy code.
_MIN_BLOCK_BYTES = 256


class Flags(enum.IntFlag):
    LIVE = 1  # Without this flag, the queries come from files.
    ENDED = 2  # The sensor has sent all of its files.
    SOURCE_DOWN = 4  # An interface is down.


class Header(NamedTuple):
    flags: Flags
    watermark: int  # No row earlier than this time is still to come from the sensor.
    clock: int  # The time on the sensor's clock when it published the message.


class UnknownVersionError(ValueError):
    """The message may be valid, but this release cannot read its format version."""


def build_message(body: list[bytes], flags: Flags, watermark: int) -> bytes:
    """Return a message with the compressed body. Its clock is 0 until `with_clock` sets it."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: _WINDOW_LOG})
    rest = _INNER.pack(flags, watermark)
    for part in body:
        rest += compressor.compress(
            part, compressor.FLUSH_BLOCK if len(part) >= _MIN_BLOCK_BYTES else compressor.CONTINUE
        )
    rest += compressor.flush()
    return _OUTER.pack(_MAGIC, VERSION, 0, zlib.crc32(rest)) + rest


def body_of(batch: Batch, stats: ParseStats) -> list[bytes]:
    """Return a message's uncompressed parts: the record counts, then the batch's columns."""
    return [_COUNTS.pack(*np.clip(stats.counts, 0, 2**32 - 1)), *to_columns(batch)]


def pack(
    batch: Batch, stats: ParseStats, flags: Flags, watermark: int
) -> Iterator[tuple[bytes, int]]:
    """Encode a batch as messages, splitting it as the size limits require.

    Yield each message with the number of records that would be lost if it were dropped.
    """
    if len(batch) <= MAX_ROWS and batch.text_bytes() <= MAX_TEXT:
        message = build_message(body_of(batch, stats), flags, watermark)
        if len(message) <= MAX_MESSAGE:
            yield message, len(batch) + stats.lost
            return
    half = len(batch) // 2
    yield from pack(
        batch[:half], ParseStats(), flags, min(watermark, int(batch.rows["time"][half]))
    )
    yield from pack(batch[half:], stats, flags, watermark)


def with_clock(message: bytes, clock: int) -> bytes:
    """Return the message with the sender's clock set, which the checksum does not cover."""
    magic, version, _, checksum = _OUTER.unpack_from(message)
    return _OUTER.pack(magic, version, clock, checksum) + message[_OUTER.size :]


def header_of(message: bytes) -> Header:
    """Return a message's header. Raise ValueError if it is damaged or of another version."""
    if not message.startswith(_MAGIC) or len(message) == len(_MAGIC):
        raise ValueError("it is no batch of dnsguard's")
    if (version := message[len(_MAGIC)]) != VERSION:
        raise UnknownVersionError(f"it is of version {version}, and this dnsguard reads {VERSION}")
    if not _OUTER.size + _INNER.size < len(message) <= MAX_MESSAGE:
        raise ValueError(f"it has {len(message):,} bytes, and the limit is {MAX_MESSAGE:,}")
    _, _, clock, checksum = _OUTER.unpack_from(message)
    flags, watermark = _INNER.unpack_from(message, _OUTER.size)
    if zlib.crc32(message[_OUTER.size :]) != checksum:
        raise ValueError("its checksum is wrong")
    if not (0 <= watermark < LAST_TIME and 0 <= clock < LAST_TIME):
        raise ValueError("its times are impossible")
    return Header(Flags(flags & sum(Flags)), watermark, clock)


def unpack(message: bytes, sensor: int) -> tuple[Batch, ParseStats]:
    """Return the batch and counts in a message that `header_of` has accepted.

    Every row is labelled with the number `sensor`. Raise ValueError if the body is invalid.
    """
    decompressor = zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}
    )
    try:
        body = decompressor.decompress(
            message[_OUTER.size + _INNER.size :], _COUNTS.size + MAX_BYTES
        )
    except zstd.ZstdError:
        raise ValueError("it cannot be decompressed") from None
    if not decompressor.eof or len(body) < _COUNTS.size:
        raise ValueError("it is cut short, or expands past the limit")
    stats = ParseStats(np.array(_COUNTS.unpack_from(body)))
    return from_columns(np.frombuffer(body, np.uint8)[_COUNTS.size :], sensor), stats
