"""Machine operations that Python lacks, for use in kernels.

A public function with no decorator is the plain Python version of an operation. `intrinsics` holds
the LLVM code that replaces it in compiled kernels.

A block is BLOCK bytes, which are handled as one vector.
"""

import struct

import numpy as np

from dnsguard.jit import inline

# Nearly every name fits in one block, so the processor predicts when a loop over blocks ends.
BLOCK = 64
MASK_BYTES = BLOCK - 1  # The most bytes that a 64-bit mask covers without using its sign bit.


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _check(data: np.ndarray, at: int, size: int) -> None:
    if at < 0 or size < 0 or at + size > len(data):
        raise IndexError(at)


def load(data: np.ndarray, at: int, size: int) -> int:
    """Return the little-endian integer in the `size` bytes at offset `at`.

    `size` must be a constant 1, 2, 4 or 8. Only an 8-byte integer is signed.
    """
    _check(data, at, size)
    return _signed(int.from_bytes(data[at : at + size].tobytes(), "little"))


def store(data: np.ndarray, at: int, size: int, word: int) -> None:
    """Write the low `size` bytes of `word`, little-endian."""
    _check(data, at, size)
    data[at : at + size] = list((int(word) % 2**64).to_bytes(8, "little")[:size])


def fold(left: int, right: int) -> int:
    """Return the XOR of the two halves of a 128-bit product, the mixing step of every hash."""
    product = (int(left) % 2**64) * (int(right) % 2**64)
    return _signed((product >> 64) ^ product)


def pick(condition: bool, if_true: int, if_false: int) -> int:
    """Select a value without branching, for a condition that the processor often mispredicts."""
    return if_true if condition else if_false


def prefetch(table: np.ndarray, row: int, size: int) -> None:
    """Start loading `size` bytes at `table[row]` into the CPU cache. `size` must be a constant."""


def _block(data: np.ndarray, at: int, size: int) -> bytes:
    """Return the first min(size, BLOCK) bytes at offset `at`, padded with zeros to BLOCK bytes."""
    _check(data, at, size := min(size, BLOCK))
    return data[at : at + size].tobytes().ljust(BLOCK, b"\0")


def copy_block(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    """Copy min(size, BLOCK) bytes to `target[at:]`, padded with zeros to BLOCK bytes."""
    _check(target, at, BLOCK)
    target[at : at + BLOCK] = list(_block(source, start, size))


def lower_block(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    """Copy min(size, BLOCK) bytes to `target[at:]` in ASCII lower case, zero-padded to BLOCK."""
    _check(target, at, BLOCK)
    target[at : at + BLOCK] = list(_block(source, start, size).lower())


def fold_block(data: np.ndarray, at: int, size: int, secret: int, state: int) -> int:
    """Return the hash state after absorbing min(size, BLOCK) bytes, zero-padded to BLOCK bytes."""
    for left, right in struct.iter_unpack("<qq", _block(data, at, size)):
        state = fold(left ^ int(secret), right ^ int(state))
    return state


def match_mask(data: np.ndarray, at: int, size: int, one: int, other: int) -> int:
    """Return a bit mask of the bytes that equal `one` or `other`, neither of which may be 0.

    Bit i stands for `data[at + i]`. Only the first min(size, MASK_BYTES) bytes are compared.
    """
    block = _block(data, at, min(size, MASK_BYTES))
    return sum(1 << place for place, value in enumerate(block) if value in (one, other))


def lowest_bit(word: int) -> int:
    """Return the index of the lowest set bit. `word` must be positive."""
    return (int(word) & -int(word)).bit_length() - 1


@inline
def to_i64(field: int) -> int:
    """Convert an unsigned field to int64. numba turns a mix of uint64 and int64 into a float."""
    return int(np.int64(field))


@inline
def byte(data: np.ndarray, at: int) -> int:
    return load(data, at, 1)


@inline
def load_part(data: np.ndarray, at: int, size: int) -> int:
    """Return the little-endian integer in `size` bytes, where `size` may vary from 0 to 7."""
    if at + 8 <= len(data):
        return load(data, at, 8) & (1 << 8 * size) - 1
    word = 0
    for step in range(size):
        word |= byte(data, at + step) << 8 * step
    return word


@inline
def big_endian_16(data: np.ndarray, at: int) -> int:
    word = load(data, at, 2)
    return (word & 0xFF) << 8 | word >> 8


@inline
def big_endian_32(data: np.ndarray, at: int) -> int:
    return big_endian_16(data, at) << 16 | big_endian_16(data, at + 2)


@inline
def copy_bytes(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    """Copy `size` bytes forwards, a word at a time, touching nothing outside either range."""
    if size < 8:
        for step in range(size):
            store(target, at + step, 1, load(source, start + step, 1))
        return
    last = load(source, start + size - 8, 8)
    for step in range(0, size - 8, 8):
        store(target, at + step, 8, load(source, start + step, 8))
    store(target, at + size - 8, 8, last)


@inline
def copy_padded(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    """Copy `size` bytes in whole blocks, which is faster than `copy_bytes`.

    The last block is padded with zeros, so `target` needs up to BLOCK spare bytes after the copy.
    """
    for step in range(0, size, BLOCK):
        copy_block(source, start + step, size - step, target, at + step)


@inline
def lower_case(source: np.ndarray, start: int, size: int, target: np.ndarray) -> None:
    """Copy `size` bytes in lower case to the start of `target`, zero-padded to whole blocks."""
    for step in range(0, size, BLOCK):
        lower_block(source, start + step, size - step, target, step)
