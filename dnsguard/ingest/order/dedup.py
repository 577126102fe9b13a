"""Counting a query once, though a mirror or a fleet shows it twice, or a resolver passes it on.

A sender can forge either kind of copy. A mirrored copy is therefore dropped only if it is the same
in every byte that was read. A forwarded copy is only marked: its domain is still charged for it as
a repeat, and the mark spares the resolver from being blamed for its client's query.
"""

import secrets
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.batch import (
    ANSWER,
    FORWARDED,
    HAS_ID,
    QUESTION,
    SEQUENCED,
    UNREAD,
    Batch,
    Queries,
    text_size,
)
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.names import MAX_NAME
from dnsguard.core.times import SECOND
from dnsguard.ingest.stats import DUPLICATE, FORWARDED_COPY, USED, ParseStats
from dnsguard.jit import Bytes, Ints, inline, kernel, noinline
from dnsguard.jit.hashing import HashKey, avalanche, mix, quick_hash
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import BLOCK, lower_case, to_i64
from dnsguard.jit.set_associative import first_way, free_first_way

MIRROR_DELAY = SECOND // 100
SENSOR_DELAY = SECOND // 2  # Two sensors' clocks differ more, but a client retries later still.
MAX_MIRROR_COPIES = 7  # Any more count again, so that a number of copies cannot carry much.
FORWARD_DELAY = 2 * SECOND  # From the original query to the last resolver of a chain.
MAX_FORWARDS = 4  # Without a limit, a loop of forged copies would pass one query on for ever.
_WORTH_NOTING = 5 * FORWARD_DELAY  # With room for rows that are a little out of order.
TABLE_ENTRIES = 2**14  # Queries, in each of the two tables.

# A table is sets of four entries, newest first. A word is a hash, with a detail in its low bits.
_ENTRY = np.dtype([("word", "i8"), ("time", "i8")])
_Table = Annotated[np.ndarray, _ENTRY]
_WAYS, _DETAIL = 4, 0xFFF
_COPY_BITS = 4
_FILTER_SIZE, _SERVERS = 2**12, 2**14


class _Memory(NamedTuple):
    sent: _Table  # By all of a message. The detail is its sensor, then the copies since.
    asked: _Table  # By server, name and type. The detail counts the resolvers passed so far.
    servers: Bytes  # 1 at the hash of each address that has been asked anything.
    busy_until: Ints


@inline
def _hash_message(key: HashKey, row: np.void, text: np.ndarray) -> int:
    numbers = to_i64(row["type"]) << 40 | to_i64(row["id"]) << 24 | to_i64(row["port"]) << 8
    lengths = to_i64(row["non_question_length"]) << 16 | to_i64(row["name_length"]) << 8
    content = QUESTION if row["content"] == FORWARDED else to_i64(row["content"])  # As it came.
    fields = mix(key, _client(key, row) ^ numbers, _server(key, row) ^ lengths ^ content)
    return quick_hash(key, fields, text, row["start"], text_size(row))


@inline
def _hash_question(key: HashKey, row: np.void, text: np.ndarray, lowered: np.ndarray) -> int:
    """Hash the row's type and lower-cased name."""
    size = to_i64(row["name_length"])
    lower_case(text, row["start"], size, lowered)
    return quick_hash(key, mix(key, 0, to_i64(row["type"])), lowered, 0, size)


@inline
def _client(key: HashKey, row: np.void) -> int:
    return mix(key, row["client_hi"], row["client_lo"])


@inline
def _server(key: HashKey, row: np.void) -> int:
    return mix(key, row["server_hi"], row["server_lo"])


@inline
def _set_of(word: int) -> int:
    return first_way(word >> 12, TABLE_ENTRIES, _WAYS)


@inline
def _is_for(entry: np.void, word: int) -> bool:
    return bool((entry["word"] ^ word) & ~_DETAIL == 0)


@inline
def _find(table: np.ndarray, word: int) -> int:
    """The newest entry with the word's hash, or -1."""
    first = _set_of(word)
    for way in range(_WAYS):
        if _is_for(table[first + way], word):
            return first + way
    return -1


@inline
def _remember(table: np.ndarray, word: int, detail: int, time: int) -> None:
    first = _set_of(word)
    free_first_way(table, first, first + _WAYS - 1)
    table[first]["word"], table[first]["time"] = word & ~_DETAIL | detail & _DETAIL, time


@inline
def _is_mirrored(sent: np.ndarray, row: np.void, message: int) -> bool:
    found, sensor = _find(sent, message), to_i64(row["sensor"]) << _COPY_BITS
    if found >= 0:
        entry = sent[found]
        copies = entry["word"] & (1 << _COPY_BITS) - 1
        is_elsewhere = entry["word"] & _DETAIL != sensor | copies
        if (
            abs(row["time"] - entry["time"]) <= (SENSOR_DELAY if is_elsewhere else MIRROR_DELAY)
            and copies < MAX_MIRROR_COPIES
            and (is_elsewhere or not row["flags"] & SEQUENCED)
        ):
            entry["word"] += 1
            return True
    _remember(sent, message, sensor, row["time"])
    return False


@inline
def _take_original(asked: np.ndarray, asking: int, now: int) -> tuple[int, int]:
    """Find the query that a row forwards, and use it up so that it accounts for one copy only.

    Return how often the query has now been forwarded, and when its first client sent it. A row
    that forwards nothing gives 0 and `now`.
    """
    found = _find(asked, asking)
    if found < 0:
        return 0, now
    forwards, first_time = (asked[found]["word"] & _DETAIL) + 1, asked[found]["time"]
    if forwards > MAX_FORWARDS or not -MIRROR_DELAY <= now - first_time <= FORWARD_DELAY:
        return 0, now
    for way in range(found, _set_of(asking) + _WAYS):
        if _is_for(asked[way], asking):
            asked[way]["word"] = 0
    return forwards, first_time


@inline
def _asks_another(row: np.void) -> bool:
    is_own = row["client_lo"] == row["server_lo"] and row["client_hi"] == row["server_hi"]
    is_question = row["content"] == QUESTION or row["content"] == FORWARDED
    return bool(is_question and row["server_lo"] and not is_own)


@inline
def _first_worth_noting(rows: np.ndarray, noted: int, now: int) -> int:
    first = len(rows)
    while first > noted and rows[first - 1]["time"] >= now - _WORTH_NOTING:
        first -= 1
    return first


@noinline
def _note_messages(
    key: HashKey, sent: np.ndarray, rows: np.ndarray, text: np.ndarray, noted: int, now: int
) -> None:
    for index in range(_first_worth_noting(rows, noted, now), len(rows)):
        row = rows[index]
        if row["flags"] & HAS_ID:
            sensor = to_i64(row["sensor"]) << _COPY_BITS
            _remember(sent, _hash_message(key, row, text), sensor, row["time"])


@noinline
def _note_askings(
    key: HashKey,
    asked: np.ndarray,
    lowered: np.ndarray,
    rows: np.ndarray,
    text: np.ndarray,
    noted: int,
    now: int,
) -> None:
    for index in range(_first_worth_noting(rows, noted, now), len(rows)):
        row = rows[index]
        if _asks_another(row):
            question = _hash_question(key, row, text, lowered)
            _remember(asked, question ^ _server(key, row), 0, row["time"])


@inline
def _may_be_mirrored(busy_until: np.ndarray, row: np.void, client: int) -> bool:
    """Whether a recent row may have had its client, port and id: a Bloom filter of times."""
    word = avalanche(
        client ^ to_i64(row["id"]) << 16 ^ to_i64(row["port"]) ^ (row["content"] == ANSWER) << 32
    )
    one, other = word & _FILTER_SIZE - 1, word >> 32 & _FILTER_SIZE - 1
    delay = SENSOR_DELAY if row["sensor"] else MIRROR_DELAY
    was_busy = min(busy_until[one], busy_until[other]) >= row["time"] - delay
    busy_until[one] = max(busy_until[one], row["time"] + delay)
    busy_until[other] = max(busy_until[other], row["time"] + delay)
    return bool(was_busy)


@kernel
def _deduplicate(
    rows: Queries, text: Bytes, key: HashKey, memory: _Memory, lowered: Bytes, counts: Ints
) -> int:
    """Mark forwarded copies, move all but mirrored ones to the front, and return how many.

    Rows go into a table only when one may be a copy, or the batch ends. By then most are too old.
    """
    kept = used = messages_noted = askings_noted = now = 0
    for index in range(len(rows)):
        row = rows[index]
        now, client, server = row["time"], _client(key, row), _server(key, row)
        if row["flags"] & HAS_ID and _may_be_mirrored(memory.busy_until, row, client):
            if messages_noted < kept:
                _note_messages(key, memory.sent, rows[:kept], text, messages_noted, now)
            if _is_mirrored(memory.sent, row, _hash_message(key, row, text)):
                counts[DUPLICATE] += row["content"] == QUESTION
                if not row["unread_bytes"]:
                    messages_noted = kept
                    continue
                row["content"] = UNREAD  # Those bytes may differ.
            messages_noted = kept + 1
        if _asks_another(row):
            if memory.servers[client & _SERVERS - 1] and row["content"] == QUESTION:
                if askings_noted < kept:
                    _note_askings(key, memory.asked, lowered, rows[:kept], text, askings_noted, now)
                question = _hash_question(key, row, text, lowered)
                forwards, first_time = _take_original(memory.asked, question ^ client, now)
                if forwards:
                    row["content"] = FORWARDED
                    counts[FORWARDED_COPY] += 1
                _remember(memory.asked, question ^ server, forwards, first_time)
                askings_noted = kept + 1
            memory.servers[server & _SERVERS - 1] = 1
        used += row["content"] == QUESTION
        if kept != index:
            rows[kept] = row
        kept += 1
    _note_messages(key, memory.sent, rows[:kept], text, messages_noted, now)
    _note_askings(key, memory.asked, lowered, rows[:kept], text, askings_noted, now)
    counts[USED] += used
    return kept


class Deduplicator:
    """A stage for batches in order of time. Other batches of the same rows change nothing."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on = is_on
        sent, asked = (aligned(TABLE_ENTRIES, _ENTRY) for _ in range(2))
        self._memory = _Memory(
            sent, asked, np.zeros(_SERVERS, np.uint8), np.zeros(_FILTER_SIZE, np.int64)
        )
        self._key = HashKey.from_secret(secrets.token_bytes())
        self._stats = ParseStats()

    def checkpoint(self) -> Checkpoint:
        """All that it remembers, which is only keyed hashes and times."""
        parts = self._memory._asdict() | {"key": self._key}
        return {f"copies-{name}": np.array(part) for name, part in parts.items()}

    def resume(self, checkpoint: Checkpoint) -> None:
        if "copies-key" in checkpoint:
            self._key = HashKey(*checkpoint["copies-key"].tolist())
            self._memory = _Memory(*(checkpoint[f"copies-{n}"].copy() for n in _Memory._fields))

    def deduplicate(self, batch: Batch) -> Batch:
        """The batch without mirrored rows, and with forwarded ones marked. It reuses the rows."""
        if not self._is_on:
            return batch
        lowered = np.empty(MAX_NAME + BLOCK, np.uint8)
        kept = _deduplicate(
            batch.rows, batch.text, self._key, self._memory, lowered, self._stats.counts
        )
        return replace(batch, rows=batch.rows[:kept])

    def adjusted_stats(self, read: ParseStats) -> ParseStats:
        """The readers' tally, with its queries as they were sorted here. No count ever falls."""
        if not self._is_on:
            return read
        counts = read.counts + self._stats.counts
        counts[USED] = self._stats.used
        return ParseStats(counts)
