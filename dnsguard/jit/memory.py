"""Allocates arrays that are aligned for fast access by kernels."""

from collections.abc import Callable

import numpy as np

_CACHE_LINE, _HUGE_PAGE = 64, 2**21


def aligned(
    count: int, dtype: np.dtype | type, make: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """Return an array aligned to a cache line, or to a huge page if it exceeds half of one.

    Padding makes a large allocation at least two huge pages long, which is the size from which
    numpy asks the operating system for huge pages.
    """
    size = count * np.dtype(dtype).itemsize
    unit = _HUGE_PAGE if size > _HUGE_PAGE // 2 else _CACHE_LINE
    space = make(size + -size % unit + unit, np.uint8)
    start = -space.ctypes.data % unit
    return space[start : start + size].view(dtype)
