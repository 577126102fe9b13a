"""Formats the TSV lines that `dnsguard queries` prints.

A compiled kernel writes the lines, because Python takes over four times as long on a day's queries.
"""

import numpy as np

from dnsguard.core.addresses import address_text
from dnsguard.core.batch import QUESTION, Batch, Queries
from dnsguard.core.distinct_addresses import distinct_addresses
from dnsguard.core.names import ESCAPED_ALWAYS, ESCAPING
from dnsguard.core.times import SECOND
from dnsguard.jit import Bytes, Ints, inline, kernel
from dnsguard.jit.primitives import byte, copy_bytes, store, to_i64

_DOT, _BACKSLASH, _TAB, _NEWLINE, _ZERO = b".\\\t\n0"
_LONGEST_FIXED_PART = 72  # A time, an address, a type and the separators.
_TEN, _POWERS = np.uint64(10), 10 ** np.arange(19)


@inline
def _write_digits(number: int, width: int, out: np.ndarray, at: int) -> int:
    """Write a number with at least `width` digits, and return the offset after it."""
    digits, rest = width, np.uint64(number)  # Unsigned, for a quicker division.
    while digits < len(_POWERS) and number >= _POWERS[digits]:
        digits += 1
    for place in range(at + digits - 1, at - 1, -1):
        store(out, place, 1, _ZERO + int(rest % _TEN))
        rest //= _TEN
    return at + digits


@inline
def _write_byte(value: int, out: np.ndarray, at: int) -> int:
    store(out, at, 1, value)
    return at + 1


@inline
def _write_name(text: np.ndarray, start: int, length: int, out: np.ndarray, at: int) -> int:
    """Write a wire-format name as escaped, dotted text, and return the offset after it."""
    next_label = start + 1 + byte(text, start) if length else 0
    for place in range(start + 1, start + length):
        value = byte(text, place)
        if place == next_label:
            at, next_label = _write_byte(_DOT, out, at), place + 1 + value
        elif ESCAPING[value] + (place == start + 1) >= ESCAPED_ALWAYS:
            at = _write_digits(value, 3, out, _write_byte(_BACKSLASH, out, at))
        else:
            at = _write_byte(value, out, at)
    return at


@kernel
def _write_lines(
    rows: Queries, text: Bytes, clients: Ints, addresses: Bytes, address_ends: Ints, out: Bytes
) -> int:
    """Write a TSV line for each row to `out`, and return the number of bytes written.

    `addresses` holds the text of the distinct client addresses, `address_ends` their boundaries,
    and `clients` the index of each row's address.
    """
    at = 0
    for index in range(len(rows)):
        row, start = rows[index], address_ends[clients[index]]
        size = address_ends[clients[index] + 1] - start
        at = _write_byte(_DOT, out, _write_digits(row["time"] // SECOND, 1, out, at))
        at = _write_byte(_TAB, out, _write_digits(row["time"] % SECOND // 1000, 6, out, at))
        copy_bytes(addresses, start, size, out, at)
        at = _write_byte(_TAB, out, at + size)
        at = _write_byte(_TAB, out, _write_name(text, row["start"], row["name_length"], out, at))
        at = _write_byte(_NEWLINE, out, _write_digits(to_i64(row["type"]), 1, out, at))
    return at


def query_lines(batch: Batch) -> memoryview:
    """Return a line for each question, with its epoch seconds, client, name and type."""
    questions = batch[batch.rows["content"] == QUESTION]
    rows, (distinct, clients) = questions.rows, distinct_addresses(questions, "client")
    texts = list(map(address_text, distinct))
    addresses = np.frombuffer("".join(texts).encode(), np.uint8), np.cumsum([0, *map(len, texts)])
    out = np.empty(4 * int(rows["name_length"].sum()) + _LONGEST_FIXED_PART * len(rows), np.uint8)
    return out[: _write_lines(rows, batch.text, clients, *addresses, out)].data
