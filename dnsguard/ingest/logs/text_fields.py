"""The text fields of a log: numbers, times, addresses and names. Each reads data[at:end]."""

import numpy as np

from dnsguard.core.batch import ANSWER, GARBAGE
from dnsguard.core.names import MAX_LABEL, MAX_NAME
from dnsguard.core.times import SECOND
from dnsguard.ingest.packets.protocols import mapped_ipv4
from dnsguard.ingest.sink import Sink, keep_row, keep_unread
from dnsguard.ingest.stats import MALFORMED, RESPONSE, USED
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import MASK_BYTES, byte, load, lowest_bit, match_mask, store

# How a log writes a name's odd bytes: as they are; `\xNN`, with a real backslash unmarked;
# `\xNN` and `\\`; or as in a zone file, `\DDD` and a backslash before any other character.
NO_ESCAPES, BARE_HEX_ESCAPES, HEX_ESCAPES, ZONE_ESCAPES = range(4)

NEWLINE, SPACE, DOT, COLON, BACKSLASH, QUOTE, ZERO = b'\n .:\\"0'
_X, _PERCENT = b"x%"
HEX = np.array([int(chr(c), 16) if c in b"0123456789abcdefABCDEF" else -1 for c in range(256)])


@inline
def peek(data: np.ndarray, at: int, end: int) -> int:
    """The byte at `at`, or 0 if that is past the end."""
    return byte(data, at) if at < end else 0


@inline
def is_digit(value: int) -> bool:
    return 0 <= value - ZERO <= 9


@inline
def find_either(data: np.ndarray, at: int, end: int, one: int, other: int) -> int:
    """The first place of either byte, or `end`."""
    while at < end:
        places = match_mask(data, at, end - at, one, other)
        if places:
            return at + lowest_bit(places)
        at += MASK_BYTES
    return end


@inline
def find(data: np.ndarray, at: int, end: int, value: int) -> int:
    return find_either(data, at, end, value, value)


@inline
def trim_end(data: np.ndarray, at: int, end: int) -> int:
    while end > at and byte(data, end - 1) <= SPACE:
        end -= 1
    return end


@inline
def read_number(data: np.ndarray, at: int, end: int) -> int:
    """A whole number of up to 18 digits, or -1."""
    if not 0 < end - at <= 18:
        return -1
    number = 0
    for place in range(at, end):
        digit = byte(data, place) - ZERO
        if not 0 <= digit <= 9:
            return -1
        number = 10 * number + digit
    return number


@inline
def read_fraction(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The digits after a point as nanoseconds, and where they end."""
    fraction, scale = 0, SECOND
    while is_digit(peek(data, at, end)):
        if scale > 1:
            fraction, scale = 10 * fraction + byte(data, at) - ZERO, scale // 10
        at += 1
    return fraction * scale, at


@inline
def read_time(data: np.ndarray, at: int, end: int) -> int:
    """Epoch seconds with an optional fraction, as nanoseconds, or -1."""
    point = find(data, at, end, DOT)
    seconds = read_number(data, at, point)
    fraction, stop = read_fraction(data, point + 1, end)
    return seconds * SECOND + fraction if 0 <= seconds < 2**32 and stop >= end else -1


@inline
def _read_ipv4(data: np.ndarray, at: int, end: int) -> int:
    """The four bytes as `load` would give them, or -1."""
    address, shift, part, digits = 0, 0, 0, 0
    for place in range(at, end):
        digit = byte(data, place) - ZERO
        if 0 <= digit <= 9 and digits < 3:
            part, digits = 10 * part + digit, digits + 1
        elif digit == DOT - ZERO and digits and part < 256 and shift < 24:
            address, shift, part, digits = address | part << shift, shift + 8, 0, 0
        else:
            return -1
    return address | part << 24 if shift == 24 and digits and part < 256 else -1


@inline
def read_address(data: np.ndarray, at: int, end: int, scratch: np.ndarray) -> tuple[bool, int, int]:
    """Whether this is an IPv4 or IPv6 address, and its two words. `scratch` has 16 bytes."""
    ipv4 = _read_ipv4(data, at, end)
    if ipv4 >= 0:
        return True, 0, mapped_ipv4(ipv4)
    return _read_ipv6(data, at, end, scratch)


@noinline
def _read_ipv6(data: np.ndarray, at: int, end: int, scratch: np.ndarray) -> tuple[bool, int, int]:
    filled, gap, end = 0, -1, find(data, at, end, _PERCENT)  # A zone may follow.
    if end - at >= 2 and byte(data, at) == COLON and byte(data, at + 1) == COLON:
        gap, at = 0, at + 2
    while at < end:
        first, group = at, 0
        while at < min(end, first + 4) and HEX[byte(data, at)] >= 0:
            group, at = 16 * group + HEX[byte(data, at)], at + 1
        if at < end and byte(data, at) == DOT:
            ipv4 = _read_ipv4(data, first, end)
            if ipv4 < 0 or filled > 12:
                return False, 0, 0
            store(scratch, filled, 4, ipv4)
            filled += 4
            break
        if at == first or filled == 16 or (at < end and (byte(data, at) != COLON or at + 1 == end)):
            return False, 0, 0
        store(scratch, filled, 2, group >> 8 | group << 8)
        filled, at = filled + 2, at + 1
        if at < end and byte(data, at) == COLON and gap < 0:
            gap, at = filled, at + 1
    if (gap < 0) != (filled == 16):
        return False, 0, 0
    for place in range(15, gap - 1 if gap >= 0 else 15, -1):
        source = place - (16 - filled)
        scratch[place] = scratch[source] if source >= gap else 0
    return True, load(scratch, 0, 8), load(scratch, 8, 8)


@inline
def _unescape(data: np.ndarray, at: int, end: int, escapes: int) -> tuple[int, int]:
    """What the backslash before `at` stands for, and where the name goes on."""
    first = byte(data, at)
    if escapes == ZONE_ESCAPES:
        value = read_number(data, at, at + 3) if at + 3 <= end else -1
        return (value, at + 3) if 0 <= value < 256 else (first, at + 1)
    if first == _X and at + 3 <= end:
        high, low = HEX[byte(data, at + 1)], HEX[byte(data, at + 2)]
        value = 16 * high + low
        # Where a backslash is unmarked, one before a plain character's code must be real.
        if min(high, low) >= 0 and (escapes == HEX_ESCAPES or not SPACE <= value < 127):
            return value, at + 3
    return BACKSLASH, at + (first == BACKSLASH and escapes == HEX_ESCAPES)


@inline
def _read_name(
    data: np.ndarray, at: int, end: int, escapes: int, text: np.ndarray, out: int
) -> int:
    """Write a name in wire form, and return its length, or -1.

    An unmarked dot inside a label looks like a separator. Where that would leave a label empty,
    the dot must be part of one, and is kept.
    """
    label, size = 0, 1  # Where the open label's length goes, and the bytes written so far.
    while at < end:
        value, at = byte(data, at), at + 1
        if value == DOT:
            if at == end:
                break
            if size > label + 1 and (at + 1 < end or byte(data, at) != DOT):
                store(text, out + label, 1, size - label - 1)
                label, size = size, size + 1
                continue
        elif value == BACKSLASH and at < end and escapes != NO_ESCAPES:
            value, at = _unescape(data, at, end, escapes)
        if size >= MAX_NAME or size - label > MAX_LABEL:
            return -1
        store(text, out + size, 1, value)
        size += 1
    store(text, out + label, 1, size - label - 1)
    return size if size > 1 else 0


@noinline
def keep_name(
    data: np.ndarray, at: int, end: int, escapes: int, sink: Sink, row: np.void, content: int
) -> int:
    """Give a row its name, keep it as a question or an answer, and return the outcome."""
    length = _read_name(data, at, end, escapes, sink.text, row["start"])
    if length >= 0:
        row["name_length"] = length
        keep_row(sink, row, content)
    if content == ANSWER:
        return RESPONSE
    return USED if length >= 0 else keep_unread(sink, row, end - at, GARBAGE, MALFORMED)
