"""Loads kernels from numba's cache, and compiles the kernels that are missing from it.

Child processes do the compiling, because they run in parallel, and because compiling takes hundreds
of megabytes that a daemon would never get back.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, get_type_hints

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

# Importing `intrinsics` registers the compiled form of each primitive with numba.
from dnsguard.jit import KERNELS, SUBROUTINES, cache, intrinsics  # noqa: F401

log = logging.getLogger(__name__)

_WORKERS = 2  # Each worker process takes about 400 MB.
_CHILD = f"from {__name__} import compile_in_workers; compile_in_workers()"

# Kernels allocate nothing, so they do without numba's reference counting, which is slow.
_OPTIONS = {"_nrt": False, "boundscheck": True, "error_model": "numpy"}
_registered: set[Callable[..., Any]] = set()
_attempted: set[Callable[..., int]] = set()  # The kernels that a child was asked to compile.


def load_kernel(function: Callable[..., int]) -> Callable[..., int]:
    """Return a kernel's dispatcher. On a cache miss, compile every imported, uncached kernel."""
    cache.mark_used(folder := cache.folder_of(function))
    if not cache.is_intact(folder) and function not in _attempted:
        with cache.compile_lock():
            cache.delete_unused()
            _compile([k for k in reversed(KERNELS) if not cache.is_intact(cache.folder_of(k))])
    return _dispatcher(function, folder if cache.is_intact(folder) else None)


def _dispatcher(function: Callable[..., int], folder: Path | None) -> Callable[..., int]:
    """Load a kernel from a folder, or compile it into one. With no folder, nothing is cached."""
    for subroutine in SUBROUTINES.keys() - _registered:
        register_jitable(forceinline=SUBROUTINES[subroutine], **_OPTIONS)(subroutine)
        _registered.add(subroutine)
    signature = types.int64(*_parameter_types(function))
    usual_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder or "")
    try:
        return numba.njit(signature, cache=bool(folder), nogil=True, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = usual_folder


def _parameter_types(function_or_tuple: Any) -> list[Any]:
    """Return the numba types of a function's parameters or of a NamedTuple's fields."""
    hints = get_type_hints(function_or_tuple, include_extras=True)
    return [_numba_type(hint) for name, hint in hints.items() if name != "return"]


def _numba_type(hint: Any) -> Any:
    if hint is int:
        return types.int64
    if hasattr(hint, "__metadata__"):
        return types.Array(numba.from_dtype(np.dtype(hint.__metadata__[0])), 1, "C")
    return types.BaseTuple.from_types(_parameter_types(hint), hint)


def _compile(kernels: list[Callable[..., int]]) -> None:
    """Compile the kernels into their cache folders in a child process, and wait for it."""
    if not kernels:
        return
    log.info("Compiling for this machine. It happens once, and takes up to a minute.")
    _attempted.update(kernels)
    tasks = [part for k in kernels for part in (k.__module__, k.__name__, cache.folder_of(k))]
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD, *map(str, tasks)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        # The child must import the same sources. Kernels' loops are too short to vectorize.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_LOOP_VECTORIZE": "0"},
    ) as child:
        _show_progress(child.stdout or (), len(kernels))
    if child.returncode:
        log.warning("Cannot keep the compiled code in %s. It is compiled in memory.", cache.root())


def _show_progress(finished: Iterable[bytes], total: int) -> None:
    """Show a bar on a terminal, and elsewhere a line for each third of a long job."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        finished = track(finished, "Compiling", total, console=Console(stderr=True), transient=True)
    for count, _ in enumerate(finished, 1):
        if not sys.stderr.isatty() and total >= 9 and count in (total // 3, 2 * total // 3):
            log.info("Compiling: %d of %d kernels are done.", count, total)


def compile_in_workers() -> None:
    """Compile kernels in parallel, as the child process's entry point, and print each one's name.

    `sys.argv` holds a module, a function name and a cache folder for each kernel.
    """
    gc.disable()  # Collection would only slow this short-lived process, which makes many objects.
    tasks = list(zip(*(sys.argv[part::3] for part in (1, 2, 3)), strict=True))
    with ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("fork")) as workers:
        for future in as_completed([workers.submit(_compile_one, *task) for task in tasks]):
            if error := future.exception():
                workers.shutdown(cancel_futures=True)
                sys.exit(f"Compiling failed: {error}")
            print(future.result(), flush=True)


def _compile_one(module: str, name: str, folder: str) -> str:
    """Compile one kernel into an emptied cache folder, and return the kernel's name."""
    shutil.rmtree(folder, ignore_errors=True)
    _dispatcher(getattr(importlib.import_module(module), name).__wrapped__, Path(folder))
    cache.write_checksum(Path(folder))
    return name
