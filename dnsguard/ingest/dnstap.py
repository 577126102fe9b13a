"""Parse dnstap: protobuf messages (dnstap.proto) carried in Frame Streams (fstrm/control.h)."""

import struct

import numpy as np

from dnsguard.core.batch import ANSWER, QUESTION, TO_RESOLVER
from dnsguard.core.times import SECOND
from dnsguard.ingest.dns import read_query, read_response
from dnsguard.ingest.logs.unreadable import count_record
from dnsguard.ingest.packets.protocols import mapped_ipv4
from dnsguard.ingest.reader import (
    CLIENT_QUERY,
    LOG_LATENESS,
    LOOK_AHEAD,
    NO_KIND,
    UPSTREAM_QUERY,
    FormatReader,
    fallback_notes,
    is_best_record_kind,
    scratch_sink,
)
from dnsguard.ingest.sink import ROWS, Sink, begin_record, blank_row
from dnsguard.ingest.stats import FORWARDED_COPY, MALFORMED, NO_NAME, NO_TIME, NOT_A_QUERY, RESPONSE
from dnsguard.ingest.stream import CorruptInputError, Stream
from dnsguard.jit import Bytes, Ints, inline, kernel, noinline
from dnsguard.jit.primitives import big_endian_32, byte, load

MAX_FRAME = 2**18  # Twice the size of a 64 KiB query plus a 64 KiB response.
MAX_CONTROL_FRAME = 512
_CONTENT_TYPE = b"protobuf:dnstap.Dnstap"
_ACCEPT, _START, _STOP, _READY, _FINISH = range(1, 6)
_CONTENT_TYPE_FIELD = 1

# Protobuf wire types, followed by field numbers and message types from dnstap.proto.
_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5
_FIELDS, _MESSAGE = 16, 14
_TYPE, _QUERY_ADDRESS, _RESPONSE_ADDRESS, _QUERY_PORT = 1, 4, 5, 6
_QUERY_SECONDS, _QUERY_MESSAGE, _RESPONSE_SECONDS, _RESPONSE_MESSAGE = 8, 10, 12, 14
_AUTH_QUERY, _CLIENT_QUERY, _UPDATE_QUERY = 1, 5, 13  # Each response type is its query type plus 1.


@inline
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """Return a varint's low 56 bits and its end offset, which is past `end` if it is truncated."""
    value = shift = 0
    while at < end:
        part, at = byte(data, at), at + 1
        value, shift = value | (part & 0x7F) << shift if shift < 56 else value, shift + 7
        if part < 0x80:
            return value, at
    return 0, end + 1


@noinline
def _read_fields(data: np.ndarray, at: int, end: int, fields: np.ndarray) -> bool:
    """Index a protobuf message's fields, and return whether the message is well formed.

    For field number f, fields[2 * f] gets the integer value or the length in bytes, and
    fields[2 * f + 1] gets the offset of those bytes. Whatever is absent is -1.
    """
    for place in range(2 * _FIELDS):
        fields[place] = -1
    while at < end:
        key, at = _varint(data, at, end)
        wire, value, start = key & 7, 0, -1
        if wire in (_VARINT, _LENGTH_DELIMITED):
            value, at = _varint(data, at, end)
            if wire == _LENGTH_DELIMITED:
                start, at = at, at + value
        elif wire == _FIXED_32 and at + 4 <= end:
            value, at = load(data, at, 4), at + 4
        elif wire == _FIXED_64:
            at += 8
        else:
            return False
        if key >> 3 < _FIELDS:
            fields[2 * (key >> 3)], fields[2 * (key >> 3) + 1] = value, start
    return at == end


@inline
def _bytes_field(fields: np.ndarray, field: int) -> tuple[int, int]:
    """Return the offset and size of a field's bytes. The size is 0 if the field has none."""
    start = fields[2 * field + 1]
    return start, fields[2 * field] if start >= 0 else 0


@inline
def _address(data: np.ndarray, fields: np.ndarray, field: int) -> tuple[int, int]:
    """Return the high and low words of the IP address in a field, or zeros if it has none."""
    at, size = _bytes_field(fields, field)
    if size == 16:
        return load(data, at, 8), load(data, at + 8, 8)
    return 0, mapped_ipv4(load(data, at, 4)) if size == 4 else 0


@inline
def _time(fields: np.ndarray, field: int, otherwise: int) -> int:
    """Return nanoseconds since the epoch from a seconds field and the nanoseconds field after it.

    Return `otherwise` if the seconds are absent or out of range.
    """
    seconds, nanoseconds = fields[2 * field], fields[2 * field + 2]
    return int(seconds * SECOND + max(nanoseconds, 0)) if 0 < seconds < 2**32 else otherwise


@inline
def _read_frame(
    data: np.ndarray,
    at: int,
    end: int,
    arrival: int,
    fields: np.ndarray,
    best: np.ndarray,
    sink: Sink,
) -> int:
    """Parse one dnstap data frame into the sink, and return the frame's outcome."""
    is_whole = _read_fields(data, at, end, fields)
    at, size = _bytes_field(fields, _MESSAGE)
    if not is_whole or not _read_fields(data, at, at + size, fields) or fields[2 * _TYPE] < 1:
        return MALFORMED
    is_reply = fields[2 * _TYPE] % 2 == 0
    role = fields[2 * _TYPE] - is_reply
    if role >= _UPDATE_QUERY:
        return NOT_A_QUERY
    from_client = role in (_CLIENT_QUERY, _AUTH_QUERY)
    at, size = _bytes_field(fields, _RESPONSE_MESSAGE if is_reply else _QUERY_MESSAGE)
    if not size:
        return RESPONSE if is_reply else NO_NAME
    if size > 0xFFFF:
        return MALFORMED
    is_used = is_best_record_kind(
        best, (CLIENT_QUERY if from_client else UPSTREAM_QUERY) + is_reply
    )
    if not is_used and not from_client:
        return RESPONSE if is_reply else FORWARDED_COPY

    first, second = (
        (_QUERY_SECONDS, _RESPONSE_SECONDS) if is_used else (_RESPONSE_SECONDS, _QUERY_SECONDS)
    )
    row = blank_row(sink, _time(fields, first, _time(fields, second, arrival)))
    if row["time"] < 0:
        return NO_TIME if is_used else RESPONSE
    row["client_hi"], row["client_lo"] = _address(data, fields, _QUERY_ADDRESS)
    row["server_hi"], row["server_lo"] = _address(data, fields, _RESPONSE_ADDRESS)
    row["port"], row["flags"] = max(fields[2 * _QUERY_PORT], 0) & 0xFFFF, TO_RESOLVER * from_client
    if is_reply:
        return read_response(data, at, size, at + size, sink, row, QUESTION if is_used else ANSWER)
    return read_query(data, at, size, at + size, sink, row)


@kernel
def _scan_frames(data: Bytes, arrival: int, fields: Ints, best: Ints, sink: Sink) -> int:
    """Parse complete data frames up to the next control frame, and return the bytes consumed."""
    at = 0
    while at + 4 <= len(data) and begin_record(sink):
        size = big_endian_32(data, at)
        if not 0 < size <= min(MAX_FRAME, len(data) - at - 4):
            break
        rows = sink.filled[ROWS]
        outcome = _read_frame(data, at + 4, at + 4 + size, arrival, fields, best, sink)
        count_record(sink, outcome, rows)
        at += 4 + size
    return at


def _control_frame(kind: int, fields: bytes = b"") -> bytes:
    return struct.pack(">3I", 0, 4 + len(fields), kind) + fields


class FrameStream:
    """The Frame Streams protocol for one sender. The caller owns the file or the socket.

    `scan` turns the sender's bytes into rows, and leaves in `replies` any control frames that the
    caller should send back.
    """

    def __init__(self) -> None:
        self.replies, self.has_started, self._is_bidirectional = b"", False, False
        self._fields, self.best = np.zeros(2 * _FIELDS, np.int64), np.array([NO_KIND])

    def scan(self, data: np.ndarray, arrival: int, sink: Sink) -> int:
        """Parse one control frame or a run of data frames, and return the bytes consumed.

        A frame with no timestamp is dated `arrival`, or is skipped if `arrival` is -1.
        """
        if len(data) < 4:
            return 0
        if (size := big_endian_32(data, 0)) == 0:
            return self._read_control(data[: 8 + MAX_CONTROL_FRAME].tobytes())
        if not self.has_started:
            raise CorruptInputError("it does not start as a Frame Stream does")
        if size > MAX_FRAME:
            raise CorruptInputError(
                f"a frame claims {size:,} bytes, and the limit is {MAX_FRAME:,}"
            )
        # Look ahead for client queries, because a resolver may query the root servers before any
        # client has queried the resolver.
        if self.best[0] == NO_KIND:
            _scan_frames(data[:LOOK_AHEAD], arrival, self._fields, self.best, scratch_sink(sink))
        return _scan_frames(data, arrival, self._fields, self.best, sink)

    def _read_control(self, frame: bytes) -> int:
        """Handle a control frame and return its size, or 0 if the frame is still incomplete."""
        if len(frame) < 8:
            return 0
        if not 4 <= (size := int.from_bytes(frame[4:8])) <= MAX_CONTROL_FRAME:
            raise CorruptInputError(
                f"a control frame claims {size:,} bytes, and the limit is {MAX_CONTROL_FRAME}"
            )
        if len(frame) < 8 + size:
            return 0
        kind, fields = int.from_bytes(frame[8:12]), frame[12 : 8 + size]
        content_type = struct.pack(">2I", _CONTENT_TYPE_FIELD, len(_CONTENT_TYPE)) + _CONTENT_TYPE
        if kind in (_READY, _START) and fields and content_type not in fields:
            raise CorruptInputError(f"its content type is not {_CONTENT_TYPE.decode()}")
        if kind == _READY:
            self.replies, self._is_bidirectional = _control_frame(_ACCEPT, content_type), True
        elif kind == _START:
            self.has_started = True
        elif kind == _STOP and self._is_bidirectional:
            self.replies += _control_frame(_FINISH)
            self._is_bidirectional = False
        return 8 + size


class DnstapFile(FormatReader):
    lateness = LOG_LATENESS

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._frames = FrameStream()

    def scan(self, sink: Sink) -> int:
        return self._frames.scan(self.stream.data, -1, sink)

    def notes(self) -> list[str]:
        return fallback_notes(self._frames.best)
