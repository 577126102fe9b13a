"""`python -m dnsguard.kernels.compiler MODULE` writes the machine code of a module's kernels."""

import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import lower_builtin, register_jitable, type_callable

from dnsguard.kernels import HELPERS, KERNELS, ROUTINES, parameter_kinds, primitives, target_machine

# Without the runtime there are no reference counts, and the code needs nothing of numba's.
OPTIONS = {"_nrt": False, "boundscheck": True, "error_model": "numpy"}
OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
WORD = ir.IntType(64)


def _primitive(function: Callable[..., Any], result: Any, *parameters: Any) -> Callable[..., Any]:
    """Declare the types of one of `primitives`, and take the function that emits its code."""
    typers = {
        2: lambda first, second: result,
        3: lambda first, second, third: result,
        4: lambda first, second, third, fourth: result,
    }
    type_callable(function)(lambda context: typers[len(parameters)])
    return lower_builtin(function, *parameters)


def _word(context: Any, builder: Any, signature: Any, values: Any, index: int) -> Any:
    return context.cast(builder, values[index], signature.args[index], types.int64)


def _checked_range(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """The pointer and the size for `load` and `store`. LLVM folds a constant size away."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    at, size = (_word(context, builder, signature, values, index) for index in (1, 2))
    last_start = builder.sub(array.nitems, size)
    outside = builder.or_(
        builder.icmp_unsigned(">", at, last_start),  # Unsigned, to refuse a negative index too.
        builder.icmp_signed("<", last_start, WORD(0)),
    )
    with cgutils.if_unlikely(builder, outside):
        context.call_conv.return_user_exc(builder, IndexError)
    return builder.gep(array.data, [at]), size


@_primitive(primitives.load, types.int64, types.Array, types.Integer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, size = _checked_range(context, builder, signature, values)
    word = cgutils.alloca_once_value(builder, WORD(0))
    cgutils.raw_memcpy(builder, word, pointer, size, 1)
    return builder.load(word)


@_primitive(primitives.store, types.none, types.Array, *[types.Integer] * 3)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, size = _checked_range(context, builder, signature, values)
    word = cgutils.alloca_once_value(builder, _word(context, builder, signature, values, 3))
    cgutils.raw_memcpy(builder, pointer, word, size, 1)
    return context.get_dummy_value()


@_primitive(primitives.fold, types.int64, types.Integer, types.Integer)
def _fold(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    wide = ir.IntType(128)
    left, right = (_word(context, builder, signature, values, index) for index in (0, 1))
    product = builder.mul(builder.zext(left, wide), builder.zext(right, wide))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), WORD)


@_primitive(primitives.prefetch, types.none, types.Array, types.Integer)
def _prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    row = builder.gep(array.data, [_word(context, builder, signature, values, 1)])
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    start = builder.bitcast(row, cgutils.voidptr_t)
    size = context.get_abi_sizeof(context.get_data_type(signature.args[0].dtype))
    for offset in range(0, size, 64):
        builder.call(function, [builder.gep(start, [WORD(offset)]), flag(0), flag(3), flag(1)])
    return context.get_dummy_value()


def _numba_type(kind: Any) -> Any:
    if kind is int:
        return types.int64
    if hasattr(kind, "__metadata__"):
        return types.Array(numba.from_dtype(np.dtype(kind.__metadata__[0])), 1, "C")
    return types.BaseTuple.from_types([_numba_type(part) for part in parameter_kinds(kind)], kind)


def _only_translate() -> None:
    """Keep numba from optimising and assembling each helper, and again within each caller.

    Nothing runs in this process, and one pass over the whole takes a third of the time.
    """
    library = codegen.JITCodeLibrary
    library._optimize_functions = library._optimize_final_module = lambda *_: None
    library._finalize_specific = lambda _: None
    codegen.JITCPUCodegen.set_env = lambda *_: None


def machine_code(module: str) -> bytes:
    """An object file that exports each kernel of `module` under its dotted name."""
    importlib.import_module(module)
    _only_translate()
    for function in HELPERS:
        register_jitable(forceinline=True, **OPTIONS)(function)
    for function in ROUTINES:
        register_jitable(**OPTIONS)(function)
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
    sys.stdout.buffer.write(machine_code(sys.argv[1]))
