"""Converts a batch's rows to columns that compress well, and back.

Most queries repeat an earlier query's addresses or question, so rows refer to two dictionaries. An
endpoint entry is a client and server address pair. A question entry holds all of a row but its
time, addresses, port, id and sensor. `docs/fleet.md` gives the layout.
"""

import struct
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.batch import ANSWER, FORWARDED, QUERY, Batch, Queries, text_size
from dnsguard.core.names import MAX_LABEL, MAX_NAME
from dnsguard.core.times import SECOND
from dnsguard.jit import Bytes, Ints, inline, kernel
from dnsguard.jit.hashing import HashKey, quick_hash
from dnsguard.jit.primitives import byte, copy_bytes, load, load_part, store, to_i64

MAX_ROWS, MAX_TEXT = 2**14, 2**21
LAST_TIME = 2**33 * SECOND
_MAX_UNREAD = 2**24
# The numbers of rows, endpoint entries, question entries and text bytes; the first timestamp; and
# the unit of the time deltas.
_SIZES = struct.Struct("<4I2q")
_ENDPOINT_BYTES, _PLANES = 32, 16  # The bytes in an endpoint entry, and in an encoded row.
# The key is fixed, because the same rows must always encode to the same bytes.
_KEY = HashKey.from_secret(b"")
_QUESTION = np.dtype(
    [
        *(("non_question_length", "<i4"), ("unread_bytes", "<i4")),
        *((name, "<u2") for name in ("type", "rcode", "answer_bytes")),
        *((name, "u1") for name in ("name_length", "cookie_bytes", "unknown_bytes", "content")),
        *(("flags", "u1"), ("spare", "u1")),
    ]
)
MAX_BYTES = _SIZES.size + MAX_ROWS * (_PLANES + _ENDPOINT_BYTES + _QUESTION.itemsize) + MAX_TEXT


class _Parts(NamedTuple):
    """The sections of an encoded batch."""

    # Byte 0 of every row, then byte 1, and so on. A row is its time delta, its endpoint index, its
    # question index, its port and its id.
    planes: Bytes
    endpoints: Bytes
    questions: Annotated[np.ndarray, _QUESTION]
    text: Bytes


@inline
def _copy_question(source: np.void, target: np.void) -> None:
    target["non_question_length"], target["type"] = source["non_question_length"], source["type"]
    target["unread_bytes"], target["rcode"] = source["unread_bytes"], source["rcode"]
    target["answer_bytes"], target["name_length"] = source["answer_bytes"], source["name_length"]
    target["cookie_bytes"], target["content"] = source["cookie_bytes"], source["content"]
    target["unknown_bytes"], target["flags"] = source["unknown_bytes"], source["flags"]


@inline
def _dictionary_index(data: np.ndarray, start: int, size: int, table: np.ndarray, new: int) -> int:
    """Return the dictionary index of data[start:start + size], adding it as `new` if not found.

    A hash collision evicts the older entry from `table`, so an entry may be listed more than once.
    """
    slot = 4 * (quick_hash(_KEY, 0, data, start, size) >> 8 & len(table) // 4 - 1)
    is_same = table[slot] == size
    for step in range(0, size * is_same, 7):
        part = min(size - step, 7)
        is_same &= load_part(data, start + step, part) == load_part(
            data, table[slot + 1] + step, part
        )
    if not is_same:
        table[slot], table[slot + 1], table[slot + 2] = size, start, new
    return int(table[slot + 2])


@kernel
def _encode(
    rows: Queries, text: Bytes, unit: int, table: Ints, seen: Bytes, parts: _Parts, sizes: Ints
) -> int:
    """Encode rows into `parts`, and put the endpoint, question and text sizes in `sizes`.

    `table` and `seen` are scratch space for the dictionaries' hash tables and keys.
    """
    count, endpoints, questions, used, at = len(rows), 0, 0, 0, 0
    for index in range(count):
        row = rows[index]
        store(seen, at, 8, row["client_hi"])
        store(seen, at + 8, 8, row["client_lo"])
        store(seen, at + 16, 8, row["server_hi"])
        store(seen, at + 24, 8, row["server_lo"])
        pair = _dictionary_index(seen, at, _ENDPOINT_BYTES, table[: len(table) // 2], endpoints)
        if pair == endpoints:
            copy_bytes(seen, at, _ENDPOINT_BYTES, parts.endpoints, endpoints * _ENDPOINT_BYTES)
            endpoints, at = endpoints + 1, at + _ENDPOINT_BYTES

        size, lengths = (
            text_size(row),
            to_i64(row["name_length"]) << 8 | to_i64(row["cookie_bytes"]),
        )
        store(seen, at, 8, to_i64(row["unread_bytes"]) << 32 | to_i64(row["type"]) << 16 | lengths)
        store(seen, at + 8, 4, to_i64(row["rcode"]) << 16 | to_i64(row["answer_bytes"]))
        content_and_flags = to_i64(row["content"]) << 8 | to_i64(row["flags"])
        store(seen, at + 12, 4, to_i64(row["unknown_bytes"]) << 16 | content_and_flags)
        copy_bytes(text, row["start"], size, seen, at + 16)
        question = _dictionary_index(seen, at, 16 + size, table[len(table) // 2 :], questions)
        if question == questions:
            _copy_question(row, parts.questions[question])
            copy_bytes(text, row["start"], size, parts.text, used)
            questions, used, at = questions + 1, used + size, at + 16 + size

        step = (row["time"] - rows[max(index - 1, 0)]["time"]) // unit
        # Indexes count from 1, and 0 means the next new entry: a repeated 0 compresses better than
        # an index that has not occurred before.
        indexes = (pair + 1) * (pair < sizes[0]) | (question + 1) * (question < sizes[1]) << 16
        sizes[0], sizes[1], sizes[2] = endpoints, questions, used
        for plane in range(8):
            store(parts.planes, plane * count + index, 1, step >> 8 * plane)
        for plane in range(4):
            store(parts.planes, (8 + plane) * count + index, 1, indexes >> 8 * plane)
        for plane in range(2):
            store(parts.planes, (12 + plane) * count + index, 1, to_i64(row["port"]) >> 8 * plane)
            store(parts.planes, (14 + plane) * count + index, 1, to_i64(row["id"]) >> 8 * plane)
    return 0


@inline
def _is_valid(question: np.void, text: np.ndarray, start: int) -> bool:
    """Return whether a parser could have produced this entry. Later stages rely on this check."""
    at, end = start, start + to_i64(question["name_length"])
    if question["non_question_length"] < 0 or start + text_size(question) > len(text):
        return False
    while at < end and 0 < byte(text, at) <= MAX_LABEL:
        at += 1 + byte(text, at)
    is_known = question["content"] <= ANSWER and question["content"] != FORWARDED
    is_sized = end - start <= MAX_NAME and 0 <= question["unread_bytes"] <= _MAX_UNREAD
    return bool(at == end and is_known and is_sized)


@inline
def _read_u16(planes: np.ndarray, plane: int, count: int, index: int) -> int:
    """Return one row's 16-bit value from the byte planes `plane` and `plane + 1`."""
    return byte(planes, plane * count + index) | byte(planes, (plane + 1) * count + index) << 8


@kernel
def _decode(parts: _Parts, time: int, unit: int, sensor: int, starts: Ints, rows: Queries) -> int:
    """Decode `parts` into `rows`, and return how many rows were decoded before an invalid one."""
    at = 0
    for index in range(len(parts.questions)):
        if not _is_valid(parts.questions[index], parts.text, at):
            return 0
        starts[index], at = at, at + text_size(parts.questions[index])
    planes, count, max_step = parts.planes, len(rows), LAST_TIME // unit
    endpoints = questions = total = 0
    for index in range(count):
        row, step = rows[index], (_read_u16(planes, 6, count, index) ^ 0x8000) - 0x8000
        for plane in range(4, -1, -2):
            step = step << 16 | _read_u16(planes, plane, count, index)
        pair, question = _read_u16(planes, 8, count, index), _read_u16(planes, 10, count, index)
        endpoints, questions = endpoints + (pair == 0), questions + (question == 0)
        pair, question = (
            (pair if pair else endpoints) - 1,
            (question if question else questions) - 1,
        )
        if (
            not -max_step <= step <= max_step
            or not -time <= step * unit < LAST_TIME - time
            or pair * _ENDPOINT_BYTES >= len(parts.endpoints)
            or question >= len(parts.questions)
        ):
            return index
        _copy_question(parts.questions[question], row)
        time, total, at = time + step * unit, total + text_size(row), pair * _ENDPOINT_BYTES
        if total > MAX_TEXT:
            return index
        row["time"], row["start"], row["sensor"] = time, starts[question], sensor
        row["client_hi"], row["client_lo"] = (
            load(parts.endpoints, at, 8),
            load(parts.endpoints, at + 8, 8),
        )
        row["server_hi"] = load(parts.endpoints, at + 16, 8)
        row["server_lo"] = load(parts.endpoints, at + 24, 8)
        row["port"], row["id"] = (
            _read_u16(planes, 12, count, index),
            _read_u16(planes, 14, count, index),
        )
    return count


def to_columns(batch: Batch) -> list[bytes]:
    """Encode a batch as columns, which differ in content and so compress best separately."""
    rows, count, sizes = batch.rows, len(batch), np.zeros(3, np.int64)
    first, unit = int(rows["time"][0]) if count else 0, int(np.gcd.reduce(np.diff(rows["time"])))
    planes, endpoints, text = (
        np.empty(n, np.uint8) for n in (count * _PLANES, count * _ENDPOINT_BYTES, MAX_TEXT)
    )
    parts = _Parts(planes, endpoints, np.zeros(count, _QUESTION), text)
    table = np.zeros(32 << count.bit_length(), np.int64)
    _encode(rows, batch.text, unit or 1, table, np.empty(MAX_BYTES, np.uint8), parts, sizes)
    questions = parts.questions[: sizes[1]].view(np.uint8).reshape(-1, _QUESTION.itemsize)
    columns = (
        *planes.reshape(_PLANES, count),
        endpoints[: sizes[0] * _ENDPOINT_BYTES],
        questions.T,
        text[: sizes[2]],
    )
    return [_SIZES.pack(count, *sizes, first, unit or 1), *(part.tobytes() for part in columns)]


def from_columns(data: np.ndarray, sensor: int) -> Batch:
    """Decode the concatenated output of `to_columns`. Raise ValueError if the data is invalid."""
    if len(data) < _SIZES.size:
        raise ValueError("it is cut short")
    count, endpoints, questions, text, first, unit = _SIZES.unpack_from(data.data)
    boundaries = np.cumsum(
        [
            _SIZES.size,
            count * _PLANES,
            endpoints * _ENDPOINT_BYTES,
            questions * _QUESTION.itemsize,
            text,
        ]
    )
    if count > MAX_ROWS or boundaries[-1] != len(data) or not 0 <= first < LAST_TIME or unit < 1:
        raise ValueError("its sizes do not fit")
    _, planes, addresses, by_byte, names = np.split(data, boundaries[:-1])
    table = by_byte.reshape(_QUESTION.itemsize, questions).T.copy().reshape(-1).view(_QUESTION)
    parts, rows = _Parts(planes, addresses, table, names), np.empty(count, QUERY)
    if _decode(parts, first, unit, sensor, np.empty(questions, np.int64), rows) < count:
        raise ValueError("a row is impossible")
    return Batch(rows, names)
