"""A batch's rows as columns that compress well, and back. `docs/fleet.md` gives the layout.

Most queries repeat another's addresses or its question, so each of those is listed once.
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
_SIZES = struct.Struct("<4I2q")  # Rows, ends, shapes, text; the first time, and the unit of time.
_ENDS, _PLANES = 32, 16
_KEY = HashKey.from_secret(b"")  # No secret: the same rows must give the same bytes.
_SHAPE = np.dtype(
    [
        *(("non_question_length", "<i4"), ("unread_bytes", "<i4")),
        *((name, "<u2") for name in ("type", "rcode", "answer_bytes")),
        *((name, "u1") for name in ("name_length", "cookie_bytes", "unknown_bytes", "content")),
        *(("flags", "u1"), ("spare", "u1")),
    ]
)
MAX_BYTES = _SIZES.size + MAX_ROWS * (_PLANES + _ENDS + _SHAPE.itemsize) + MAX_TEXT


class _Parts(NamedTuple):
    planes: Bytes  # Byte 0 of every row, then byte 1: time step, ends, shape, port and id.
    ends: Bytes
    shapes: Annotated[np.ndarray, _SHAPE]
    text: Bytes


@inline
def _copy_shape(source: np.void, target: np.void) -> None:
    target["non_question_length"], target["type"] = source["non_question_length"], source["type"]
    target["unread_bytes"], target["rcode"] = source["unread_bytes"], source["rcode"]
    target["answer_bytes"], target["name_length"] = source["answer_bytes"], source["name_length"]
    target["cookie_bytes"], target["content"] = source["cookie_bytes"], source["content"]
    target["unknown_bytes"], target["flags"] = source["unknown_bytes"], source["flags"]


@inline
def _number(data: np.ndarray, start: int, size: int, table: np.ndarray, new: int) -> int:
    """The number of an earlier entry with the same bytes as this one, or else `new`."""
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
def _split(
    rows: Queries, text: Bytes, unit: int, table: Ints, seen: Bytes, parts: _Parts, sizes: Ints
) -> int:
    """`seen` is room for the entries as they are compared. Put the counts in `sizes`."""
    count, ends, shapes, used, at = len(rows), 0, 0, 0, 0
    for index in range(count):
        row = rows[index]
        store(seen, at, 8, row["client_hi"])
        store(seen, at + 8, 8, row["client_lo"])
        store(seen, at + 16, 8, row["server_hi"])
        store(seen, at + 24, 8, row["server_lo"])
        pair = _number(seen, at, _ENDS, table[: len(table) // 2], ends)
        if pair == ends:
            copy_bytes(seen, at, _ENDS, parts.ends, ends * _ENDS)
            ends, at = ends + 1, at + _ENDS

        size, small = text_size(row), to_i64(row["name_length"]) << 8 | to_i64(row["cookie_bytes"])
        store(seen, at, 8, to_i64(row["unread_bytes"]) << 32 | to_i64(row["type"]) << 16 | small)
        store(seen, at + 8, 4, to_i64(row["rcode"]) << 16 | to_i64(row["answer_bytes"]))
        marks = to_i64(row["content"]) << 8 | to_i64(row["flags"])
        store(seen, at + 12, 4, to_i64(row["unknown_bytes"]) << 16 | marks)
        copy_bytes(text, row["start"], size, seen, at + 16)
        shape = _number(seen, at, 16 + size, table[len(table) // 2 :], shapes)
        if shape == shapes:
            _copy_shape(row, parts.shapes[shape])
            copy_bytes(text, row["start"], size, parts.text, used)
            shapes, used, at = shapes + 1, used + size, at + 16 + size

        step = (row["time"] - rows[max(index - 1, 0)]["time"]) // unit
        # 0 stands for the next new entry, which would otherwise never repeat.
        numbers = (pair + 1) * (pair < sizes[0]) | (shape + 1) * (shape < sizes[1]) << 16
        sizes[0], sizes[1], sizes[2] = ends, shapes, used
        for plane in range(8):
            store(parts.planes, plane * count + index, 1, step >> 8 * plane)
        for plane in range(4):
            store(parts.planes, (8 + plane) * count + index, 1, numbers >> 8 * plane)
        for plane in range(2):
            store(parts.planes, (12 + plane) * count + index, 1, to_i64(row["port"]) >> 8 * plane)
            store(parts.planes, (14 + plane) * count + index, 1, to_i64(row["id"]) >> 8 * plane)
    return 0


@inline
def _is_sound(shape: np.void, text: np.ndarray, start: int) -> bool:
    """Whether a parser could have made it. Later stages rely on that."""
    at, end = start, start + to_i64(shape["name_length"])
    if shape["non_question_length"] < 0 or start + text_size(shape) > len(text):
        return False
    while at < end and 0 < byte(text, at) <= MAX_LABEL:
        at += 1 + byte(text, at)
    is_known = shape["content"] <= ANSWER and shape["content"] != FORWARDED
    is_sized = end - start <= MAX_NAME and 0 <= shape["unread_bytes"] <= _MAX_UNREAD
    return bool(at == end and is_known and is_sized)


@inline
def _short(planes: np.ndarray, plane: int, count: int, index: int) -> int:
    return byte(planes, plane * count + index) | byte(planes, (plane + 1) * count + index) << 8


@kernel
def _join(parts: _Parts, time: int, unit: int, sensor: int, starts: Ints, rows: Queries) -> int:
    """Fill the rows, and return how many are sound."""
    at = 0
    for index in range(len(parts.shapes)):
        if not _is_sound(parts.shapes[index], parts.text, at):
            return 0
        starts[index], at = at, at + text_size(parts.shapes[index])
    planes, count, most_step = parts.planes, len(rows), LAST_TIME // unit
    ends = shapes = total = 0
    for index in range(count):
        row, step = rows[index], (_short(planes, 6, count, index) ^ 0x8000) - 0x8000
        for plane in range(4, -1, -2):
            step = step << 16 | _short(planes, plane, count, index)
        pair, shape = _short(planes, 8, count, index), _short(planes, 10, count, index)
        ends, shapes = ends + (pair == 0), shapes + (shape == 0)
        pair, shape = (pair if pair else ends) - 1, (shape if shape else shapes) - 1
        if (
            not -most_step <= step <= most_step
            or not -time <= step * unit < LAST_TIME - time
            or pair * _ENDS >= len(parts.ends)
            or shape >= len(parts.shapes)
        ):
            return index
        _copy_shape(parts.shapes[shape], row)
        time, total, at = time + step * unit, total + text_size(row), pair * _ENDS
        if total > MAX_TEXT:
            return index
        row["time"], row["start"], row["sensor"] = time, starts[shape], sensor
        row["client_hi"], row["client_lo"] = (
            load(parts.ends, at, 8),
            load(parts.ends, at + 8, 8),
        )
        row["server_hi"] = load(parts.ends, at + 16, 8)
        row["server_lo"] = load(parts.ends, at + 24, 8)
        row["port"], row["id"] = _short(planes, 12, count, index), _short(planes, 14, count, index)
    return count


def to_columns(batch: Batch) -> list[bytes]:
    """Stretches that differ in kind, so are best compressed each by itself."""
    rows, count, sizes = batch.rows, len(batch), np.zeros(3, np.int64)
    first, unit = int(rows["time"][0]) if count else 0, int(np.gcd.reduce(np.diff(rows["time"])))
    planes, ends, text = (np.empty(n, np.uint8) for n in (count * _PLANES, count * _ENDS, MAX_TEXT))
    parts = _Parts(planes, ends, np.zeros(count, _SHAPE), text)
    table = np.zeros(32 << count.bit_length(), np.int64)
    _split(rows, batch.text, unit or 1, table, np.empty(MAX_BYTES, np.uint8), parts, sizes)
    shapes = parts.shapes[: sizes[1]].view(np.uint8).reshape(-1, _SHAPE.itemsize)
    stretches = (
        *planes.reshape(_PLANES, count),
        ends[: sizes[0] * _ENDS],
        shapes.T,
        text[: sizes[2]],
    )
    return [_SIZES.pack(count, *sizes, first, unit or 1), *(part.tobytes() for part in stretches)]


def from_columns(data: np.ndarray, sensor: int) -> Batch:
    """Raise ValueError for anything that `to_columns` could not have made."""
    if len(data) < _SIZES.size:
        raise ValueError("it is cut short")
    count, ends, shapes, text, first, unit = _SIZES.unpack_from(data.data)
    cuts = np.cumsum([_SIZES.size, count * _PLANES, ends * _ENDS, shapes * _SHAPE.itemsize, text])
    if count > MAX_ROWS or cuts[-1] != len(data) or not 0 <= first < LAST_TIME or unit < 1:
        raise ValueError("its sizes do not fit")
    _, planes, addresses, by_byte, names = np.split(data, cuts[:-1])
    table = by_byte.reshape(_SHAPE.itemsize, shapes).T.copy().reshape(-1).view(_SHAPE)
    parts, rows = _Parts(planes, addresses, table, names), np.empty(count, QUERY)
    if _join(parts, first, unit, sensor, np.empty(shapes, np.int64), rows) < count:
        raise ValueError("a row is impossible")
    return Batch(rows, names)
