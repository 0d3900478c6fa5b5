"""Vectors of integers: rounding to them, dot products of int16 and of bytes, and the way back."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from opwright.ops.kernel.native import emit_c_call, intrinsic
from opwright.ops.kernel.simd import VECTOR_BYTES, Vector, emit_lanewise, emit_shuffle
from opwright.ops.machine.machines import tuned_for

_INT16, _INT32 = ir.IntType(16), ir.IntType(32)
_LANES = VECTOR_BYTES // 4
_FEATURES = frozenset(tuned_for().features.split(","))
# With VNNI, LLVM joins one of these and the addition after it into vpdpwssd.
_PAIR_PRODUCTS = {
    64: "llvm.x86.avx512.pmaddw.d.512",
    32: "llvm.x86.avx2.pmadd.wd",
}
_HAS_PAIR_PRODUCTS = VECTOR_BYTES in _PAIR_PRODUCTS
_VNNI_FEATURES = {64: {"+avx512vnni"}, 32: {"+avxvnni"}, 16: set()}
HAS_BYTE_PRODUCTS = bool(_VNNI_FEATURES[VECTOR_BYTES] & _FEATURES)
"""Whether `add_byte_products` is one instruction for each register."""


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


def _emit_by_register(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply `emit`, which takes single registers of int32, to vectors that may be wider."""
    lanes = vectors[0].type.count
    if lanes == _LANES:
        return emit(*vectors)
    assert lanes > _LANES, "the vectors must fill a register"
    halves = [
        _emit_by_register(
            builder, emit, *(emit_shuffle(builder, each, each, span) for each in vectors)
        )
        for span in (range(lanes // 2), range(lanes // 2, lanes))
    ]
    return emit_shuffle(builder, halves[0], halves[1], range(lanes))


def _emit_halves(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(_INT16, 2 * words.type.count))


def emit_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """Each int32 lane holds two int16. Give the dot product of each lane's two pairs."""
    if not _HAS_PAIR_PRODUCTS:
        return left.type(ir.Undefined)  # the caller has asked `has_pair_products`

    def emit(*registers: Any) -> Any:
        pairs = [_emit_halves(builder, each) for each in registers]
        return emit_c_call(builder, _PAIR_PRODUCTS[VECTOR_BYTES], registers[0].type, pairs)

    return _emit_by_register(builder, emit, left, right)


def _emit_small_pair_products(builder: Any, left: Any, right: Any) -> Any:
    """`emit_pair_products` on any CPU, for vectors of int16 whose products fit int16."""
    words = ir.VectorType(_INT32, left.type.count // 2)
    if _HAS_PAIR_PRODUCTS:
        return emit_pair_products(builder, *(builder.bitcast(x, words) for x in (left, right)))
    products = builder.mul(left, right)
    even, odd = (
        builder.sext(
            emit_shuffle(builder, products, products, range(first, 2 * words.count, 2)), words
        )
        for first in (0, 1)
    )
    return builder.add(even, odd)


def emit_add_byte_products(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """See `add_byte_products`. All three are vectors of int32."""
    if HAS_BYTE_PRODUCTS:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * VECTOR_BYTES}"
        return _emit_by_register(
            builder,
            lambda *each: emit_c_call(builder, name, each[0].type, each),
            sums,
            unsigned,
            signed,
        )
    # vpmaddubsw would saturate at 16 bits, so the even and the odd bytes are widened first.
    left, right = _emit_halves(builder, unsigned), _emit_halves(builder, signed)
    eight = left.type(8)
    even = builder.and_(left, left.type(0xFF)), builder.ashr(builder.shl(right, eight), eight)
    odd = builder.lshr(left, eight), builder.ashr(right, eight)
    for factors in (even, odd):
        sums = builder.add(sums, _emit_small_pair_products(builder, *factors))
    return sums


@intrinsic
def add_byte_products(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 lane the exact dot product of its four unsigned and four signed bytes.

    `sums` fills one register or a power of two of them. Each factor is a vector of as many bytes,
    whatever its elements.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_add_byte_products(
            builder, *(builder.bitcast(each, values[0].type) for each in values)
        )

    return sums(sums, unsigned, signed), emit
