"""The table of keys, domains and clients alike. It has a fixed size, and evicts smallest totals."""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.features.hashing import spread, tag_of
from dnsguard.kernels import Floats, Ints, helper
from dnsguard.kernels.primitives import prefetch
from dnsguard.records import DAY_SECONDS, SECOND

TYPE_CLASSES = 4
KEY = np.dtype(
    [
        ("hash", "i8"),
        ("last_name", "i8"),
        ("last_time", "i8"),  # Of its last charge.
        ("burst_time", "i8"),
        ("day_bytes", "f4"),  # Charged on the day of `last_time`.
        ("burst", "f4"),  # As it was at `burst_time`.
        ("burst_line", "f4"),
        ("baseline_row", "i4"),
        ("first_seconds", "u4"),
        ("kind", "u1"),
        ("last_type_class", "u1"),
        ("case_score", "u1"),
        ("has_sent_envelope", "?"),
        ("case_domains", "i8"),
        ("repeats", "u2", TYPE_CLASSES * 2),
        ("types", "u2", TYPE_CLASSES * 2 * TYPE_CLASSES),
        ("capitals", "u2", 2),
        ("is_speller_ready", "?"),
    ],
    align=True,
)
KeyRows = Annotated[np.ndarray, KEY]
_INDEX = np.dtype([("tag", "i4"), ("slot", "i4")])  # Slots count from 1, so that 0 is empty.
_WAYS = 16
USED_SLOTS, EVICTIONS, LARGEST_EVICTED = range(3)


class Keys(NamedTuple):
    """Slots fill from the front, so memory is touched only as keys arrive."""

    rows: KeyRows
    ways: Annotated[np.ndarray, _INDEX]
    counters: Floats

    @staticmethod
    def empty(size: int) -> "Keys":
        return Keys(np.zeros(size + 1, KEY), np.zeros(size, _INDEX), np.zeros(3))


class Baselines(NamedTuple):
    """What the kernels need of the model, in order of hash."""

    hashes: Ints
    model_rows: Ints


@helper
def _first_way(keys: Keys, key_hash: int) -> int:
    return spread(key_hash) & len(keys.ways) - _WAYS


@helper
def expect_key(keys: Keys, key_hash: int) -> None:
    prefetch(keys.ways, _first_way(keys, key_hash))


@helper
def expect_eviction(keys: Keys, key_hash: int) -> None:
    """In a full table, a new key weighs the totals of all its set. Call it after `expect_key`."""
    first, tag, is_known = _first_way(keys, key_hash), tag_of(key_hash), False
    for way in range(first, first + _WAYS):
        is_known |= keys.ways[way]["tag"] == tag
    if not is_known:
        for way in range(first, first + _WAYS):
            prefetch(keys.rows, keys.ways[way]["slot"])


@helper
def find_key(keys: Keys, key_hash: int) -> int:
    """The key's slot, or 0."""
    first, tag = _first_way(keys, key_hash), tag_of(key_hash)
    for way in range(first, first + _WAYS):
        entry = keys.ways[way]
        if entry["tag"] == tag and keys.rows[entry["slot"]]["hash"] == key_hash:
            return int(entry["slot"])
    return 0


@helper
def bytes_today(key: np.void, now: int) -> float:
    is_today = key["last_time"] >= now - now % (DAY_SECONDS * SECOND)
    return float(key["day_bytes"]) if is_today else 0.0


@helper
def add_key(keys: Keys, key_hash: int, now: int, spared: int) -> int:
    """Give a new key a blank slot, though never the slot `spared`, and return it."""
    first = _first_way(keys, key_hash)
    chosen, smallest = first, np.inf
    for way in range(first, first + _WAYS):
        slot = keys.ways[way]["slot"]
        total = bytes_today(keys.rows[slot], now) if slot else -1.0
        if total < smallest and (slot != spared or not slot):
            chosen, smallest = way, total
    entry = keys.ways[chosen]
    if entry["slot"]:
        keys.counters[EVICTIONS] += 1
        keys.counters[LARGEST_EVICTED] = max(keys.counters[LARGEST_EVICTED], smallest)
    else:
        keys.counters[USED_SLOTS] += 1
        entry["slot"] = int(keys.counters[USED_SLOTS])
    entry["tag"] = tag_of(key_hash)
    keys.rows[entry["slot"]] = keys.rows[0]
    key = keys.rows[entry["slot"]]
    key["hash"], key["first_seconds"] = key_hash, now // SECOND
    return int(entry["slot"])


@helper
def baseline_row(baselines: Baselines, key_hash: int) -> int:
    low, high = 0, len(baselines.hashes)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if baselines.hashes[middle] < key_hash else (low, middle)
    if low < len(baselines.hashes) and baselines.hashes[low] == key_hash:
        return int(baselines.model_rows[low])
    return -1
