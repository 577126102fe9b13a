"""The text fields of a log: numbers, times, addresses and names. Each reads data[at:end]."""

import numpy as np

from dnsguard.ingest.packet import mapped_ipv4
from dnsguard.kernels import helper
from dnsguard.kernels.primitives import byte, load, store
from dnsguard.records import MAX_LABEL, MAX_NAME, SECOND

_DOT, _COLON, _BACKSLASH, _X, _ZERO = b".:\\x0"
_HEX = np.array([int(chr(c), 16) if c in b"0123456789abcdefABCDEF" else -1 for c in range(256)])


@helper
def read_number(data: np.ndarray, at: int, end: int) -> int:
    """A whole number of up to 10 digits, or -1."""
    if not 0 < end - at <= 10:
        return -1
    number = 0
    for place in range(at, end):
        digit = byte(data, place) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        number = 10 * number + digit
    return number


@helper
def read_time(data: np.ndarray, at: int, end: int) -> int:
    """Epoch seconds with an optional fraction, as nanoseconds, or -1."""
    point = at
    while point < end and byte(data, point) != _DOT:
        point += 1
    seconds, stop = read_number(data, at, point), min(end, point + 10)
    fraction = read_number(data, point + 1, stop) if point + 1 < end else 0
    if not 0 <= seconds < 2**32 or fraction < 0:
        return -1
    for _ in range(stop, point + 10):
        fraction *= 10
    return seconds * SECOND + fraction


@helper
def _read_ipv4(data: np.ndarray, at: int, end: int) -> int:
    """The four bytes as `load` would give them, or -1."""
    address, shift, part, digits = 0, 0, 0, 0
    for place in range(at, end):
        digit = byte(data, place) - _ZERO
        if 0 <= digit <= 9 and digits < 3:
            part, digits = 10 * part + digit, digits + 1
        elif digit == _DOT - _ZERO and digits and part < 256 and shift < 24:
            address, shift, part, digits = address | part << shift, shift + 8, 0, 0
        else:
            return -1
    return address | part << 24 if shift == 24 and digits and part < 256 else -1


@helper
def read_address(data: np.ndarray, at: int, end: int, scratch: np.ndarray) -> tuple[bool, int, int]:
    """Whether this is an IPv4 or IPv6 address, and its two words. `scratch` has 16 bytes."""
    ipv4 = _read_ipv4(data, at, end)
    if ipv4 >= 0:
        return True, 0, mapped_ipv4(ipv4)
    filled, gap = 0, -1
    if end - at >= 2 and byte(data, at) == _COLON and byte(data, at + 1) == _COLON:
        gap, at = 0, at + 2
    while at < end:
        first, group = at, 0
        while at < min(end, first + 4) and _HEX[byte(data, at)] >= 0:
            group, at = 16 * group + _HEX[byte(data, at)], at + 1
        if at < end and byte(data, at) == _DOT:
            ipv4 = _read_ipv4(data, first, end)
            if ipv4 < 0 or filled > 12:
                return False, 0, 0
            store(scratch, filled, 4, ipv4)
            filled += 4
            break
        if (
            at == first
            or filled == 16
            or (at < end and (byte(data, at) != _COLON or at + 1 == end))
        ):
            return False, 0, 0
        store(scratch, filled, 2, group >> 8 | group << 8)
        filled, at = filled + 2, at + 1
        if at < end and byte(data, at) == _COLON and gap < 0:
            gap, at = filled, at + 1
    if (gap < 0) != (filled == 16):
        return False, 0, 0
    for place in range(15, gap - 1 if gap >= 0 else 15, -1):
        source = place - (16 - filled)
        scratch[place] = scratch[source] if source >= gap else 0
    return True, load(scratch, 0, 8), load(scratch, 8, 8)


@helper
def read_name(data: np.ndarray, at: int, end: int, text: np.ndarray, out: int) -> int:
    """Write a name with `\\xNN` and `\\\\` escapes in wire form; return its length, or -1.

    A dot inside a label looks like a separator. Where that would leave a label empty, the dot
    must be part of one, and is kept.
    """
    if at < end and byte(data, end - 1) == _DOT:
        end -= 1
    if at == end:
        return 0
    label, size = 0, 1  # Where the open label's length goes, and the bytes written so far.
    while at < end:
        value, at = byte(data, at), at + 1
        if value == _DOT and size > label + 1 and at < end:
            text[out + label] = size - label - 1
            label, size = size, size + 1
            continue
        if value == _BACKSLASH and at < end:
            if byte(data, at) == _BACKSLASH:
                at += 1
            elif byte(data, at) == _X and at + 3 <= end:
                high, low = _HEX[byte(data, at + 1)], _HEX[byte(data, at + 2)]
                if high >= 0 and low >= 0:
                    value, at = 16 * high + low, at + 3
        if size >= MAX_NAME or size - label > MAX_LABEL:
            return -1
        store(text, out + size, 1, value)
        size += 1
    text[out + label] = size - label - 1
    return size
