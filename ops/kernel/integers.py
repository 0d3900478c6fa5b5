"""Vectors of integers: rounding to them, multiplying pairs of int16, and the way back to floats."""

from typing import Any

from llvmlite import ir
from numba import types

from opwright.ops.kernel.native import emit_c_call, intrinsic
from opwright.ops.kernel.simd import VECTOR_BYTES, Vector, emit_lanewise, emit_shuffle

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
# With VNNI, LLVM joins one of these and the addition after it into vpdpwssd.
_PAIR_PRODUCTS = {
    64: "llvm.x86.avx512.pmaddw.d.512",
    32: "llvm.x86.avx2.pmadd.wd",
}
_HAS_PAIR_PRODUCTS = VECTOR_BYTES in _PAIR_PRODUCTS


@intrinsic
def has_pair_products(typing: Any) -> Any:
    """Whether the CPU multiplies pairs of int16 as fast as single floats. It is a constant."""
    return types.boolean(), lambda *_: ir.IntType(1)(_HAS_PAIR_PRODUCTS)


def _emit_rounded(builder: Any, floats: Any, factors: Any) -> Any:
    """Words whose lower halves are `floats * factors` as int16, to the nearest."""
    # Adding this leaves the nearest integer in a float's lowest bits, in any instruction set.
    shifted = emit_lanewise(builder, "fmuladd", floats, factors, floats.type(1.5 * 2**23))
    return builder.bitcast(shifted, ir.VectorType(_INT32, floats.type.count))


@intrinsic
def round_to_int16(typing: Any, vector: Any, factors: Any) -> Any:
    """`vector * factors`, to the nearest. Each lane must fit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.trunc(_emit_rounded(builder, *values), ir.VectorType(_INT16, vector.lanes))

    return Vector(types.int16, vector.lanes)(vector, factors), emit


@intrinsic
def round_to_pairs(typing: Any, first: Any, second: Any, factors: Any) -> Any:
    """Like `round_to_int16` for two vectors. Each int32 lane holds the same lane of both."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        low, high = (_emit_rounded(builder, each, values[2]) for each in values[:2])
        return builder.or_(builder.and_(low, low.type(0xFFFF)), builder.shl(high, high.type(16)))

    return Vector(types.int32, first.lanes)(first, second, factors), emit


@intrinsic
def as_float32(typing: Any, vector: Any) -> Any:
    """Signed integers as floats, and floats as they are."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if vector.element == types.float32:
            return values[0]
        return builder.sitofp(values[0], ir.VectorType(ir.FloatType(), vector.lanes))

    return Vector(types.float32, vector.lanes)(vector), emit


def emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """Each int32 lane holds two int16. Give the dot product of each lane's two pairs."""
    if not _HAS_PAIR_PRODUCTS:
        return left.type(ir.Undefined)  # the caller has asked `has_pair_products`
    lanes = VECTOR_BYTES // 4
    if left.type.count > lanes:
        half = left.type.count // 2
        halves = [
            emit_pair_products(
                builder, *(emit_shuffle(builder, each, each, span) for each in (left, right))
            )
            for span in (range(half), range(half, 2 * half))
        ]
        return emit_shuffle(builder, halves[0], halves[1], range(2 * half))
    pairs = [builder.bitcast(each, ir.VectorType(_INT16, 2 * lanes)) for each in (left, right)]
    return emit_c_call(builder, _PAIR_PRODUCTS[VECTOR_BYTES], left.type, pairs)
