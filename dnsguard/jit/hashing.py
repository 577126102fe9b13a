"""Keyed 64-bit hashes. Without the secret, an attacker cannot choose names that collide."""

import hashlib
import struct
from typing import NamedTuple

import numpy as np

from dnsguard.jit import inline
from dnsguard.jit.primitives import BLOCK, fold, fold_block, load, load_part

# Each kind of hash has its own initial state, so equal inputs of two kinds hash differently.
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
    """Return the hash state after absorbing one 64-bit word."""
    return fold(word ^ key.left, state ^ key.right)


@inline
def hash_bytes(key: HashKey, state: int, data: np.ndarray, at: int, size: int) -> int:
    """Return the keyed hash of `data[at : at + size]`, continuing from `state`."""
    end = at + size
    state ^= size
    while end - at >= 8:
        state, at = mix(key, state, load(data, at, 8)), at + 8
    return mix(key, state, load_part(data, at, end - at))


@inline
def quick_hash(key: HashKey, state: int, data: np.ndarray, at: int, size: int) -> int:
    """Return a keyed hash of `data[at : at + size]`, faster than `hash_bytes` on whole names.

    The two functions give different values, and the checkpoint's tables are keyed by `hash_bytes`.
    """
    state ^= key.right
    for step in range(0, size, BLOCK):
        state = fold_block(data, at + step, size - step, key.left, state)
    return mix(key, state, size)


@inline
def hash_client(key: HashKey, hi: int, lo: int) -> int:
    """Return the keyed hash of a client address, given as its high and low 64 bits."""
    return mix(key, mix(key, CLIENT_SEED, hi), lo)


@inline
def avalanche(word: int) -> int:
    """Return a hash mixed once more, so that any of its bits can serve as a table index."""
    return fold(word, 0x2545F4914F6CDD1D)
