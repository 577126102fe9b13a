"""Counting a query once, though a mirror or a fleet shows it twice, or a resolver passes it on.

Whatever is counted once could be sent twice for nothing, so a copy is excused only for what it
shares with its original. A mirror's copy must be the same in every byte that was read. A
forwarded one keeps its row, and its sender pays for the envelope and for any new capitals.
"""

import secrets
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.ingest.sink import DUPLICATE, FORWARDED_COPY, USED, Tally
from dnsguard.kernels import Bytes, Ints, helper, kernel
from dnsguard.kernels.primitives import byte, fold, load, load_part, prefetch, store, wide
from dnsguard.records import (
    FORWARDED,
    HAS_ID,
    QUESTION,
    RECASED,
    SECOND,
    SEQUENCED,
    UNREAD,
    Batch,
    Checkpoint,
    Queries,
    text_size,
)

MIRROR_DELAY = SECOND // 100
SENSOR_DELAY = SECOND // 2  # Two sensors' clocks differ more, but a client retries later still.
MAX_MIRROR_COPIES = 7  # Any more count again, so that a number of copies cannot carry much.
FORWARD_DELAY = 2 * SECOND
REMEMBERED = 2**14  # Queries, in each of the two tables.
_ONES = 0x0001010101010101

# A table is sets of four entries, the newest first. An entry is a time and a word: a hash, with
# a detail in its low bits.
_ENTRY, _SET, _DETAIL = 16, 64, 0xFFF
_COPY_BITS, _AHEAD = 4, 8

_HASHES = np.dtype(
    [(name, "i8") for name in ("message", "question", "capitals", "client", "server")]
)
_Hashed = Annotated[np.ndarray, _HASHES]


class _Memory(NamedTuple):
    left: int  # The hashes' key. Without it, two queries cannot be made to look alike.
    right: int
    sent: (
        Bytes  # By all of a message. The detail is its sensor, then the copies that have followed.
    )
    asked: Bytes  # By server, name and type. The detail is a hash of the capitals.
    servers: Bytes  # 1 at the hash of each address that has been asked anything.


@helper
def _mix(memory: _Memory, state: int, word: int) -> int:
    return fold(word ^ memory.left, state ^ memory.right)


@helper
def _hash_question(memory: _Memory, row: np.void, text: np.ndarray) -> tuple[int, int]:
    """Of the type and the lower-cased name; and of where its capitals are, 0 if it has none."""
    start, size = row["start"], wide(row["name_length"])
    question, capitals = size << 16 | wide(row["type"]), 0
    for at in range(0, size, 7):
        word = load_part(text, start + at, min(size - at, 7))
        low = word & 0x7F * _ONES
        upper = ((low + 0x3F * _ONES ^ low + 0x25 * _ONES) & ~word) >> 2 & 0x20 * _ONES
        question = _mix(memory, question, word | upper)
        if upper:
            capitals = _mix(memory, capitals ^ at, upper) | 1
    return question, capitals


@helper
def _set_of(table: np.ndarray, key: int) -> int:
    return key >> 8 & len(table) - _SET


@helper
def _find(table: np.ndarray, key: int) -> tuple[int, int]:
    """Where the key's set starts, and its entry or else the oldest. Branches here would be slow."""
    first = _set_of(table, key)
    found = first + _SET - _ENTRY
    for way in range(0, _SET - _ENTRY, _ENTRY):
        found = first + way if (load(table, first + way, 8) ^ key) & ~_DETAIL == 0 else found
    return first, found


@helper
def _is_recent(table: np.ndarray, entry: int, key: int, time: int, lead: int, delay: int) -> bool:
    age = time - load(table, entry + 8, 8)
    return bool(((load(table, entry, 8) ^ key) & ~_DETAIL == 0) & (-lead <= age <= delay))


@helper
def _remember(table: np.ndarray, first: int, replaced: int, word: int, time: int) -> None:
    for way in range(_SET - _ENTRY, 0, -_ENTRY):
        source = first + way - _ENTRY * (first + way <= replaced)
        store(table, first + way, 8, load(table, source, 8))
        store(table, first + way + 8, 8, load(table, source + 8, 8))
    store(table, first, 8, word)
    store(table, first + 8, 8, time)


@helper
def _hash_row(memory: _Memory, row: np.void, text: np.ndarray, hashes: np.void) -> None:
    question, capitals = _hash_question(memory, row, text)
    client = _mix(memory, row["client_head"], row["client_tail"])
    server = _mix(memory, row["server_head"], row["server_tail"])
    numbers = wide(row["id"]) << 24 | wide(row["port"]) << 8 | wide(row["content"])
    rest = _mix(memory, client ^ capitals, wide(row["envelope_length"]) << 40 | numbers)
    size = text_size(row)
    for at in range(wide(row["name_length"]), size, 7):
        rest = _mix(memory, rest, load_part(text, row["start"] + at, min(size - at, 7)))
    hashes["message"] = _mix(memory, question ^ server, rest)
    hashes["question"], hashes["capitals"] = question, capitals
    hashes["client"], hashes["server"] = client, server


@helper
def _is_mirrored(sent: np.ndarray, row: np.void, key: int) -> bool:
    first, entry = _find(sent, key)
    word, sensor = load(sent, entry, 8), wide(row["sensor"]) << _COPY_BITS
    copies = word & (1 << _COPY_BITS) - 1
    is_elsewhere = word & _DETAIL != sensor | copies
    delay = SENSOR_DELAY if is_elsewhere else MIRROR_DELAY
    if (
        _is_recent(sent, entry, key, row["time"], delay, delay)
        and copies < MAX_MIRROR_COPIES
        and (is_elsewhere or not row["flags"] & SEQUENCED)
    ):
        store(sent, entry, 8, word + 1)
        return True
    _remember(sent, first, entry, key & ~_DETAIL | sensor, row["time"])
    return False


@helper
def _is_forwarded(asked: np.ndarray, row: np.void, key: int, capitals: int) -> bool:
    """Whether the row's sender was just asked the same. Each asking excuses one copy."""
    _, entry = _find(asked, key)
    if not _is_recent(asked, entry, key, row["time"], MIRROR_DELAY, FORWARD_DELAY):
        return False
    if capitals and (capitals ^ load(asked, entry, 8)) & _DETAIL:
        row["flags"] |= RECASED
    store(asked, entry, 8, 0)
    return True


@kernel
def _sift(rows: Queries, text: Bytes, hashed: _Hashed, memory: _Memory, counts: Ints) -> int:
    """Mark forwarded copies, move all but mirrored ones to the front, and return how many."""
    for index in range(len(rows)):
        _hash_row(memory, rows[index], text, hashed[index])
    kept, used, servers, asked = 0, 0, memory.servers, memory.asked
    for index in range(len(rows)):
        row, hashes, coming = rows[index], hashed[index], hashed[min(index + _AHEAD, len(rows) - 1)]
        prefetch(memory.sent, _set_of(memory.sent, coming["message"]))
        prefetch(asked, _set_of(asked, coming["question"] ^ coming["server"]))
        is_question, client, server = row["content"] == QUESTION, hashes["client"], hashes["server"]
        if row["flags"] & HAS_ID and _is_mirrored(memory.sent, row, hashes["message"]):
            counts[DUPLICATE] += is_question
            if not row["unread_bytes"]:
                continue
            row["content"] = UNREAD  # Those bytes may differ.
        elif is_question and row["server_tail"] and client != server:
            if byte(servers, client & len(servers) - 1) and _is_forwarded(
                asked, row, hashes["question"] ^ client, hashes["capitals"]
            ):
                row["content"] = FORWARDED
                counts[FORWARDED_COPY] += 1
            store(servers, server & len(servers) - 1, 1, 1)
            key = hashes["question"] ^ server
            first, entry = _find(asked, key)
            _remember(
                asked, first, entry, key & ~_DETAIL | hashes["capitals"] & _DETAIL, row["time"]
            )
        used += row["content"] == QUESTION
        if kept != index:
            rows[kept] = row
        kept += 1
    counts[USED] += used
    return kept


class Copies:
    """A stage for batches in order of time. Other batches of the same rows change nothing."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on = is_on
        sent, asked = (np.zeros(REMEMBERED * _ENTRY, np.uint8) for _ in range(2))
        left, right = secrets.randbits(63), secrets.randbits(63)
        self._memory = _Memory(left, right, sent, asked, np.zeros(2**14, np.uint8))
        self._tally = Tally()

    def arrays(self) -> Checkpoint:
        """All that it remembers, which is only keyed hashes and times."""
        return {f"copies-{name}": np.array(part) for name, part in self._memory._asdict().items()}

    def resume(self, checkpoint: Checkpoint) -> None:
        if "copies-sent" in checkpoint:
            left, right, *tables = (checkpoint[f"copies-{name}"] for name in _Memory._fields)
            self._memory = _Memory(int(left), int(right), *map(np.copy, tables))

    def sift(self, batch: Batch) -> Batch:
        """The batch without mirrored rows, and with forwarded ones marked. It reuses the rows."""
        if not self._is_on:
            return batch
        hashed = np.empty(len(batch), _HASHES)
        kept = _sift(batch.rows, batch.text, hashed, self._memory, self._tally.counts)
        return replace(batch, rows=batch.rows[:kept])

    def recount(self, read: Tally) -> Tally:
        """The readers' tally, with its queries as they were sorted here. No count ever falls."""
        if not self._is_on:
            return read
        counts = read.counts + self._tally.counts
        counts[USED] = self._tally.used
        return Tally(counts)
