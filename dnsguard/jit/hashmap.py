"""A fixed map from keys' hashes to numbers, for kernels."""

from typing import NamedTuple

import numpy as np

from dnsguard.jit import Ints, inline
from dnsguard.jit.primitives import pick


class HashMap(NamedTuple):
    hashes: Ints  # Ascending.
    numbers: Ints

    @staticmethod
    def from_pairs(hashes: np.ndarray, numbers: np.ndarray) -> "HashMap":
        order = np.argsort(hashes)
        return HashMap(hashes[order], numbers[order])


@inline
def map_get(lookup: HashMap, key_hash: int) -> int:
    """Its number, or -1."""
    low, count = 0, len(lookup.hashes)
    while count > 1:
        half = count // 2
        low, count = pick(lookup.hashes[low + half] <= key_hash, low + half, low), count - half
    return int(lookup.numbers[low]) if count and lookup.hashes[low] == key_hash else -1
