"""Helpers for set-associative tables: arrays that are divided into sets of a few entries (ways).

A hash chooses the set, and a full set evicts one of its own entries, so a flood cannot make a table
grow. The eviction policy is a table's defence against a flood, so each table has its own:

- The key table evicts the smallest total of the day, so that a leak cannot be pushed out.
- The label tree evicts the least recently used node, and the deduplicator its oldest entry.
- The reassembly table evicts an idle stream before one that holds bytes.
- The evidence counters keep the clients and subtrees with the most bytes.
"""

import numpy as np

from dnsguard.jit import inline


@inline
def set_start(mixed_hash: int, size: int, ways: int) -> int:
    """Return the index of the first entry in a hash's set. `size` and `ways` are powers of two."""
    return mixed_hash & size - ways


@inline
def tag_of(word: int) -> int:
    """Return a hash's upper 32 bits, which an entry stores to distinguish it within its set."""
    return word >> 32


@inline
def free_set_start(table: np.ndarray, first: int, dropped: int) -> None:
    """Free a set's first entry by shifting entries up one index, overwriting `table[dropped]`."""
    for way in range(dropped, first, -1):
        table[way] = table[way - 1]
