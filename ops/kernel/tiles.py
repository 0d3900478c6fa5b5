"""Tiles of float32 that live in registers: a few rows, each a vector two registers wide."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.models.dtypes import Array
from opwright.ops.kernel.native import WORD, emit_c_call, intrinsic, jit, jit_inline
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
    """Add `array[start + row * stride] * vector` to each row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = []
        for row, sums in enumerate(cgutils.unpack_tuple(builder, values[0])):
            index = builder.add(values[2], builder.mul(values[3], WORD(row)))
            element = Memory(context, builder, array, values[1], index, 1, None).load()
            factor = emit_splat(builder, builder.extract_element(element, _INT32(0)), WIDTH)
            rows.append(emit_lanewise(builder, "fmuladd", factor, values[4], sums))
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
) -> Any:
    """Add `left @ right`. `left` is height x depth, and `right` is depth x WIDTH."""
    for index in range(depth):
        vector = load(right, right_start + index * right_stride, WIDTH)
        tile = _add_outer_product(tile, left, left_start + index * step, row_stride, vector)
    return tile


@intrinsic
def _transpose_square(
    typing: Any, target: Any, target_layout: Any, source: Any, source_layout: Any
) -> Any:
    """A layout is (start, stride, last row, columns). Later rows stand for the last one."""

    def rows(context: Any, builder: Any, kind: Any, array: Any, layout: Any) -> list[Memory]:
        start, stride, last, columns = cgutils.unpack_tuple(builder, layout)
        numbers = [
            emit_c_call(builder, "llvm.smin.i64", WORD, [WORD(row), last]) for row in range(LANES)
        ]
        starts = [builder.add(start, builder.mul(number, stride)) for number in numbers]
        return [Memory(context, builder, kind, array, each, LANES, columns) for each in starts]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [row.load() for row in rows(context, builder, source, *values[2:])]
        half, indices = LANES // 2, ir.VectorType(_INT32, LANES)
        zips = [
            indices([_INT32(base + lane // 2 + lane % 2 * LANES) for lane in range(LANES)])
            for base in (0, half)
        ]
        for _ in range(LANES.bit_length() - 1):  # that many perfect shuffles make a transpose
            vectors = [
                builder.shuffle_vector(vectors[row], vectors[row + half], order)
                for row in range(half)
                for order in zips
            ]
        # Backwards, so that the last row's own values land on it last.
        targets = rows(context, builder, target, *values[:2])
        for row, vector in reversed(list(zip(targets, vectors, strict=True))):
            row.store(vector)
        return context.get_dummy_value()

    layout = types.UniTuple(types.int64, 4)
    return types.none(target, layout, source, layout), emit


@jit
def transpose(
    target: Array,
    target_start: int,
    target_stride: int,
    source: Array,
    source_start: int,
    source_stride: int,
    source_rows: int,
    rows: int,
    columns: int,
) -> None:
    """Write `rows` x `columns` of `source` as `columns` x `rows`. Its last row is repeated."""
    for row in range(0, rows, LANES):
        top = min(row, source_rows - 1)
        for column in range(0, columns, LANES):
            written = target_start + column * target_stride + row
            read = source_start + top * source_stride + column
            height, width = source_rows - top, columns - column
            if min(height, width, rows - row) >= LANES:  # constants, so that nothing is masked
                _transpose_square(
                    target,
                    (written, target_stride, LANES - 1, LANES),
                    source,
                    (read, source_stride, LANES - 1, LANES),
                )
            else:
                _transpose_square(
                    target,
                    (written, target_stride, width - 1, rows - row),
                    source,
                    (read, source_stride, height - 1, width),
                )
