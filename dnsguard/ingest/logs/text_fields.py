"""Parse the text fields of a log: numbers, times, IP addresses and domain names.

Each function reads data[at:end].
"""

import numpy as np

from dnsguard.core.batch import ANSWER, GARBAGE
from dnsguard.core.names import MAX_LABEL, MAX_NAME
from dnsguard.core.times import SECOND
from dnsguard.ingest.packets.protocols import mapped_ipv4
from dnsguard.ingest.sink import Sink, keep_row, keep_unread
from dnsguard.ingest.stats import MALFORMED, RESPONSE, USED
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import MASK_BYTES, byte, load, lowest_bit, match_mask, store

# The ways in which logs escape special bytes in a name:
#   NO_ESCAPES: every byte is written as it is.
#   BARE_HEX_ESCAPES: `\xNN`, but a literal backslash is not escaped.
#   HEX_ESCAPES: `\xNN`, and `\\` for a literal backslash.
#   ZONE_ESCAPES: as in a zone file, `\DDD` or a backslash before any other character.
NO_ESCAPES, BARE_HEX_ESCAPES, HEX_ESCAPES, ZONE_ESCAPES = range(4)

NEWLINE, SPACE, DOT, COLON, BACKSLASH, QUOTE, ZERO = b'\n .:\\"0'
_X, _PERCENT = b"x%"
HEX = np.array([int(chr(c), 16) if c in b"0123456789abcdefABCDEF" else -1 for c in range(256)])


@inline
def peek(data: np.ndarray, at: int, end: int) -> int:
    """Return the byte at `at`, or 0 if `at` is at or past `end`."""
    return byte(data, at) if at < end else 0


@inline
def is_digit(value: int) -> bool:
    return 0 <= value - ZERO <= 9


@inline
def find_either(data: np.ndarray, at: int, end: int, one: int, other: int) -> int:
    """Return the offset of the first occurrence of either byte, or `end` if neither occurs."""
    while at < end:
        places = match_mask(data, at, end - at, one, other)
        if places:
            return at + lowest_bit(places)
        at += MASK_BYTES
    return end


@inline
def find(data: np.ndarray, at: int, end: int, value: int) -> int:
    """Return the offset of the first occurrence of a byte, or `end` if it does not occur."""
    return find_either(data, at, end, value, value)


@inline
def trim_end(data: np.ndarray, at: int, end: int) -> int:
    """Return `end` moved back past any trailing spaces and control characters."""
    while end > at and byte(data, end - 1) <= SPACE:
        end -= 1
    return end


@inline
def read_number(data: np.ndarray, at: int, end: int) -> int:
    """Return the value of an unsigned decimal integer of up to 18 digits, or -1 if invalid."""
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
    """Return the digits after a decimal point as nanoseconds, and the offset of their end."""
    fraction, scale = 0, SECOND
    while is_digit(peek(data, at, end)):
        if scale > 1:
            fraction, scale = 10 * fraction + byte(data, at) - ZERO, scale // 10
        at += 1
    return fraction * scale, at


@inline
def read_time(data: np.ndarray, at: int, end: int) -> int:
    """Parse epoch seconds with an optional fraction, and return nanoseconds, or -1 if invalid."""
    point = find(data, at, end, DOT)
    seconds = read_number(data, at, point)
    fraction, stop = read_fraction(data, point + 1, end)
    return seconds * SECOND + fraction if 0 <= seconds < 2**32 and stop >= end else -1


@inline
def _read_ipv4(data: np.ndarray, at: int, end: int) -> int:
    """Return a dotted IPv4 address's four bytes as a little-endian integer, or -1 if invalid."""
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
    """Return whether the text is an IPv4 or IPv6 address, and the address's high and low words.

    `scratch` must have 16 bytes.
    """
    ipv4 = _read_ipv4(data, at, end)
    if ipv4 >= 0:
        return True, 0, mapped_ipv4(ipv4)
    return _read_ipv6(data, at, end, scratch)


@noinline
def _read_ipv6(data: np.ndarray, at: int, end: int, scratch: np.ndarray) -> tuple[bool, int, int]:
    """Parse an IPv6 address in `data[at:end]`. Return whether it is valid, and its two words."""
    # A zone id, such as `%eth0`, is ignored.
    filled, gap, end = 0, -1, find(data, at, end, _PERCENT)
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
    """Decode the escape whose backslash is just before `at`. Return its byte and end offset."""
    first = byte(data, at)
    if escapes == ZONE_ESCAPES:
        value = read_number(data, at, at + 3) if at + 3 <= end else -1
        return (value, at + 3) if 0 <= value < 256 else (first, at + 1)
    if first == _X and at + 3 <= end:
        high, low = HEX[byte(data, at + 1)], HEX[byte(data, at + 2)]
        value = 16 * high + low
        # BARE_HEX_ESCAPES never escapes a printable byte, so such a sequence is literal text.
        if min(high, low) >= 0 and (escapes == HEX_ESCAPES or not SPACE <= value < 127):
            return value, at + 3
    return BACKSLASH, at + (first == BACKSLASH and escapes == HEX_ESCAPES)


@inline
def _read_name(
    data: np.ndarray, at: int, end: int, escapes: int, text: np.ndarray, out: int
) -> int:
    """Write a name in wire form at text[out:], and return its length, or -1 if it is too long.

    An unescaped dot inside a label looks like a separator. Where a separator would leave a label
    empty, the dot must be part of a label, and is kept.
    """
    # `label` is the offset of the current label's length byte, and `size` counts the bytes written.
    label, size = 0, 1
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
    """Parse the row's name, keep the row as a question or an answer, and return the outcome."""
    length = _read_name(data, at, end, escapes, sink.text, row["start"])
    if length >= 0:
        row["name_length"] = length
        keep_row(sink, row, content)
    if content == ANSWER:
        return RESPONSE
    return USED if length >= 0 else keep_unread(sink, row, end - at, GARBAGE, MALFORMED)
