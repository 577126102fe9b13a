"""A DNS message (RFC 1035) to a row: its question, and its envelope.

The envelope is all else that the sender chose, bar the id: flags, counts, class, and whatever
follows the question. It leaves out the value of a well-formed cookie, and standard padding.
"""

import numpy as np

from dnsguard.ingest.sink import (
    CUT_SHORT,
    MALFORMED,
    NOT_A_QUERY,
    RESPONSE,
    USED,
    Sink,
    keep_row,
)
from dnsguard.kernels import helper
from dnsguard.kernels.primitives import big_endian_16, byte, copy_bytes, load, store
from dnsguard.records import GARBAGE, MAX_LABEL, MAX_NAME, QUESTION, UNREAD

_HEADER = 12
_PLAIN_HEADER = 0x01000001  # Flags and three counts, as loaded: RD, and one question.
_CLASS_IN, _TYPE_OPT, _OPT_FIXED = 1, 41, 11
_COOKIE, _PADDING = 10, 12
_PADDING_BLOCK = 128  # RFC 8467.


@helper
def keep_unread(sink: Sink, row: np.void, size: int, content: int, outcome: int) -> int:
    """Bytes that reach a DNS port can carry data even if they hold no question."""
    row["unread_bytes"] = size
    keep_row(sink, row, content)
    return outcome


@helper
def read_message(
    data: np.ndarray, start: int, size: int, end: int, sink: Sink, row: np.void
) -> int:
    """Read a message of `size` bytes, captured as far as `end`, and return its outcome."""
    at = start + _HEADER
    if at <= end:
        flags = byte(data, start + 2)
        if flags & 0x80 and sink.dns_ports[row["port"]]:  # Between two servers' ports.
            return RESPONSE
        if flags & 0x80:
            return keep_unread(sink, row, size, GARBAGE, RESPONSE)
        if flags & 0x78 or big_endian_16(data, start + 4) == 0:
            is_known = (flags >> 3) == 0 or 4 <= (flags >> 3) <= 5  # A probe, NOTIFY or UPDATE.
            return keep_unread(sink, row, size, UNREAD if is_known else GARBAGE, NOT_A_QUERY)
    length = 1
    while at < end:
        length = byte(data, at)
        # The first name has nothing to point back to, so a pointer is malformed too.
        if length == 0 or length > MAX_LABEL:
            break
        at += 1 + length
    name_length = at - start - _HEADER
    if length > MAX_LABEL or name_length > MAX_NAME or at + 5 > start + size:
        return keep_unread(sink, row, size, GARBAGE, MALFORMED)
    if at + 5 > end:
        return keep_unread(sink, row, size, UNREAD, CUT_SHORT)

    copy_bytes(data, start + _HEADER, name_length, sink.text, row["start"])
    row["name_length"], row["type"] = name_length, big_endian_16(data, at + 1)
    row["unread_bytes"] = start + size - end
    is_plain = (
        at + 5 == end
        and load(data, start + 2, 8) == _PLAIN_HEADER
        and load(data, start + 10, 2) == 0
        and big_endian_16(data, at + 3) == _CLASS_IN
    )
    if not is_plain:
        first = row["start"] + name_length
        copy_bytes(data, start + 2, 10, sink.text, first)
        copy_bytes(data, at + 3, 2, sink.text, first + 10)
        last = _copy_records(data, at + 5, end, size, sink.text, first + 12, row)
        row["envelope_length"] = last - first
    keep_row(sink, row, QUESTION)
    return USED


@helper
def _copy_records(
    data: np.ndarray, at: int, end: int, size: int, text: np.ndarray, out: int, row: np.void
) -> int:
    """Copy what follows the question, and return where the copy ends."""
    is_one_opt = (
        at + _OPT_FIXED <= end
        and byte(data, at) == 0
        and big_endian_16(data, at + 1) == _TYPE_OPT
        and at + _OPT_FIXED + big_endian_16(data, at + 9) == end
    )
    if is_one_opt:
        copy_bytes(data, at, _OPT_FIXED - 2, text, out)  # Its length follows from the rest.
        at, out = at + _OPT_FIXED, out + _OPT_FIXED - 2
        while at + 4 <= end:
            code, length = big_endian_16(data, at), big_endian_16(data, at + 2)
            stop, kept = at + 4 + length, 4 + length
            if stop > end:
                break
            if code == _COOKIE and row["cookie_bytes"] == 0 and (length == 8 or 16 <= length <= 40):
                row["cookie_bytes"], kept = length, 4  # RFC 7873.
            is_block = stop == end and length < _PADDING_BLOCK and size % _PADDING_BLOCK == 0
            if code == _PADDING and is_block and _is_zero(data, at + 4, stop):
                store(text, out, 2, load(data, at, 2))
                return out + 2
            copy_bytes(data, at, kept, text, out)
            at, out = stop, out + kept
    copy_bytes(data, at, end - at, text, out)
    return out + end - at


@helper
def _is_zero(data: np.ndarray, start: int, stop: int) -> bool:
    bits = 0
    for at in range(start, stop):
        bits |= byte(data, at)
    return bits == 0
