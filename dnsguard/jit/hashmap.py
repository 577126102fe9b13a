"""A fixed map from keys' hashes to numbers, for kernels."""

from typing import NamedTuple

import numpy as np

from dnsguard.jit import Ints, helper
from dnsguard.jit.primitives import pick


class Lookup(NamedTuple):
    hashes: Ints  # Ascending.
    numbers: Ints

    @staticmethod
    def of(hashes: np.ndarray, numbers: np.ndarray) -> "Lookup":
        order = np.argsort(hashes)
        return Lookup(hashes[order], numbers[order])


@helper
def look_up(lookup: Lookup, key_hash: int) -> int:
    """Its number, or -1."""
    low, count = 0, len(lookup.hashes)
    while count > 1:
        half = count // 2
        low, count = pick(lookup.hashes[low + half] <= key_hash, low + half, low), count - half
    return int(lookup.numbers[low]) if count and lookup.hashes[low] == key_hash else -1
