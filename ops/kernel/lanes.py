"""Moving bits within lanes and values between lanes, and loops over vectors kept in registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.ops.kernel.integers import (
    HAS_BYTE_PRODUCTS,
    emit_add_byte_products,
    emit_pair_products,
)
from opwright.ops.kernel.native import WORD, emit_c_call, emit_jit_call, intrinsic
from opwright.ops.kernel.simd import VECTOR_BYTES, Vector, emit_as_vector

_INT8, _INT16, _INT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)
_PERMUTATIONS = {64: "llvm.x86.avx512.permvar.si.512", 32: "llvm.x86.avx2.permd"}
_SATURATING_PRODUCTS = {64: "llvm.x86.avx512.pmaddubs.w.512", 32: "llvm.x86.avx2.pmadd.ub.sw"}
# Adding this rounds to the nearest even integer, and leaves that in a float's lowest bits.
ROUNDER = np.float32(1.5 * 2**23)


@intrinsic
def shift_right(typing: Any, vector: Any, count: Any) -> Any:
    """Zeros come in from the left."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.lshr(values[0], emit_as_vector(context, builder, values[1], count, vector))

    return vector(vector, count), emit


@intrinsic
def lane_numbers(typing: Any, lanes: Any) -> Any:
    count = lanes.literal_value
    numbers = ir.VectorType(_INT32, count)([_INT32(lane) for lane in range(count)])
    return Vector(types.int32, count)(lanes), lambda *_: numbers


@intrinsic
def pick(typing: Any, vector: Any, lanes: Any) -> Any:
    """Lane i becomes `vector[lanes[i]]`. Each is one register of 32-bit lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if VECTOR_BYTES in _PERMUTATIONS:
            words = [builder.bitcast(each, values[1].type) for each in values]
            moved = emit_c_call(builder, _PERMUTATIONS[VECTOR_BYTES], words[1].type, words)
            return builder.bitcast(moved, values[0].type)
        result = values[0]
        for lane in map(_INT32, range(vector.lanes)):
            chosen = builder.extract_element(values[0], builder.extract_element(values[1], lane))
            result = builder.insert_element(result, chosen, lane)
        return result

    return vector(vector, lanes), emit


@intrinsic
def lowest_bytes(typing: Any, floats: Any, evens_first: Any) -> Any:
    """The lowest byte of each lane. `evens_first` puts each eight in the order 0 2 4 6 1 3 5 7."""
    count = floats.lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = builder.bitcast(values[0], ir.VectorType(_INT32, count))
        narrow = builder.trunc(words, ir.VectorType(_INT8, count))
        order = sorted(range(count), key=lambda lane: (lane // 8, lane % 2))
        moved = builder.shuffle_vector(narrow, narrow, words.type(list(map(_INT32, order))))
        return builder.select(values[1], moved, narrow)

    return Vector(types.int8, count)(floats, types.boolean), emit


@intrinsic
def add_nibble_products(
    typing: Any, sums: Any, first: Any, first_signed: Any, second: Any, second_signed: Any
) -> Any:
    """`add_byte_products` twice, on one register, for unsigned bytes below 16.

    Their sums cannot saturate int16, which spares half the work on a CPU without VNNI.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, pairs = values[0], (values[1:3], values[3:])
        if HAS_BYTE_PRODUCTS or VECTOR_BYTES not in _SATURATING_PRODUCTS:
            for pair in pairs:
                total = emit_add_byte_products(builder, total, *pair)
            return total
        name, halves = _SATURATING_PRODUCTS[VECTOR_BYTES], ir.VectorType(_INT16, VECTOR_BYTES // 2)
        octets = [builder.bitcast(each, ir.VectorType(_INT8, VECTOR_BYTES)) for each in values[1:]]
        products = (emit_c_call(builder, name, halves, octets[at : at + 2]) for at in (0, 2))
        narrow = builder.bitcast(builder.add(*products), total.type)
        return builder.add(total, emit_pair_products(builder, narrow, narrow.type(0x10001)))

    return sums(sums, first, first_signed, second, second_signed), emit


@intrinsic
def unrolled(typing: Any, function: Any, count: Any, arguments: Any) -> Any:
    """The tuple of `function(index, *arguments)` for each index below the constant `count`.

    With a `jit_inline` function that indexes tuples of vectors, these stay in registers.
    """
    call = typing.resolve_function_type(function, (types.int64, *arguments), {})
    result = types.UniTuple(call.return_type, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[2]), arguments, call.args[1:], strict=True)
        rest = [context.cast(builder, *each) for each in given]
        items = [
            emit_jit_call(context, builder, function, call, [WORD(index), *rest])
            for index in range(len(result))
        ]
        return context.make_tuple(builder, result, items)

    return result(function, count, arguments), emit
