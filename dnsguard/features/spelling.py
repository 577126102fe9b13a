"""The cost of spelling out a label that a key has not seen.

Each symbol, the end mark included, is predicted by a mixture: the symbol at the same place in the
key's last label at that depth, and the key's counts of symbols.
"""

import math
from typing import Annotated

import numpy as np

from dnsguard.features.names import LOWER
from dnsguard.kernels import helper
from dnsguard.kernels.primitives import byte

_COMMON = b"abcdefghijklmnopqrstuvwxyz0123456789-_"
_END, _ODD = len(_COMMON), len(_COMMON) + 1  # The odd bytes share one symbol.
_SYMBOL = np.array([_COMMON.index(c) if c in _COMMON else _ODD for c in LOWER.tolist()])
_ODD_BITS = math.log2(256 - 26 - len(_COMMON))
_PRIOR = 32 / (_ODD + 1)
_DEPTHS, _PLACES = 4, 32
_MATCH_CONTEXTS = 4

SPELLER = np.dtype(
    [
        ("counts", "u2", _ODD + 1),
        ("total", "u2"),
        ("match_weights", "f4", _MATCH_CONTEXTS * 2),
        ("last_labels", "u1", _DEPTHS * _PLACES),  # Symbols, counted from 1; 0 predicts nothing.
    ],
    align=True,
)
Spellers = Annotated[np.ndarray, SPELLER]


@helper
def spell(speller: np.void, text: np.ndarray, at: int, size: int, depth: int) -> float:
    """The bits in text[at : at + size] and its end mark."""
    counts, weights, last = speller["counts"], speller["match_weights"], speller["last_labels"]
    first = min(depth, _DEPTHS - 1) * _PLACES
    bits, probability, history = 0.0, 1.0, 3
    for place in range(size + 1):
        symbol = _SYMBOL[byte(text, at + place)] if place < size else _END
        chance = (counts[symbol] + _PRIOR) / (speller["total"] + 32.0)
        learned = 1.0
        if place < _PLACES:
            if last[first + place]:
                is_match, context = last[first + place] == symbol + 1, 2 * history
                trust = (weights[context] + 0.5) / (weights[context] + weights[context + 1] + 1.5)
                chance *= 1 - trust
                if is_match:  # Otherwise the next symbol need not wait for these divisions.
                    chance += trust
                    learned = 1 - trust / chance
                weights[context] = 0.995 * weights[context] + (1 - learned)
                weights[context + 1] = 0.995 * weights[context + 1] + learned
                history = (2 * history + is_match) % _MATCH_CONTEXTS
            last[first + place] = symbol + 1
        if learned > 0.5:
            _count(speller, symbol)
        probability *= chance
        if symbol == _ODD:
            bits += _ODD_BITS
        if probability < 1e-200:
            bits, probability = bits - math.log2(probability), 1.0
    for place in range(size + 1, _PLACES):
        last[first + place] = 0
    return bits - math.log2(probability)


@helper
def _count(speller: np.void, symbol: int) -> None:
    counts = speller["counts"]
    counts[symbol] += 1
    speller["total"] += 1
    if speller["total"] >= 2**12:
        speller["total"] = 0
        for other in range(len(counts)):
            counts[other] //= 2
            speller["total"] += counts[other]
