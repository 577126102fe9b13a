"""Counting a query once, though a mirror shows it twice or a resolver passes it on.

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
from dnsguard.kernels.primitives import fold, load_part, wide
from dnsguard.records import (
    ANSWER,
    FORWARDED,
    HAS_ID,
    QUESTION,
    RECASED,
    SECOND,
    SEQUENCED,
    UNREAD,
    Batch,
    Queries,
    text_size,
)

MIRROR_DELAY = SECOND // 100
MAX_MIRROR_COPIES = 7  # Any more count again, so that a number of copies cannot carry much.
FORWARD_DELAY = 2 * SECOND
REMEMBERED = 2**14  # Queries, in each of the two tables.
_WAYS, _ONES = 4, 0x0001010101010101

_SIGHTING = np.dtype([("hash", "i8"), ("time", "i8"), ("detail", "i8")])
_Sightings = Annotated[np.ndarray, _SIGHTING]


class _Memory(NamedTuple):
    left: int  # The hashes' key. Without it, two queries cannot be made to look alike.
    right: int
    sent: _Sightings  # By all of a message. The detail is how many copies have followed.
    asked: _Sightings  # By server, name and type. The detail is a hash of the capitals.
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
            capitals = _mix(memory, capitals ^ at, upper)
    return question, capitals


@helper
def _find(table: np.ndarray, key: int) -> np.void:
    """The key's sighting, or else the oldest of those that it could replace."""
    first = oldest = key >> 8 & len(table) - _WAYS
    for way in range(first, first + _WAYS):
        if table[way]["hash"] == key:
            return table[way]
        oldest = way if table[way]["time"] < table[oldest]["time"] else oldest
    return table[oldest]


@helper
def _is_mirrored(memory: _Memory, row: np.void, text: np.ndarray, key: int) -> bool:
    """`key` is a hash of the row's addresses and question."""
    numbers = wide(row["id"]) << 24 | wide(row["port"]) << 8 | wide(row["content"])
    key = _mix(memory, key, wide(row["envelope_length"]) << 40 | numbers)
    size = text_size(row)
    for at in range(wide(row["name_length"]), size, 7):
        key = _mix(memory, key, load_part(text, row["start"] + at, min(size - at, 7)))
    seen = _find(memory.sent, key)
    is_recent = seen["hash"] == key and abs(row["time"] - seen["time"]) <= MIRROR_DELAY
    if is_recent and seen["detail"] < MAX_MIRROR_COPIES:
        seen["detail"] += 1
        return True
    seen["hash"], seen["time"], seen["detail"] = key, row["time"], 0
    return False


@helper
def _is_forwarded(memory: _Memory, row: np.void, key: int, capitals: int) -> bool:
    """Whether the row's sender was just asked the same. Each asking excuses one copy."""
    seen = _find(memory.asked, key)
    if seen["hash"] != key or not -MIRROR_DELAY <= row["time"] - seen["time"] <= FORWARD_DELAY:
        return False
    seen["hash"] = 0
    if capitals and capitals != seen["detail"]:
        row["flags"] |= RECASED
    return True


@kernel
def _sift(rows: Queries, text: Bytes, memory: _Memory, counts: Ints) -> int:
    """Mark forwarded copies, move all but mirrored ones to the front, and return how many."""
    kept, mask = 0, len(memory.servers) - 1
    for index in range(len(rows)):
        row = rows[index]
        is_question, has_server = (
            row["content"] == QUESTION,
            row["server_head"] | row["server_tail"],
        )
        outcome = USED
        if has_server and (is_question or row["content"] == ANSWER):
            question, capitals = _hash_question(memory, row, text)
            client = _mix(memory, row["client_head"], row["client_tail"])
            server = _mix(memory, row["server_head"], row["server_tail"])
            asked = _mix(memory, question, server)
            if row["flags"] & (HAS_ID | SEQUENCED) == HAS_ID and _is_mirrored(
                memory, row, text, _mix(memory, asked ^ capitals, client)
            ):
                counts[DUPLICATE] += is_question
                if not row["unread_bytes"]:
                    continue
                row["content"], is_question = UNREAD, False  # Those bytes may differ.
            elif is_question and client != server:
                if memory.servers[client >> 8 & mask] and _is_forwarded(
                    memory, row, _mix(memory, question, client), capitals
                ):
                    row["content"], outcome = FORWARDED, FORWARDED_COPY
                memory.servers[server >> 8 & mask] = 1
                seen = _find(memory.asked, asked)
                seen["hash"], seen["time"], seen["detail"] = asked, row["time"], capitals
        counts[outcome] += is_question
        if kept != index:
            rows[kept] = row
        kept += 1
    return kept


class Copies:
    """A stage for batches in order of time. Other batches of the same rows change nothing."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on = is_on
        sent, asked = (np.zeros(REMEMBERED, _SIGHTING) for _ in range(2))
        left, right = secrets.randbits(63), secrets.randbits(63)
        self._memory = _Memory(left, right, sent, asked, np.zeros(2**14, np.uint8))
        self._tally = Tally()

    def sift(self, batch: Batch) -> Batch:
        """The batch without mirrored rows, and with forwarded ones marked. It reuses the rows."""
        if not self._is_on:
            return batch
        kept = _sift(batch.rows, batch.text, self._memory, self._tally.counts)
        return replace(batch, rows=batch.rows[:kept])

    def recount(self, read: Tally) -> Tally:
        """The readers' tally, with its queries as they were sorted here. No count ever falls."""
        if not self._is_on:
            return read
        counts = read.counts + self._tally.counts
        counts[USED] = self._tally.used
        return Tally(counts)
