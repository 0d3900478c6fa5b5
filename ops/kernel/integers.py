"""Vectors of integers: rounding to them, multiplying pairs of int16, and the way back to floats."""

from typing import Any

from llvmlite import ir
from numba import types

from opwright.ops.kernel.native import emit_c_call, intrinsic
from opwright.ops.kernel.simd import VECTOR_BYTES, Vector, emit_shuffle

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


@intrinsic
def round_to_int16(typing: Any, vector: Any) -> Any:
    """To the nearest. Each lane must fit."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Adding and subtracting this rounds in any instruction set, with no call into libm.
        rounder = values[0].type(1.5 * 2**23)
        whole = builder.fsub(builder.fadd(values[0], rounder), rounder)
        wide = builder.fptosi(whole, ir.VectorType(_INT32, vector.lanes))
        return builder.trunc(wide, ir.VectorType(_INT16, vector.lanes))

    return Vector(types.int16, vector.lanes)(vector), emit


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
