"""Generates the LLVM code for the operations in `primitives`.

The code is not specific to any processor, so LLVM picks the instructions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from dnsguard.jit import primitives
from dnsguard.jit.primitives import BLOCK, MASK_BYTES

_BYTE, _HALF, _WORD = map(ir.IntType, (8, 32, 64))
_BLOCK = ir.VectorType(_BYTE, BLOCK)


@dataclass
class _CallSite:
    """Emits LLVM code at the place where a kernel calls a primitive."""

    context: Any
    builder: Any

    def raise_if(self, is_outside: Any) -> None:
        """Emit code that raises IndexError if `is_outside` is true."""
        with cgutils.if_unlikely(self.builder, is_outside):
            self.context.call_conv.return_user_exc(self.builder, IndexError)

    def length(self, array: Any) -> Any:
        return self.builder.extract_value(array.shape, 0)

    def pointer(self, array: Any, at: Any, size: Any) -> Any:
        """Return a bounds-checked pointer to `array[at : at + size]`.

        For a constant size, the check is one comparison.
        """
        builder, length = self.builder, self.length(array)
        fits = builder.icmp_unsigned("<=", size, length)  # Unsigned, so a negative size fails.
        starts = builder.select(fits, builder.add(builder.sub(length, size), _WORD(1)), _WORD(0))
        self.raise_if(builder.icmp_unsigned(">=", at, starts))
        return builder.gep(array.data, [at])

    def read(self, pointer: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def broadcast(self, value: Any, kind: Any) -> Any:
        """Return a vector of type `kind` with `value` in every element."""
        first = self.builder.insert_element(kind(None), value, _HALF(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_HALF, kind.count)(None))

    def block(self, array: Any, at: Any, size: Any) -> Any:
        """Return the first min(size, BLOCK) bytes at offset `at` as a vector, padded with zeros.

        This takes one vector load, unless fewer than BLOCK bytes remain in the array.
        """
        builder, most = self.builder, _WORD(BLOCK)
        size = builder.select(builder.icmp_signed("<", size, most), size, most)
        pointer, spare = self.pointer(array, at, size), cgutils.alloca_once(builder, _BLOCK)
        is_short = builder.icmp_signed("<", builder.sub(self.length(array), at), most)
        with cgutils.if_unlikely(builder, is_short):
            builder.store(_BLOCK(None), spare)
            cgutils.raw_memcpy(builder, spare, pointer, size, 1)
        source = builder.select(is_short, builder.bitcast(spare, pointer.type), pointer)
        sizes = self.broadcast(builder.trunc(size, _BYTE), _BLOCK)
        is_inside = builder.icmp_signed("<", _BLOCK([*range(BLOCK)]), sizes)
        return builder.select(is_inside, self.read(source, _BLOCK), _BLOCK(None))

    def write(self, block: Any, array: Any, at: Any) -> None:
        pointer = self.builder.bitcast(self.pointer(array, at, _WORD(BLOCK)), _BLOCK.as_pointer())
        self.builder.store(block, pointer, align=1)


def _lowers(primitive: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the decorated function the intrinsic that kernels run in place of a primitive.

    The function gets the call site and the primitive's arguments, with each integer as 64 bits.
    """
    returned = types.int64 if primitive.__annotations__["return"] else types.none

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        """Make compiled calls of `primitive` run the LLVM code that `emit` generates."""

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
            arguments = [
                context.make_array(kind)(context, builder, value)
                if isinstance(kind, types.Array)
                else context.cast(builder, value, kind, types.int64)
                for kind, value in pairs
            ]
            return emit(_CallSite(context, builder), *arguments) or context.get_dummy_value()

        @intrinsic
        def compiled(_: Any, arguments: Any) -> Any:
            return returned(arguments), generate

        @overload(primitive, jit_options={"forceinline": True, "_nrt": False})
        def implementation(*arguments):  # type: ignore[no-untyped-def]
            return lambda *arguments: compiled(arguments)

        return emit

    return register


@_lowers(primitives.load)
def _load(site: _CallSite, data: Any, at: Any, size: Any) -> Any:
    word = cgutils.alloca_once_value(site.builder, _WORD(0))
    cgutils.raw_memcpy(site.builder, word, site.pointer(data, at, size), size, 1)
    return site.builder.load(word)


@_lowers(primitives.store)
def _store(site: _CallSite, data: Any, at: Any, size: Any, word: Any) -> None:
    source = cgutils.alloca_once_value(site.builder, word)
    cgutils.raw_memcpy(site.builder, site.pointer(data, at, size), source, size, 1)


@_lowers(primitives.fold)
def _fold(site: _CallSite, left: Any, right: Any) -> Any:
    builder, wide = site.builder, ir.IntType(128)
    product = builder.mul(builder.zext(left, wide), builder.zext(right, wide))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), _WORD)


@_lowers(primitives.pick)
def _pick(site: _CallSite, condition: Any, if_true: Any, if_false: Any) -> Any:
    builder = site.builder
    picked = builder.select(builder.trunc(condition, ir.IntType(1)), if_true, if_false)
    picked.set_metadata("unpredictable", builder.module.add_metadata([]))
    return picked


@_lowers(primitives.prefetch)
def _prefetch(site: _CallSite, table: Any, row: Any, size: Any) -> None:
    builder = site.builder
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _HALF, _HALF, _HALF])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    start = builder.bitcast(builder.gep(table.data, [row]), cgutils.voidptr_t)
    with cgutils.for_range_slice(builder, _WORD(0), size, _WORD(BLOCK)) as (offset, _):
        builder.call(function, [builder.gep(start, [offset]), _HALF(0), _HALF(3), _HALF(1)])


@_lowers(primitives.copy_block)
def _copy_block(site: _CallSite, source: Any, start: Any, size: Any, target: Any, at: Any) -> None:
    site.write(site.block(source, start, size), target, at)


@_lowers(primitives.lower_block)
def _lower_block(site: _CallSite, source: Any, start: Any, size: Any, target: Any, at: Any) -> None:
    builder, block = site.builder, site.block(source, start, size)
    letters = builder.sub(block, _BLOCK([ord("A")] * BLOCK))
    is_capital = builder.icmp_unsigned("<", letters, _BLOCK([26] * BLOCK))
    lowered = builder.or_(block, _BLOCK([0x20] * BLOCK))
    site.write(builder.select(is_capital, lowered, block), target, at)


@_lowers(primitives.fold_block)
def _fold_block(site: _CallSite, data: Any, at: Any, size: Any, secret: Any, state: Any) -> Any:
    builder = site.builder
    vector = builder.bitcast(site.block(data, at, size), ir.VectorType(_WORD, BLOCK // 8))
    words = [builder.extract_element(vector, _HALF(index)) for index in range(BLOCK // 8)]
    for left, right in zip(words[::2], words[1::2], strict=True):
        state = _fold(site, builder.xor(left, secret), builder.xor(right, state))
    return state


@_lowers(primitives.match_mask)
def _match_mask(site: _CallSite, data: Any, at: Any, size: Any, one: Any, other: Any) -> Any:
    builder, span = site.builder, _WORD(MASK_BYTES)
    block = site.block(data, at, builder.select(builder.icmp_signed("<", size, span), size, span))
    values = (site.broadcast(builder.trunc(value, _BYTE), _BLOCK) for value in (one, other))
    return builder.bitcast(
        builder.or_(*(builder.icmp_signed("==", block, v) for v in values)), _WORD
    )


@_lowers(primitives.lowest_bit)
def _lowest_bit(site: _CallSite, word: Any) -> Any:
    return site.builder.cttz(word, ir.IntType(1)(0))
