"""The cost of spelling out a label that a key has not seen.

Each symbol, the end mark included, is predicted by a mixture: the symbol at the same place in the
key's last label at that depth, and the key's counts of symbols.
"""

import math
from typing import Annotated

import numpy as np

from dnsguard.features.qname import LOWER
from dnsguard.jit import inline
from dnsguard.jit.primitives import byte, prefetch, to_i64

_COMMON = b"abcdefghijklmnopqrstuvwxyz0123456789-_"
_END, _ODD = len(_COMMON), len(_COMMON) + 1  # The odd bytes share one symbol.
_SYMBOL = np.array([_COMMON.index(c) if c in _COMMON else _ODD for c in LOWER.tolist()])
_ODD_BITS = math.log2(256 - 26 - len(_COMMON))
_PRIOR = 32 / (_ODD + 1)
_DEPTHS, _PLACES = 4, 32
_MATCH_CONTEXTS, _FADE = 4, 0.995

CHAR_MODEL = np.dtype(
    [
        ("counts", "u2", _ODD + 1),
        ("total", "u2"),
        ("match_weights", "f4", _MATCH_CONTEXTS * 2),
        ("last_labels", "u1", _DEPTHS * _PLACES),  # Symbols, counted from 1; 0 predicts nothing.
    ],
    align=True,
)
CharModels = Annotated[np.ndarray, CHAR_MODEL]
_SPELLER_BYTES = CHAR_MODEL.itemsize


@inline
def prefetch_char_model(char_models: np.ndarray, slot: int) -> None:
    prefetch(char_models, slot, _SPELLER_BYTES)


@inline
def literal_cost(char_model: np.void, text: np.ndarray, at: int, size: int, depth: int) -> float:
    """The bits in text[at : at + size] and its end mark.

    Divisions are slow, so the probability is kept as a fraction. It fits a float for 32 symbols.
    """
    counts, weights, last = (
        char_model["counts"],
        char_model["match_weights"],
        char_model["last_labels"],
    )
    first, total = min(depth, _DEPTHS - 1) * _PLACES, to_i64(char_model["total"])
    bits, above, below, history, odd = 0.0, 1.0, 1.0, 3, 0
    hits, misses = float(weights[2 * history]), float(weights[2 * history + 1])
    for place in range(size + 1):
        symbol = _SYMBOL[byte(text, at + place)] if place < size else _END
        share, whole, is_learned = counts[symbol] + _PRIOR, total + 32.0, True
        if place < _PLACES:
            if last[first + place]:
                is_match = last[first + place] == symbol + 1
                share, by_match = share * (misses + 1), is_match * (hits + 0.5) * whole
                whole *= hits + misses + 1.5
                if is_match:
                    share += by_match
                    credit = by_match / share
                    hits, misses = _FADE * hits + credit, _FADE * misses + (1 - credit)
                    is_learned = credit < 0.5
                else:
                    hits, misses = _FADE * hits, _FADE * misses + 1
                following = (2 * history + is_match) % _MATCH_CONTEXTS
                if following != history:
                    weights[2 * history], weights[2 * history + 1], history = (
                        hits,
                        misses,
                        following,
                    )
                    hits, misses = float(weights[2 * history]), float(weights[2 * history + 1])
            last[first + place] = symbol + 1
        elif place % _PLACES == 0:
            bits, above, below = bits + math.log2(below / above), 1.0, 1.0
        if is_learned:
            total = _count(counts, total, symbol)
        above, below, odd = above * share, below * whole, odd + (symbol == _ODD)
    weights[2 * history], weights[2 * history + 1], char_model["total"] = hits, misses, total
    for place in range(size + 1, _PLACES):
        if not last[first + place]:  # A label's symbols end at the first 0.
            break
        last[first + place] = 0
    return bits + math.log2(below / above) + odd * _ODD_BITS


@inline
def _count(counts: np.ndarray, total: int, symbol: int) -> int:
    """Return the new total."""
    counts[symbol] += 1
    if total + 1 < 2**12:
        return total + 1
    total = 0
    for other in range(len(counts)):
        counts[other] //= 2
        total += to_i64(counts[other])
    return total
