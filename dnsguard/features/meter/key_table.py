"""The fixed-size, set-associative table of keys, which holds both domains and clients.

When a set is full, the key that was charged the fewest bytes today is evicted.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.jit import Floats, Ints, inline
from dnsguard.jit.hashing import avalanche
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import pick, prefetch
from dnsguard.jit.set_associative import set_start, tag_of

TYPE_CLASSES = 4
KEY = np.dtype(
    [
        ("hash", "i8"),
        ("last_name", "i8"),
        ("last_time", "i8"),  # The time of the key's last charge.
        ("burst_time", "i8"),
        ("day_bytes", "f4"),  # The bytes charged on the day of `last_time`.
        ("burst", "f4"),  # The burst in bytes, as of `burst_time`.
        ("burst_threshold", "f4"),
        ("baseline_row", "i4"),
        ("first_seconds", "u4"),
        ("kind", "u1"),
        ("last_type_class", "u1"),
        ("case_score", "u1"),
        ("has_sent_non_question", "?"),
        ("case_domains", "i8"),
        ("repeats", "u2", TYPE_CLASSES * 2),
        ("types", "u2", TYPE_CLASSES * 2 * TYPE_CLASSES),
        ("capitals", "u2", 2),
        ("is_char_model_ready", "?"),
    ],
    align=True,
)
KeyRows = Annotated[np.ndarray, KEY]
_LATE_BURST = np.dtype([("hash", "i8"), ("burst_time", "i8"), ("burst", "f4")], align=True)
_INDEX = np.dtype([("tag", "i4"), ("slot", "i4")])  # Slots count from 1, so that 0 is empty.
_WAYS, _HINTS = 16, 2**15
_SET_BYTES, _KEY_BYTES = _WAYS * _INDEX.itemsize, KEY.itemsize
_DAY = DAY_SECONDS * SECOND
_FLOORS_DAY, _LAST_ADDED = range(2)
USED_SLOTS, EVICTIONS, LARGEST_EVICTED = range(3)


class KeyTable(NamedTuple):
    """The arrays of the key table. Slots fill in order, so memory is touched only as needed."""

    rows: KeyRows
    ways: Annotated[np.ndarray, _INDEX]
    counters: Floats
    # For each way, a lower bound on its key's bytes today, so an eviction need not read every row.
    floors: Annotated[np.ndarray, np.float32]
    marks: Ints  # The day that the floors are for, and the way that was filled last.
    hints: Annotated[np.ndarray, np.int32]  # By a hash's low bits, the slot last found for it.
    late_bursts: Annotated[np.ndarray, _LATE_BURST]  # By slot, the burst of a key's backlog.

    @staticmethod
    def empty(size: int) -> "KeyTable":
        rows, ways = aligned(size + 1, KEY), aligned(size, _INDEX)
        floors, hints = aligned(size, np.float32), np.zeros(_HINTS, np.int32)
        late_bursts = np.zeros(size + 1, _LATE_BURST)
        return KeyTable(rows, ways, np.zeros(3), floors, np.zeros(2, np.int64), hints, late_bursts)


@inline
def _set_start(keys: KeyTable, key_hash: int) -> int:
    return set_start(avalanche(key_hash), len(keys.ways), _WAYS)


@inline
def prefetch_key(keys: KeyTable, key_hash: int) -> int:
    """Start to fetch the row that the key most likely has, and return its slot."""
    slot = keys.hints[key_hash & _HINTS - 1]
    prefetch(keys.rows, slot, _KEY_BYTES)
    return int(slot)


@inline
def prefetch_new_key(keys: KeyTable, key_hash: int) -> None:
    """Prefetch the set in which a key would be looked up or added."""
    first = _set_start(keys, key_hash)
    prefetch(keys.ways, first, _SET_BYTES)
    prefetch(keys.floors, first, _SET_BYTES // 2)


@inline
def prefetch_eviction(keys: KeyTable, key_hash: int) -> int:
    """Prefetch the row that a new key would evict, and return its slot.

    Call `prefetch_new_key` for the same key first.
    """
    slot = keys.ways[_lowest_floor(keys, _set_start(keys, key_hash), 0)]["slot"]
    prefetch(keys.rows, slot, _KEY_BYTES)
    return int(slot)


@inline
def find_key(keys: KeyTable, key_hash: int) -> int:
    """Return a key's slot, or 0 if the key is not in the table."""
    hint = key_hash & _HINTS - 1
    if keys.rows[keys.hints[hint]]["hash"] == key_hash:
        return int(keys.hints[hint])
    first, tag = _set_start(keys, key_hash), tag_of(key_hash)
    for way in range(first, first + _WAYS):
        entry = keys.ways[way]
        if entry["tag"] == tag and keys.rows[entry["slot"]]["hash"] == key_hash:
            keys.hints[hint] = entry["slot"]
            return int(entry["slot"])
    return 0


@inline
def bytes_today(key: np.void, midnight: int) -> float:
    return float(key["day_bytes"]) if key["last_time"] >= midnight else 0.0


@inline
def _lowest_floor(keys: KeyTable, first: int, spared: int) -> int:
    """Return the way with the lowest floor in the set at `first`, skipping the slot `spared`."""
    chosen, lowest = first, np.float32(np.inf)
    for way in range(first, first + _WAYS):
        is_lower = (keys.floors[way] < lowest) & (keys.ways[way]["slot"] != spared)
        chosen = pick(is_lower, way, chosen)
        lowest = keys.floors[way] if is_lower else lowest
    return chosen


@inline
def _raise_floor(keys: KeyTable, way: int, midnight: int) -> bool:
    """Set a way's floor to its key's bytes today, and return whether the floor rose."""
    floor = keys.floors[way]
    keys.floors[way] = bytes_today(keys.rows[keys.ways[way]["slot"]], midnight)
    return bool(floor < keys.floors[way])


@inline
def _way_to_take(keys: KeyTable, first: int, midnight: int, spared: int) -> int:
    """Return the set's first empty way, or else the way whose key has the fewest bytes today."""
    if not keys.ways[first + _WAYS - 1]["slot"]:
        while keys.ways[first]["slot"]:
            first += 1
        return first
    if keys.marks[_FLOORS_DAY] != midnight:
        keys.marks[_FLOORS_DAY] = midnight
        for way in range(len(keys.floors)):
            keys.floors[way] = 0
    _raise_floor(keys, keys.marks[_LAST_ADDED], midnight)  # While its row is still in the cache.
    way, is_stale = first, True
    while is_stale:
        way = _lowest_floor(keys, first, spared)
        is_stale = _raise_floor(keys, way, midnight)
    return way


@inline
def add_key(keys: KeyTable, key_hash: int, now: int, spared: int) -> int:
    """Add a key with a blank row, and return its slot. The slot `spared` is never evicted."""
    way = _way_to_take(keys, _set_start(keys, key_hash), now - now % _DAY, spared)
    entry = keys.ways[way]
    if entry["slot"]:
        keys.counters[EVICTIONS] += 1
        keys.counters[LARGEST_EVICTED] = max(keys.counters[LARGEST_EVICTED], keys.floors[way])
    else:
        keys.counters[USED_SLOTS] += 1
        entry["slot"] = int(keys.counters[USED_SLOTS])
    keys.floors[way], keys.marks[_LAST_ADDED] = 0, way
    entry["tag"] = tag_of(key_hash)
    keys.rows[entry["slot"]] = keys.rows[0]
    key = keys.rows[entry["slot"]]
    key["hash"], key["first_seconds"] = key_hash, now // SECOND
    return int(entry["slot"])
