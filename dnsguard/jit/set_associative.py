"""What the set-associative tables share. Each is one array, cut into sets of a few ways.

A hash chooses the set, and a full set evicts one of its own entries, so a flood cannot make a table
grow. What is evicted is each table's defence against that flood, so each has a rule of its own:

- The key table evicts the smallest total of the day, so that a leak cannot be pushed out.
- The label tree evicts the least recently used node, and the deduplicator its oldest entry.
- The reassembly table evicts an idle stream before one that holds bytes.
- The counters of evidence keep the heaviest clients and subtrees.
"""

import numpy as np

from dnsguard.jit import inline


@inline
def first_way(mixed_hash: int, size: int, ways: int) -> int:
    """Return where a hash's set starts. The table's size and its ways are powers of two."""
    return mixed_hash & size - ways


@inline
def tag_of(word: int) -> int:
    """Return the half of a hash that an entry keeps, to tell it from the others in its set."""
    return word >> 32


@inline
def free_first_way(table: np.ndarray, first: int, dropped: int) -> None:
    """Move a set's entries back by one way, overwriting the entry at `dropped`."""
    for way in range(dropped, first, -1):
        table[way] = table[way - 1]
