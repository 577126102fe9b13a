"""`python -m dnsguard.kernels.compiler MODULE...` writes the machine code of each, marshalled."""

import gc
import importlib
import marshal
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core import codegen
from numba.extending import register_jitable

import dnsguard.kernels.instructions  # noqa: F401
from dnsguard.kernels import HELPERS, KERNELS, ROUTINES, parameter_kinds, target_machine

_WORKERS = 2  # Each takes some 300 MB, and keeps the helpers that it has compiled.

# Without the runtime there are no reference counts, and the code needs nothing of numba's.
OPTIONS = {"_nrt": False, "boundscheck": True, "error_model": "numpy"}
OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _numba_type(kind: Any) -> Any:
    if kind is int:
        return types.int64
    if isinstance(kind, np.dtype):
        return types.Array(numba.from_dtype(kind), 1, "C")
    return types.BaseTuple.from_types([_numba_type(part) for part in parameter_kinds(kind)], kind)


def _only_translate() -> None:
    """Keep numba from optimising and assembling each helper, and again within each caller.

    Nothing runs in this process, and one pass over the whole takes a third of the time.
    """
    library = codegen.JITCodeLibrary
    library._optimize_functions = library._optimize_final_module = lambda *_: None
    library._finalize_specific = lambda _: None
    codegen.JITCPUCodegen.set_env = lambda *_: None


def _prepare(modules: list[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    _only_translate()
    for function in HELPERS:
        register_jitable(forceinline=True, **OPTIONS)(function)
    for function in ROUTINES:
        register_jitable(**OPTIONS)(function)
    llvm.set_option("", "-disable-lsr")  # It gives each array a counter, and registers run out.


def _machine_code(module: str) -> bytes:
    """An object file that exports each kernel of `module` under its dotted name."""
    machine, linked = target_machine(), llvm.parse_assembly("")
    for function in (kernel for kernel in KERNELS if kernel.__module__ == module):
        signature = types.int64(*map(_numba_type, parameter_kinds(function)))
        compiled = numba.njit(signature, **OPTIONS)(function)
        code = llvm.parse_assembly(compiled.inspect_llvm(signature.args))
        entry = code.get_function(compiled.overloads[signature.args].fndesc.mangled_name)
        entry.name = f"{module}.{function.__name__}"
        linked.link_in(code)
    for function in linked.functions:
        if not function.is_declaration and not function.name.startswith(module):
            function.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = False  # The loops here are short.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(linked, passes)
    return bytes(machine.emit_object(linked))


if __name__ == "__main__":
    gc.disable()  # The process is short, and makes a great many objects.
    _prepare(sys.argv[1:])
    with ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("fork")) as workers:
        marshal.dump(list(workers.map(_machine_code, sys.argv[1:])), sys.stdout.buffer)
