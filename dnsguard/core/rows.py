"""Picking and joining rows of numpy records, and the text that they point to."""

from collections.abc import Sequence

import numpy as np


def rows_at(rows: np.ndarray, which: slice | np.ndarray) -> np.ndarray:
    """Return `rows[which]`, copied as raw bytes, which is several times faster than by field."""
    if isinstance(which, slice):
        return rows[which]
    opaque = rows.view(f"V{rows.itemsize}")
    picked = opaque.compress(which, 0) if which.dtype == bool else opaque.take(which, 0)
    return picked.view(rows.dtype)


def joined_rows(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return `np.concatenate(parts)`, copied as raw bytes, which is faster than by field."""
    return np.concatenate([part.view(f"V{part.itemsize}") for part in parts]).view(parts[0].dtype)


def text_slices(text: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    view = text.data
    pairs = zip(starts.tolist(), lengths.tolist(), strict=True)
    return [bytes(view[start : start + length]) for start, length in pairs]
