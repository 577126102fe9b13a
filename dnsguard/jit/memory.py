"""Arrays that kernels reach quickly."""

from collections.abc import Callable

import numpy as np

_CACHE_LINE, _HUGE_PAGE = 64, 2**21


def aligned(
    count: int, dtype: np.dtype | type, make: Callable[..., np.ndarray] = np.zeros
) -> np.ndarray:
    """On a cache line, or if large on a huge page, which numpy asks for from two pages on."""
    size = count * np.dtype(dtype).itemsize
    unit = _HUGE_PAGE if size > _HUGE_PAGE // 2 else _CACHE_LINE
    space = make(size + -size % unit + unit, np.uint8)
    start = -space.ctypes.data % unit
    return space[start : start + size].view(dtype)
