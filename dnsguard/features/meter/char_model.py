"""The character model, which gives the cost in bits of a label that a key has not seen.

Each symbol, the end mark included, is predicted by a mixture of two sources: the symbol at the same
position in the key's last label at that depth, and the key's symbol frequencies.
"""

import math
from typing import Annotated

import numpy as np

from dnsguard.features.qname import LOWER
from dnsguard.jit import inline
from dnsguard.jit.primitives import byte, prefetch, to_i64

_COMMON = b"abcdefghijklmnopqrstuvwxyz0123456789-_"
_END, _UNCOMMON = len(_COMMON), len(_COMMON) + 1  # All uncommon bytes share one symbol.
_SYMBOL = np.array([_COMMON.index(c) if c in _COMMON else _UNCOMMON for c in LOWER.tolist()])
_UNCOMMON_BITS = math.log2(256 - 26 - len(_COMMON))
_PRIOR = 32 / (_UNCOMMON + 1)
_DEPTHS, _POSITIONS = 4, 32
_MATCH_CONTEXTS, _DECAY = 4, 0.995

CHAR_MODEL = np.dtype(
    [
        ("counts", "u2", _UNCOMMON + 1),
        ("total", "u2"),
        ("match_weights", "f4", _MATCH_CONTEXTS * 2),
        # The last label at each depth, as symbols numbered from 1. A 0 predicts nothing.
        ("last_labels", "u1", _DEPTHS * _POSITIONS),
    ],
    align=True,
)
CharModels = Annotated[np.ndarray, CHAR_MODEL]
_CHAR_MODEL_BYTES = CHAR_MODEL.itemsize


@inline
def prefetch_char_model(char_models: np.ndarray, slot: int) -> None:
    prefetch(char_models, slot, _CHAR_MODEL_BYTES)


@inline
def literal_cost(char_model: np.void, text: np.ndarray, at: int, size: int, depth: int) -> float:
    """Return the bits for the label `text[at : at + size]` and its end mark; update the model.

    Divisions are slow, so the probability is kept as a numerator and a denominator. Those are
    converted to bits every 32 symbols, before they can overflow a float.
    """
    counts, weights, last = (
        char_model["counts"],
        char_model["match_weights"],
        char_model["last_labels"],
    )
    first, total = min(depth, _DEPTHS - 1) * _POSITIONS, to_i64(char_model["total"])
    bits, numerator, denominator, history, uncommon = 0.0, 1.0, 1.0, 3, 0
    hits, misses = float(weights[2 * history]), float(weights[2 * history + 1])
    for position in range(size + 1):
        symbol = _SYMBOL[byte(text, at + position)] if position < size else _END
        share, whole, is_learned = counts[symbol] + _PRIOR, total + 32.0, True
        if position < _POSITIONS:
            if last[first + position]:
                is_match = last[first + position] == symbol + 1
                share, by_match = share * (misses + 1), is_match * (hits + 0.5) * whole
                whole *= hits + misses + 1.5
                if is_match:
                    share += by_match
                    credit = by_match / share
                    hits, misses = _DECAY * hits + credit, _DECAY * misses + (1 - credit)
                    is_learned = credit < 0.5
                else:
                    hits, misses = _DECAY * hits, _DECAY * misses + 1
                next_history = (2 * history + is_match) % _MATCH_CONTEXTS
                if next_history != history:
                    weights[2 * history], weights[2 * history + 1], history = (
                        hits,
                        misses,
                        next_history,
                    )
                    hits, misses = float(weights[2 * history]), float(weights[2 * history + 1])
            last[first + position] = symbol + 1
        elif position % _POSITIONS == 0:
            bits, numerator, denominator = bits + math.log2(denominator / numerator), 1.0, 1.0
        if is_learned:
            total = _count(counts, total, symbol)
        numerator, denominator, uncommon = (
            numerator * share,
            denominator * whole,
            uncommon + (symbol == _UNCOMMON),
        )
    weights[2 * history], weights[2 * history + 1], char_model["total"] = hits, misses, total
    for position in range(size + 1, _POSITIONS):
        if not last[first + position]:  # A label's symbols end at the first 0.
            break
        last[first + position] = 0
    return bits + math.log2(denominator / numerator) + uncommon * _UNCOMMON_BITS


@inline
def _count(counts: np.ndarray, total: int, symbol: int) -> int:
    """Count a symbol, halve all counts if their total reaches 4096, and return the new total."""
    counts[symbol] += 1
    if total + 1 < 2**12:
        return total + 1
    total = 0
    for other in range(len(counts)):
        counts[other] //= 2
        total += to_i64(counts[other])
    return total
