"""Names and queries as text. The attacker writes the names, so they come out as plain ASCII.

As in a zone file, a byte that could mean something is written `\\DDD`, in decimal: spaces, control
and high bytes, quotes, a backslash, a dot inside a label, and a first character that would start
a formula in a spreadsheet.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from dnsguard.features.addresses import distinct_addresses
from dnsguard.kernels import Bytes, Floats, Ints, helper, kernel
from dnsguard.kernels.primitives import byte, copy_bytes, store, wide
from dnsguard.records import (
    CLIENT,
    QUESTION,
    SECOND,
    Batch,
    Queries,
    address_text,
    labels_of,
)

_DOT, _BACKSLASH, _TAB, _NEWLINE, _ZERO = b".\\\t\n0"
_ALWAYS, _IF_FIRST = 2, 1
_ESCAPED = np.array(
    [
        _ALWAYS if not 32 < c < 127 or c in b".\\\"'`<>&;()" else _IF_FIRST * (c in b"=+-@$")
        for c in range(256)
    ]
)
_BYTE_TEXT = [f"\\{c:03}" if _ESCAPED[c] == _ALWAYS else chr(c) for c in range(256)]
_LONGEST_FIXED_PART = 72  # A time, an address, a type and the separators.
_TEN, _POWERS = np.uint64(10), 10 ** np.arange(19)

PIECE = -1  # In place of a column's decimals: its numbers stand for pieces of text.


class _Pieces(NamedTuple):
    text: Bytes
    ends: Ints  # After a first 0.

    @staticmethod
    def of(texts: Sequence[str]) -> "_Pieces":
        packed = np.frombuffer("".join(texts).encode("ascii"), np.uint8)
        return _Pieces(packed, np.cumsum([0, *map(len, texts)]))


@helper
def _write_piece(pieces: _Pieces, number: int, out: np.ndarray, at: int) -> int:
    size = pieces.ends[number + 1] - pieces.ends[number]
    copy_bytes(pieces.text, pieces.ends[number], size, out, at)
    return int(at + size)


@helper
def _write_digits(number: int, width: int, out: np.ndarray, at: int) -> int:
    """With at least `width` digits."""
    digits, rest = width, np.uint64(number)  # Unsigned, for a quicker division.
    while digits < len(_POWERS) and number >= _POWERS[digits]:
        digits += 1
    for place in range(at + digits - 1, at - 1, -1):
        store(out, place, 1, _ZERO + int(rest % _TEN))
        rest //= _TEN
    return at + digits


@helper
def _write_byte(value: int, out: np.ndarray, at: int) -> int:
    store(out, at, 1, value)
    return at + 1


@helper
def _write_name(text: np.ndarray, start: int, length: int, out: np.ndarray, at: int) -> int:
    next_label = start + 1 + byte(text, start) if length else 0
    for place in range(start + 1, start + length):
        value = byte(text, place)
        if place == next_label:
            at, next_label = _write_byte(_DOT, out, at), place + 1 + value
        elif _ESCAPED[value] + (place == start + 1) >= _ALWAYS:
            at = _write_digits(value, 3, out, _write_byte(_BACKSLASH, out, at))
        else:
            at = _write_byte(value, out, at)
    return at


@kernel
def _names(text: Bytes, lengths: Ints, out: Bytes) -> int:
    start = at = 0
    for index in range(len(lengths)):
        at = _write_byte(_NEWLINE, out, _write_name(text, start, lengths[index], out, at))
        start += lengths[index]
    return at


@kernel
def _lines(rows: Queries, text: Bytes, clients: Ints, addresses: _Pieces, out: Bytes) -> int:
    at = 0
    for index in range(len(rows)):
        row = rows[index]
        at = _write_byte(_DOT, out, _write_digits(row["time"] // SECOND, 1, out, at))
        at = _write_byte(_TAB, out, _write_digits(row["time"] % SECOND // 1000, 6, out, at))
        at = _write_byte(_TAB, out, _write_piece(addresses, clients[index], out, at))
        at = _write_byte(_TAB, out, _write_name(text, row["start"], row["name_length"], out, at))
        at = _write_byte(_NEWLINE, out, _write_digits(wide(row["type"]), 1, out, at))
    return at


@kernel
def _table(cells: Floats, decimals: Ints, separators: _Pieces, pieces: _Pieces, out: Bytes) -> int:
    at = 0
    for first in range(0, len(cells), len(decimals)):
        for column in range(len(decimals)):
            at = _write_piece(separators, column, out, at)
            cell, places = cells[first + column], decimals[column]
            if places == PIECE:
                at = _write_piece(pieces, int(cell), out, at)
                continue
            whole, part = divmod(int(cell * _POWERS[places] + 0.5), _POWERS[places])
            at = _write_digits(whole, 1, out, at)
            if part:
                at = _write_digits(part, places, out, _write_byte(_DOT, out, at))
        at = _write_piece(separators, len(decimals), out, at)
    return at


def table_lines(
    cells: np.ndarray, decimals: Sequence[int], separators: Sequence[str], pieces: Sequence[str]
) -> memoryview:
    """Rows of numbers, none negative. A separator comes before each, and one more ends the row."""
    longest = max(map(len, pieces)) * decimals.count(PIECE) + sum(map(len, separators))
    out = np.empty(len(cells) * (longest + 21 * len(decimals)), np.uint8)
    texts = _Pieces.of(separators), _Pieces.of(pieces)
    return out[: _table(cells.ravel(), np.array(decimals), *texts, out)].data


def _names_text(names: Sequence[bytes]) -> list[str]:
    text, lengths = np.frombuffer(b"".join(names), np.uint8), np.fromiter(map(len, names), np.int64)
    out = np.empty(4 * len(text) + len(names), np.uint8)
    return out[: _names(text, lengths, out)].tobytes().decode().splitlines()


def name_text(name: bytes) -> str:
    text = ".".join("".join([_BYTE_TEXT[value] for value in label]) for label in labels_of(name))
    return f"\\{name[1]:03}{text[1:]}" if name and _ESCAPED[name[1]] == _IF_FIRST else text


def keys_text(keys: Sequence[bytes]) -> list[str]:
    names = _names_text([b"" if key[0] == CLIENT else key[1:] for key in keys])
    return [
        address_text(key[1:]) if key[0] == CLIENT else name or "."
        for key, name in zip(keys, names, strict=True)
    ]


def key_text(key: bytes) -> str:
    return address_text(key[1:]) if key[0] == CLIENT else name_text(key[1:]) or "."


def query_lines(batch: Batch) -> memoryview:
    """A line for each question: epoch seconds, client, name and type."""
    questions = batch[batch.rows["content"] == QUESTION]
    rows, (distinct, clients) = questions.rows, distinct_addresses(questions, "client")
    addresses = list(map(address_text, distinct))
    out = np.empty(4 * int(rows["name_length"].sum()) + _LONGEST_FIXED_PART * len(rows), np.uint8)
    return out[: _lines(rows, batch.text, clients, _Pieces.of(addresses), out)].data


def time_text(nanoseconds: int, timespec: str = "milliseconds") -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")


def bytes_text(amount: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if amount >= 0.9995 * size:
            return f"{amount / size:,.{2 - (amount >= 10 * size) - (amount >= 100 * size)}f} {unit}"
    return f"{amount:.0f} B"


def duration_text(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{round(seconds / size, 1):g} {unit}"
