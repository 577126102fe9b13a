"""Scan JSON (RFC 8259) one level at a time. There is no recursion, so nesting needs no limit."""

import numpy as np

from dnsguard.ingest.logs.keywords import keyword_number
from dnsguard.ingest.logs.text_fields import (
    BACKSLASH,
    COLON,
    HEX,
    QUOTE,
    SPACE,
    ZERO,
    find_either,
    is_digit,
    peek,
)
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import byte, store

OPEN_OBJECT, _CLOSE_OBJECT, OPEN_LIST, _CLOSE_LIST, _COMMA, _N, _U = b"{}[],nu"
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)


@inline
def _skip_spaces(data: np.ndarray, at: int, end: int) -> int:
    while at < end and byte(data, at) <= SPACE:
        at += 1
    return at


@inline
def _closing_quote(data: np.ndarray, at: int, end: int) -> int:
    while True:
        at = find_either(data, at, end, QUOTE, BACKSLASH)
        if at >= end or byte(data, at) == QUOTE:
            return at
        at += 2


@inline
def _value_end(data: np.ndarray, at: int, end: int) -> int:
    """Return the end offset of the number, literal, array or object that starts at `at`."""
    depth = 0
    while at < end:
        value = byte(data, at)
        if value == QUOTE:
            at = _closing_quote(data, at + 1, end)
        elif value in (OPEN_OBJECT, OPEN_LIST):
            depth += 1
        elif value in (_CLOSE_OBJECT, _CLOSE_LIST):
            if depth == 0:
                break
            depth -= 1
        elif depth == 0 and (value == _COMMA or value <= SPACE):
            break
        at += 1
    return at


@noinline
def read_object(data: np.ndarray, at: int, end: int, keys: np.ndarray, spans: np.ndarray) -> int:
    """Index the JSON object at `at`, and return its end offset, or -1 if it is malformed.

    For a key with number f in the keyword table `keys`, spans[2 * f] and spans[2 * f + 1] get the
    start and end of the value. A string's span excludes its quotes, and null values are ignored.
    """
    if peek(data, at, end) != OPEN_OBJECT:
        return -1
    at = _skip_spaces(data, at + 1, end)
    while peek(data, at, end) == QUOTE:
        key_end = _closing_quote(data, at + 1, end)
        field, at = (
            keyword_number(keys, data, at + 1, key_end),
            _skip_spaces(data, key_end + 1, end),
        )
        if peek(data, at, end) != COLON:
            return -1
        at = _skip_spaces(data, at + 1, end)
        first = peek(data, at, end)
        is_string = first == QUOTE
        stop = _closing_quote(data, at + 1, end) if is_string else _value_end(data, at, end)
        if field >= 0 and first != _N:
            spans[2 * field], spans[2 * field + 1] = at + is_string, stop
        at = _skip_spaces(data, stop + is_string, end)
        if peek(data, at, end) == _COMMA:
            at = _skip_spaces(data, at + 1, end)
    return at + 1 if peek(data, at, end) == _CLOSE_OBJECT else -1


@inline
def next_item(data: np.ndarray, at: int, end: int) -> int:
    """Return where an array's next item starts, given the opening bracket or an item's end."""
    return _skip_spaces(data, _skip_spaces(data, at, end) + 1, end)


@inline
def _code_unit(data: np.ndarray, at: int, end: int) -> int:
    """Return the value of the `\\uXXXX` escape at `at`, or a negative number if there is none."""
    if at + 6 > end or byte(data, at) != BACKSLASH or byte(data, at + 1) != _U:
        return -1
    code = 0
    for place in range(at + 2, at + 6):
        code = code << 4 | HEX[byte(data, place)]
    return code


@noinline
def decode(data: np.ndarray, at: int, end: int, out: np.ndarray) -> int:
    """Unescape a JSON string into `out` as UTF-8, and return the number of bytes written.

    An array of byte values, which is how the systemd journal writes binary data, is decoded too.
    """
    size = 0
    if at < end and byte(data, at - 1) != QUOTE:
        value = 0
        for place in range(at, end):
            if is_digit(byte(data, place)):
                value = (10 * value + byte(data, place) - ZERO) & 0xFF
            elif is_digit(byte(data, place - 1)):
                store(out, size, 1, value)
                size, value = size + 1, 0
        return size
    while at < end:
        value, at = byte(data, at), at + 1
        if value == BACKSLASH and at < end:
            code = _code_unit(data, at - 1, end)
            if code < 0:
                value, at = byte(_UNESCAPED, byte(data, at)), at + 1
            else:
                at += 5
                low = _code_unit(data, at, end)
                if code >> 10 == 0x36 and low >> 10 == 0x37:  # A UTF-16 surrogate pair.
                    code, at = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF), at + 6
                more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
                value = code >> 6 * more | (0xFF80 >> more & 0xFF if more else 0)
                for shift in range(6 * more - 6, -1, -6):  # Encode the code point as UTF-8.
                    store(out, size, 1, value)
                    size, value = size + 1, 0x80 | code >> shift & 0x3F
        store(out, size, 1, value)
        size += 1
    return size
