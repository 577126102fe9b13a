"""Keyed 64-bit hashes. Without the secret, an attacker cannot aim two names at one table entry."""

import hashlib
import struct
from typing import NamedTuple

import numpy as np

from dnsguard.jit import inline
from dnsguard.jit.primitives import BLOCK, fold, fold_block, load, load_part

# Where each family of hashes starts, so that no two families share a value.
NAME_SEED, CLIENT_SEED, POOL_SEED, TYPE_SEED, CASE_SEED, NON_QUESTION_SEED = (
    family << 40 for family in range(1, 7)
)


class HashKey(NamedTuple):
    left: int
    right: int

    @staticmethod
    def from_secret(secret: bytes) -> "HashKey":
        digest = hashlib.blake2b(key=secret, person=b"tables", digest_size=16).digest()
        return HashKey(*struct.unpack("<qq", digest))


@inline
def mix(key: HashKey, state: int, word: int) -> int:
    return fold(word ^ key.left, state ^ key.right)


@inline
def hash_bytes(key: HashKey, state: int, data: np.ndarray, at: int, size: int) -> int:
    end = at + size
    state ^= size
    while end - at >= 8:
        state, at = mix(key, state, load(data, at, 8)), at + 8
    return mix(key, state, load_part(data, at, end - at))


@inline
def quick_hash(key: HashKey, state: int, data: np.ndarray, at: int, size: int) -> int:
    """Faster than `hash_bytes` on whole names. The checkpoint's tables are keyed by that one."""
    state ^= key.right
    for step in range(0, size, BLOCK):
        state = fold_block(data, at + step, size - step, key.left, state)
    return mix(key, state, size)


@inline
def hash_client(key: HashKey, hi: int, lo: int) -> int:
    return mix(key, mix(key, CLIENT_SEED, hi), lo)


@inline
def avalanche(word: int) -> int:
    """A hash stirred once more, so that each of its bits will do as a table index."""
    return fold(word, 0x2545F4914F6CDD1D)
