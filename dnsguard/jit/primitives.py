"""Machine operations that Python lacks. `instructions` gives each its compiled form."""

import struct

import numpy as np

from dnsguard.jit import inline

BLOCK = 64  # Nearly every name fits in one, so a loop over blocks ends where the processor expects.
MASK_BYTES = BLOCK - 1  # A word has a bit for each of so many bytes, beside its sign.


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def _check(data: np.ndarray, at: int, size: int) -> None:
    if at < 0 or size < 0 or at + size > len(data):
        raise IndexError(at)


def load(data: np.ndarray, at: int, size: int) -> int:
    """The little-endian number in `size` bytes: a constant 1, 2, 4 or 8. Only 8 is signed."""
    _check(data, at, size)
    return _signed(int.from_bytes(data[at : at + size].tobytes(), "little"))


def store(data: np.ndarray, at: int, size: int, word: int) -> None:
    """Write the low `size` bytes of `word`, little-endian."""
    _check(data, at, size)
    data[at : at + size] = list((int(word) % 2**64).to_bytes(8, "little")[:size])


def fold(left: int, right: int) -> int:
    """The two halves of a 128-bit product, combined by exclusive or: the step of every hash."""
    product = (int(left) % 2**64) * (int(right) % 2**64)
    return _signed((product >> 64) ^ product)


def pick(condition: bool, if_true: int, if_false: int) -> int:
    """A choice with no branch, for a condition that the processor would often guess wrong."""
    return if_true if condition else if_false


def prefetch(table: np.ndarray, row: int, size: int) -> None:
    """Start to bring a constant `size` of bytes, from a row on, into the processor's cache."""


def _block(data: np.ndarray, at: int, size: int) -> bytes:
    """Up to a block of the `size` bytes, filled up with zeros."""
    _check(data, at, size := min(size, BLOCK))
    return data[at : at + size].tobytes().ljust(BLOCK, b"\0")


def copy_block(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    _check(target, at, BLOCK)
    target[at : at + BLOCK] = list(_block(source, start, size))


def lower_block(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    _check(target, at, BLOCK)
    target[at : at + BLOCK] = list(_block(source, start, size).lower())


def fold_block(data: np.ndarray, at: int, size: int, secret: int, state: int) -> int:
    for left, right in struct.iter_unpack("<qq", _block(data, at, size)):
        state = fold(left ^ int(secret), right ^ int(state))
    return state


def match_mask(data: np.ndarray, at: int, size: int, one: int, other: int) -> int:
    """A bit for each of up to SPAN of the bytes, set if it is either value. Neither may be 0."""
    block = _block(data, at, min(size, MASK_BYTES))
    return sum(1 << place for place, value in enumerate(block) if value in (one, other))


def lowest_bit(word: int) -> int:
    """The place of the lowest that is set, in a word above 0."""
    return (int(word) & -int(word)).bit_length() - 1


@inline
def to_i64(field: int) -> int:
    """An unsigned field as a signed word. numba would unify it with one as a float."""
    return int(np.int64(field))


@inline
def byte(data: np.ndarray, at: int) -> int:
    return load(data, at, 1)


@inline
def load_part(data: np.ndarray, at: int, size: int) -> int:
    """As `load`, for any size up to 7."""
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
    """Copy forwards by words, touching nothing outside either range."""
    if size < 8:
        for step in range(size):
            store(target, at + step, 1, load(source, start + step, 1))
        return
    last = load(source, start + size - 8, 8)
    for step in range(0, size - 8, 8):
        store(target, at + step, 8, load(source, start + step, 8))
    store(target, at + size - 8, 8, last)


@inline
def append_bytes(source: np.ndarray, start: int, size: int, target: np.ndarray, at: int) -> None:
    """A faster copy, which may also write up to a block of zeros after the bytes."""
    for step in range(0, size, BLOCK):
        copy_block(source, start + step, size - step, target, at + step)


@inline
def lower_case(source: np.ndarray, start: int, size: int, target: np.ndarray) -> None:
    """As `append_bytes`, to the start of `target`."""
    for step in range(0, size, BLOCK):
        lower_block(source, start + step, size - step, target, step)
