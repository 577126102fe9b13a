"""A read-only map from key hashes to integers, which kernels search by bisection."""

from typing import NamedTuple

import numpy as np

from dnsguard.jit import Ints, inline
from dnsguard.jit.primitives import pick


class HashMap(NamedTuple):
    hashes: Ints  # Sorted in ascending order.
    numbers: Ints

    @staticmethod
    def from_pairs(hashes: np.ndarray, numbers: np.ndarray) -> "HashMap":
        order = np.argsort(hashes)
        return HashMap(hashes[order], numbers[order])


@inline
def map_get(lookup: HashMap, key_hash: int) -> int:
    """Return the number that is stored for `key_hash`, or -1 if there is none."""
    low, count = 0, len(lookup.hashes)
    while count > 1:
        half = count // 2
        low, count = pick(lookup.hashes[low + half] <= key_hash, low + half, low), count - half
    return int(lookup.numbers[low]) if count and lookup.hashes[low] == key_hash else -1
