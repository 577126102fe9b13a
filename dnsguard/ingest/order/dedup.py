"""Deduplicate queries that a port mirror or several sensors repeat, or that a resolver forwards.

The attacker can forge either kind of copy. A mirrored copy is therefore dropped only if every byte
that was read matches the original. A forwarded copy is only marked: its domain is still charged for
it as a repeat, but the resolver is not blamed for its client's query.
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
from dnsguard.jit.set_associative import free_set_start, set_start

MIRROR_DELAY = SECOND // 100  # The longest gap between copies that one sensor sees.
# The longest gap between copies that different sensors see. It allows for their clocks to differ,
# but is shorter than a client's retry timeout.
SENSOR_DELAY = SECOND // 2
# Further copies are counted again, so that the number of copies cannot carry much data.
MAX_MIRROR_COPIES = 7
# The longest time from a client's query to the last resolver of a forwarding chain.
FORWARD_DELAY = 2 * SECOND
MAX_FORWARDS = 4  # Without a limit, forged copies could forward one query for ever.
# Rows older than this are not inserted into the tables, as no copy can still match them. The
# margin allows for rows that are slightly out of order.
_MAX_INSERT_AGE = 5 * FORWARD_DELAY
TABLE_ENTRIES = 2**14  # The number of queries that each of the two hash tables holds.

# Each table is four-way set-associative, with the newest entry first in its set. An entry's word is
# a hash whose low 12 bits are replaced by a payload.
_ENTRY = np.dtype([("word", "i8"), ("time", "i8")])
_Table = Annotated[np.ndarray, _ENTRY]
_WAYS, _PAYLOAD = 4, 0xFFF
_COPY_BITS = 4
_FILTER_SIZE, _SERVERS = 2**12, 2**14


class _Tables(NamedTuple):
    """What the deduplicator remembers of recent queries. Checkpoints store the field names."""

    sent: _Table  # Keyed by the whole message. The payload is the sensor and a count of copies.
    asked: _Table  # Keyed by server, name and type. The payload counts the forwards so far.
    servers: Bytes  # 1 at the hash of each address that has received a query.
    busy_until: Ints  # The Bloom filter of `_may_be_mirrored`.


@inline
def _hash_message(key: HashKey, row: np.void, text: np.ndarray) -> int:
    """Hash the row's addresses, port and id, and all the bytes of its message that were kept."""
    numbers = to_i64(row["type"]) << 40 | to_i64(row["id"]) << 24 | to_i64(row["port"]) << 8
    lengths = to_i64(row["non_question_length"]) << 16 | to_i64(row["name_length"]) << 8
    # A row hashes the same before and after it is marked as forwarded.
    content = QUESTION if row["content"] == FORWARDED else to_i64(row["content"])
    fields = mix(key, _hash_client(key, row) ^ numbers, _hash_server(key, row) ^ lengths ^ content)
    return quick_hash(key, fields, text, row["start"], text_size(row))


@inline
def _hash_question(key: HashKey, row: np.void, text: np.ndarray, lowered: np.ndarray) -> int:
    """Hash the row's type and lower-cased name."""
    size = to_i64(row["name_length"])
    lower_case(text, row["start"], size, lowered)
    return quick_hash(key, mix(key, 0, to_i64(row["type"])), lowered, 0, size)


@inline
def _hash_client(key: HashKey, row: np.void) -> int:
    return mix(key, row["client_hi"], row["client_lo"])


@inline
def _hash_server(key: HashKey, row: np.void) -> int:
    return mix(key, row["server_hi"], row["server_lo"])


@inline
def _set_start(word: int) -> int:
    """Return the index of the first entry in the set to which a hash belongs."""
    return set_start(word >> 12, TABLE_ENTRIES, _WAYS)


@inline
def _matches(entry: np.void, word: int) -> bool:
    """Return whether an entry holds the hash in `word`, whatever its payload."""
    return bool((entry["word"] ^ word) & ~_PAYLOAD == 0)


@inline
def _find(table: np.ndarray, word: int) -> int:
    """Return the index of the newest entry with the hash in `word`, or -1."""
    first = _set_start(word)
    for way in range(_WAYS):
        if _matches(table[first + way], word):
            return first + way
    return -1


@inline
def _insert(table: np.ndarray, word: int, payload: int, time: int) -> None:
    """Insert a hash with its payload and time, evicting the oldest entry of its set."""
    first = _set_start(word)
    free_set_start(table, first, first + _WAYS - 1)
    table[first]["word"], table[first]["time"] = word & ~_PAYLOAD | payload & _PAYLOAD, time


@inline
def _is_mirrored(sent: np.ndarray, row: np.void, message: int) -> bool:
    """Return whether the row is a mirrored copy. Count the copy, or else insert the message."""
    found, sensor = _find(sent, message), to_i64(row["sensor"]) << _COPY_BITS
    if found >= 0:
        entry = sent[found]
        copies = entry["word"] & (1 << _COPY_BITS) - 1
        is_other_sensor = entry["word"] & _PAYLOAD != sensor | copies
        if (
            abs(row["time"] - entry["time"]) <= (SENSOR_DELAY if is_other_sensor else MIRROR_DELAY)
            and copies < MAX_MIRROR_COPIES
            and (is_other_sensor or not row["flags"] & SEQUENCED)
        ):
            entry["word"] += 1
            return True
    _insert(sent, message, sensor, row["time"])
    return False


@inline
def _take_original(asked: np.ndarray, question_hash: int, now: int) -> tuple[int, int]:
    """Find the query that a row forwards, and remove it so that it explains only one copy.

    Return how many times the query has now been forwarded, and when its first client sent it. For a
    row that forwards nothing, return 0 and `now`.
    """
    found = _find(asked, question_hash)
    if found < 0:
        return 0, now
    forwards, first_time = (asked[found]["word"] & _PAYLOAD) + 1, asked[found]["time"]
    if forwards > MAX_FORWARDS or not -MIRROR_DELAY <= now - first_time <= FORWARD_DELAY:
        return 0, now
    for way in range(found, _set_start(question_hash) + _WAYS):
        if _matches(asked[way], question_hash):
            asked[way]["word"] = 0
    return forwards, first_time


@inline
def _is_forwardable(row: np.void) -> bool:
    """Return whether the row is a question whose server is known and is not its client."""
    is_to_itself = row["client_lo"] == row["server_lo"] and row["client_hi"] == row["server_hi"]
    is_question = row["content"] == QUESTION or row["content"] == FORWARDED
    return bool(is_question and row["server_lo"] and not is_to_itself)


@inline
def _first_recent_row(rows: np.ndarray, inserted: int, now: int) -> int:
    """Return where the final run of recent rows starts, but no earlier than `inserted`."""
    first = len(rows)
    while first > inserted and rows[first - 1]["time"] >= now - _MAX_INSERT_AGE:
        first -= 1
    return first


@noinline
def _insert_messages(
    key: HashKey, sent: np.ndarray, rows: np.ndarray, text: np.ndarray, inserted: int, now: int
) -> None:
    """Add the recent rows from index `inserted` onwards to the table of sent messages."""
    for index in range(_first_recent_row(rows, inserted, now), len(rows)):
        row = rows[index]
        if row["flags"] & HAS_ID:
            sensor = to_i64(row["sensor"]) << _COPY_BITS
            _insert(sent, _hash_message(key, row, text), sensor, row["time"])


@noinline
def _insert_questions(
    key: HashKey,
    asked: np.ndarray,
    lowered: np.ndarray,
    rows: np.ndarray,
    text: np.ndarray,
    inserted: int,
    now: int,
) -> None:
    """Add the recent rows from index `inserted` onwards to the table of asked questions."""
    for index in range(_first_recent_row(rows, inserted, now), len(rows)):
        row = rows[index]
        if _is_forwardable(row):
            question = _hash_question(key, row, text, lowered)
            _insert(asked, question ^ _hash_server(key, row), 0, row["time"])


@inline
def _may_be_mirrored(busy_until: np.ndarray, row: np.void, client: int) -> bool:
    """Return whether a recent row may have had this row's client, port and id, and add this row.

    `busy_until` is a Bloom filter whose cells hold expiry times instead of bits.
    """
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
    rows: Queries, text: Bytes, key: HashKey, tables: _Tables, lowered: Bytes, counts: Ints
) -> int:
    """Drop mirrored copies in place, mark forwarded copies, and return how many rows remain.

    For speed, rows are inserted into the tables only when a possible copy appears or the batch
    ends. By then most rows are too old to need inserting.
    """
    kept = used = messages_inserted = questions_inserted = now = 0
    for index in range(len(rows)):
        row = rows[index]
        now, client, server = row["time"], _hash_client(key, row), _hash_server(key, row)
        if row["flags"] & HAS_ID and _may_be_mirrored(tables.busy_until, row, client):
            if messages_inserted < kept:
                _insert_messages(key, tables.sent, rows[:kept], text, messages_inserted, now)
            if _is_mirrored(tables.sent, row, _hash_message(key, row, text)):
                counts[DUPLICATE] += row["content"] == QUESTION
                if not row["unread_bytes"]:
                    messages_inserted = kept
                    continue
                row["content"] = UNREAD  # The unread bytes may differ, so they are still charged.
            messages_inserted = kept + 1
        if _is_forwardable(row):
            if tables.servers[client & _SERVERS - 1] and row["content"] == QUESTION:
                if questions_inserted < kept:
                    _insert_questions(
                        key, tables.asked, lowered, rows[:kept], text, questions_inserted, now
                    )
                question = _hash_question(key, row, text, lowered)
                forwards, first_time = _take_original(tables.asked, question ^ client, now)
                if forwards:
                    row["content"] = FORWARDED
                    counts[FORWARDED_COPY] += 1
                _insert(tables.asked, question ^ server, forwards, first_time)
                questions_inserted = kept + 1
            tables.servers[server & _SERVERS - 1] = 1
        used += row["content"] == QUESTION
        if kept != index:
            rows[kept] = row
        kept += 1
    _insert_messages(key, tables.sent, rows[:kept], text, messages_inserted, now)
    _insert_questions(key, tables.asked, lowered, rows[:kept], text, questions_inserted, now)
    counts[USED] += used
    return kept


class Deduplicator:
    """Removes duplicates from time-ordered batches. Batch boundaries do not affect the result."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on = is_on
        sent, asked = (aligned(TABLE_ENTRIES, _ENTRY) for _ in range(2))
        self._tables = _Tables(
            sent, asked, np.zeros(_SERVERS, np.uint8), np.zeros(_FILTER_SIZE, np.int64)
        )
        self._key = HashKey.from_secret(secrets.token_bytes())
        self._stats = ParseStats()

    def checkpoint(self) -> Checkpoint:
        """Return the deduplicator's state, which holds only keyed hashes, their key and times."""
        parts = self._tables._asdict() | {"key": self._key}
        return {f"copies-{name}": np.array(part) for name, part in parts.items()}

    def resume(self, checkpoint: Checkpoint) -> None:
        if "copies-key" in checkpoint:
            self._key = HashKey(*checkpoint["copies-key"].tolist())
            self._tables = _Tables(*(checkpoint[f"copies-{n}"].copy() for n in _Tables._fields))

    def deduplicate(self, batch: Batch) -> Batch:
        """Return the batch with mirrored rows dropped and forwarded rows marked, in place."""
        if not self._is_on:
            return batch
        lowered = np.empty(MAX_NAME + BLOCK, np.uint8)
        kept = _deduplicate(
            batch.rows, batch.text, self._key, self._tables, lowered, self._stats.counts
        )
        return replace(batch, rows=batch.rows[:kept])

    def adjusted_stats(self, read: ParseStats) -> ParseStats:
        """Return the readers' counts, with the copies moved from used to duplicate or forwarded.

        A query counts as used only after deduplication, so that no count ever decreases.
        """
        if not self._is_on:
            return read
        counts = read.counts + self._stats.counts
        counts[USED] = self._stats.used
        return ParseStats(counts)
