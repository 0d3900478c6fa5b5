"""Tiles of sums that live in registers: a few rows, each a vector two registers wide.

They are float32, or int32 for products in which each element is a pair of int16 or four bytes.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.models.dtypes import Array
from opwright.ops.kernel.integers import emit_add_byte_products, emit_pair_products
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import WORD, intrinsic, jit_inline
from opwright.ops.kernel.simd import (
    VECTOR_REGISTERS,
    Memory,
    Vector,
    emit_lanewise,
    emit_shuffle,
    emit_splat,
    load,
)
from opwright.ops.kernel.simd_math import LANES

WIDTH = 2 * LANES
# Enough sums to keep two FMA units busy, with registers to spare for the factors.
HEIGHT = 8 if VECTOR_REGISTERS == 32 else 6
TILE_SIZE = HEIGHT * WIDTH
_BYTES_IN_A_ROW = 4 * WIDTH

_TILE = types.UniTuple(Vector(types.float32, WIDTH), HEIGHT)
_INT32 = ir.IntType(32)


@intrinsic
def zero_tile(typing: Any, height: Any, dtype: Any) -> Any:
    tile = types.UniTuple(Vector(dtype.dtype, WIDTH), height.literal_value)
    return tile(height, dtype), lambda context, *_: context.get_value_type(tile)(None)


@intrinsic
def tile_of(typing: Any, height: Any, row: Any) -> Any:
    tile = types.UniTuple(row, height.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, tile, [values[1]] * len(tile))

    return tile(height, row), emit


@intrinsic
def load_tile(typing: Any, array: Any, start: Any, height: Any) -> Any:
    tile = types.UniTuple(Vector(array.dtype, WIDTH), height.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = itertools.islice(_rows(context, builder, array, values), len(tile))
        return context.make_tuple(builder, tile, [row.load() for row in rows])

    return tile(array, types.int64, height), emit


@intrinsic
def load_scaled_tile(typing: Any, array: Any, start: Any, factors: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = [
            builder.fmul(row.load(), values[2]) for row in _rows(context, builder, array, values)
        ]
        return context.make_tuple(builder, _TILE, rows)

    return _TILE(array, types.int64, factors), emit


@intrinsic
def store_tile(typing: Any, array: Any, start: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[2])
        for vector, row in zip(vectors, _rows(context, builder, array, values), strict=False):
            row.store(vector)
        return context.get_dummy_value()

    return types.none(array, types.int64, tile), emit


def _rows(context: Any, builder: Any, array: Any, values: Any) -> Iterator[Memory]:
    starts = [builder.add(values[1], WORD(row * WIDTH)) for row in range(HEIGHT)]
    return (Memory(context, builder, array, values[0], start, WIDTH, None) for start in starts)


@intrinsic
def _row_offsets(typing: Any, tile: Any, stride: Any, pinned: Any) -> Any:
    """Where each row starts. `pinned` hides from LLVM that they are multiples of one number.

    It then keeps each in a register, instead of adding the stride up again at every step.
    """
    offsets = types.UniTuple(types.int64, len(tile))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = [builder.mul(values[1], WORD(row)) for row in range(len(tile))]
        if pinned.literal_value:
            unchanged = ir.FunctionType(WORD, [WORD])
            rows[1:] = [builder.asm(unchanged, "", "=r,0", [row], False) for row in rows[1:]]
        return context.make_tuple(builder, offsets, rows)

    return offsets(tile, types.int64, pinned), emit


@intrinsic
def _add_outer_product(
    typing: Any, tile: Any, array: Any, start: Any, offsets: Any, vector: Any
) -> Any:
    """Add `array[start + offsets[row]] * vector` to each row. Lanes past `vector` become zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, width = [], vector.lanes * vector.element.bitwidth // 32
        for row, sums in enumerate(cgutils.unpack_tuple(builder, values[0])):
            index = builder.add(values[2], builder.extract_value(values[3], row))
            element = Memory(context, builder, array, values[1], index, 1, None).load()
            factor = emit_splat(builder, builder.extract_element(element, _INT32(0)), width)
            addend = emit_shuffle(builder, sums, sums, range(width))
            if vector.element == types.float32:
                added = emit_lanewise(builder, "fmuladd", factor, values[4], addend)
            elif vector.element.bitwidth == 8:
                flip = factor.type(0 if vector.element.signed else 0x80808080)
                signed = builder.xor(builder.bitcast(values[4], factor.type), flip)
                added = emit_add_byte_products(builder, addend, factor, signed)
            else:
                added = builder.add(addend, emit_pair_products(builder, factor, values[4]))
            rows.append(emit_shuffle(builder, added, added.type(None), range(WIDTH)))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array, types.int64, offsets, vector), emit


@jit_inline
def add_product(
    tile: Any,
    left: Array,
    left_start: int,
    row_stride: int,
    step: int,
    right: Array,
    right_start: int,
    right_stride: int,
    depth: int,
    columns: int,
) -> Any:
    """Add `left @ right`, which are height x depth and depth x WIDTH. Only `columns` matter."""
    offsets = (
        _row_offsets(tile, row_stride, True) if step == 1 else _row_offsets(tile, row_stride, False)
    )
    if columns <= LANES:
        for index in range(depth):
            half = load(right, right_start + index * right_stride, LANES)
            tile = _add_outer_product(tile, left, left_start + index * step, offsets, half)
        return tile
    for index in range(depth):
        vector = load(right, right_start + index * right_stride, WIDTH)
        tile = _add_outer_product(tile, left, left_start + index * step, offsets, vector)
    return tile


@jit_inline
def add_product_of_rows(
    tile: Any, left: Array, row_stride: int, right: Array, right_stride: int, depth: int
) -> Any:
    """`add_product` for long loops over rows that are contiguous, and a full-width `right`."""
    offsets = _row_offsets(tile, row_stride, True)
    for index in range(depth):
        vector = load(right, index * right_stride, WIDTH)
        tile = _add_outer_product(tile, left, index, offsets, vector)
    return tile


@jit_inline
def add_product_of_bytes(
    tile: Any,
    left: Array,
    row_stride: int,
    right: Array,
    right_stride: int,
    steps: int,
    ahead: int,
    pace: int,
) -> Any:
    """`add_product_of_rows` for a `left` of int32 that each hold four unsigned bytes.

    `right` has four bytes for each column and step. If they are unsigned, each counts as 128 less.
    Meanwhile it fetches from `right[ahead]` on, `pace` bytes for each step.
    """
    offsets = _row_offsets(tile, row_stride, True)
    for index in range(steps):
        prefetch(right, ahead + index * pace, 1)
        vector = load(right, index * right_stride, _BYTES_IN_A_ROW)
        tile = _add_outer_product(tile, left, index, offsets, vector)
    return tile
