"""The decorators for per-query code, which numba compiles.

numba is imported when the first kernel is called, so commands that call none start quickly. A
kernel runs without the GIL, checks its bounds, allocates nothing and returns an int. Its
annotations are its signature: `int`, a 1-D array written `Annotated[np.ndarray, dtype]`, or a
NamedTuple of those.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

import numpy as np

Bytes = Annotated[np.ndarray, np.uint8]
Ints = Annotated[np.ndarray, np.int64]
Floats = Annotated[np.ndarray, np.float64]

# With NUMBA_DISABLE_JIT set, kernels run as plain Python, for debuggers, coverage and fuzzers.
INTERPRETED = os.environ.get("NUMBA_DISABLE_JIT", "0") != "0"

KERNELS: list[Callable[..., int]] = []
SUBROUTINES: dict[Callable[..., Any], bool] = {}  # Maps each function to whether it is inlined.

_loading = threading.Lock()
_dispatchers: dict[Callable[..., int], Callable[..., int]] = {}
_Arguments = ParamSpec("_Arguments")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def inline(function: _Function) -> _Function:
    """Mark a function that kernels call, to be compiled and inlined into each caller."""
    SUBROUTINES[function] = True
    return function


def noinline(function: _Function) -> _Function:
    """Mark a function that kernels call, and that is too large or too seldom run to inline."""
    SUBROUTINES[function] = False
    return function


def kernel(function: Callable[_Arguments, int]) -> Callable[_Arguments, int]:
    """Mark a function that Python calls with positional arguments, and that runs compiled."""
    KERNELS.append(function)
    if INTERPRETED:
        return function

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **_: _Arguments.kwargs) -> int:
        return (_dispatchers.get(function) or _load(function))(*map(_writable, arguments))

    return call


def load_all() -> None:
    """Load the kernels of every module imported so far, so that no later call has to wait."""
    for function in [] if INTERPRETED else KERNELS:
        _load(function)


def _load(function: Callable[..., int]) -> Callable[..., int]:
    """Return a kernel's numba dispatcher, loading or compiling the kernel on first use."""
    with _loading:
        if function not in _dispatchers:
            from dnsguard.jit.compiler import load_kernel

            _dispatchers[function] = load_kernel(function)
    return _dispatchers[function]


def _writable(value: Any) -> Any:
    """Copy a read-only array, for which numba would otherwise need a second compiled version."""
    if isinstance(value, tuple):
        return value._make(map(_writable, value))  # type: ignore[attr-defined]
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
