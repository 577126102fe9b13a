"""The decorators for per-query code, and the loading of its machine code.

numba compiles each module's kernels once, in a child process. Later runs load the machine code
without importing numba, whose start-up takes longer than a replay of a campus day. A kernel runs
without the GIL, checks its bounds, allocates nothing and returns an int. Its annotations are its
signature: `int`, an array made by `Annotated[np.ndarray, dtype]`, or a NamedTuple of those.
"""

import ctypes
import functools
import logging
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, get_type_hints

import numpy as np

from dnsguard.kernels import cache

Bytes = Annotated[np.ndarray, np.uint8]
Ints = Annotated[np.ndarray, np.int64]
Floats = Annotated[np.ndarray, np.float64]

# numba's own switch: kernels run as plain Python, for debuggers, coverage and fuzzers.
INTERPRETED = os.environ.get("NUMBA_DISABLE_JIT", "0") != "0"

HELPERS: list[Callable[..., Any]] = []
ROUTINES: list[Callable[..., Any]] = []
KERNELS: list[Callable[..., int]] = []

log = logging.getLogger(__name__)
_loading = threading.Lock()
_Arguments = ParamSpec("_Arguments")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def helper(function: _Function) -> _Function:
    """Mark a function that kernels call."""
    HELPERS.append(function)
    return function


def routine(function: _Function) -> _Function:
    """Mark a helper that is too large, or too seldom run, to be copied into each caller."""
    ROUTINES.append(function)
    return function


def kernel(function: Callable[_Arguments, int]) -> Callable[_Arguments, int]:
    """Mark a function that Python calls, with positional arguments, and that runs compiled."""
    KERNELS.append(function)
    if INTERPRETED:
        return function

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **_: _Arguments.kwargs) -> int:
        result, error = ctypes.c_int64(), ctypes.c_void_p()
        words = [ctypes.addressof(result), ctypes.addressof(error)]
        _flatten(function, arguments, words)
        with _loading:
            entry = _entry_point(function.__module__, function.__name__, len(words))
        if entry(*words):
            raise IndexError(f"the kernel {function.__name__} failed a bounds check")
        return result.value

    return call


def load_all() -> None:
    """Load the kernels of every module imported so far, so that no later call has to wait."""
    with _loading:
        for function in [] if INTERPRETED else KERNELS:
            _load(function.__module__)


@functools.cache
def parameter_kinds(function_or_tuple: Any) -> list[Any]:
    """Each is `int`, an array's dtype, or a NamedTuple."""
    hints = get_type_hints(function_or_tuple, include_extras=True)
    kinds = [kind for name, kind in hints.items() if name != "return"]
    return [np.dtype(k.__metadata__[0]) if hasattr(k, "__metadata__") else k for k in kinds]


def _flatten(function_or_tuple: Any, values: tuple[Any, ...], words: list[int]) -> None:
    """Add arguments to `words`, as numba's calling convention has them."""
    for kind, value in zip(parameter_kinds(function_or_tuple), values, strict=True):
        if kind is int:
            words.append(int(value))
        elif isinstance(value, tuple):
            _flatten(kind, value, words)
        elif value.dtype == kind and value.ndim == 1 and value.flags.c_contiguous:
            size, width = len(value), kind.itemsize
            words += 0, 0, size, width, value.ctypes.data, size, width
        else:
            raise TypeError(f"a kernel needs a contiguous 1-D {kind}, not {value.dtype}")


@functools.cache
def _entry_point(module: str, name: str, words: int) -> Callable[..., int]:
    _load(module)
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * words)
    return signature(_engine().get_function_address(f"{module}.{name}"))


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


@functools.cache
def _load(module: str) -> None:
    import llvmlite.binding as llvm

    if not cache.has(module):
        _compile_missing()
    _engine().add_object_file(llvm.ObjectFileRef.from_data(cache.read(module)))
    _engine().finalize_object()


def _compile_missing() -> None:
    """Of all the modules imported so far. The last tend to be the largest, so go first."""
    modules = dict.fromkeys(function.__module__ for function in reversed(KERNELS))
    missing = [module for module in modules if not cache.has(module)]
    log.info("Compiling for this machine. It happens once, and takes up to half a minute.")
    command = [sys.executable, "-P", "-m", "dnsguard.kernels.compiler", *missing]
    made = marshal.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    for module, code in zip(missing, made, strict=True):
        cache.keep(module, code)


def target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, jit=True
    )
