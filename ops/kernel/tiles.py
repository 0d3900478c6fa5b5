"""Tiles of float32 that live in registers: a few rows, each a vector two registers wide."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.models.dtypes import Array
from opwright.ops.kernel.native import WORD, intrinsic, jit_inline
from opwright.ops.kernel.simd import (
    VECTOR_REGISTERS,
    Memory,
    Vector,
    emit_lanewise,
    emit_splat,
    load,
)
from opwright.ops.kernel.simd_math import LANES

WIDTH = 2 * LANES
# Enough sums to keep two FMA units busy, with registers to spare for the factors.
HEIGHT = 8 if VECTOR_REGISTERS == 32 else 6
TILE_SIZE = HEIGHT * WIDTH

_TILE = types.UniTuple(Vector(types.float32, WIDTH), HEIGHT)
_INT32 = ir.IntType(32)


@intrinsic
def zero_tile(typing: Any, height: Any) -> Any:
    tile = types.UniTuple(_TILE.dtype, height.literal_value)
    return tile(height), lambda context, *_: context.get_value_type(tile)(None)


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
def _add_outer_product(
    typing: Any, tile: Any, array: Any, start: Any, stride: Any, vector: Any
) -> Any:
    """Add `array[start + row * stride] * vector` to each row. Lanes past `vector` become zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def lanes(first: Any, second: Any, count: int) -> Any:
            order = ir.VectorType(_INT32, count)([_INT32(lane) for lane in range(count)])
            return builder.shuffle_vector(first, second, order)

        rows, width = [], vector.lanes
        for row, sums in enumerate(cgutils.unpack_tuple(builder, values[0])):
            index = builder.add(values[2], builder.mul(values[3], WORD(row)))
            element = Memory(context, builder, array, values[1], index, 1, None).load()
            factor = emit_splat(builder, builder.extract_element(element, _INT32(0)), width)
            added = emit_lanewise(builder, "fmuladd", factor, values[4], lanes(sums, sums, width))
            rows.append(lanes(added, added.type(None), WIDTH))
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array, types.int64, types.int64, vector), emit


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
    if columns <= LANES:
        for index in range(depth):
            half = load(right, right_start + index * right_stride, LANES)
            tile = _add_outer_product(tile, left, left_start + index * step, row_stride, half)
        return tile
    for index in range(depth):
        vector = load(right, right_start + index * right_stride, WIDTH)
        tile = _add_outer_product(tile, left, left_start + index * step, row_stride, vector)
    return tile
