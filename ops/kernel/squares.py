"""Squares of LANES rows by LANES columns: transposing them, and the dot product of each row.

A layout is (start, stride, last row, columns). Later rows stand for the last one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.models.dtypes import Array
from opwright.ops.kernel.native import WORD, emit_c_call, intrinsic, jit, jit_inline
from opwright.ops.kernel.simd import Memory, Vector, emit_lanewise, load, load_first
from opwright.ops.kernel.simd_math import LANES

_INT32 = ir.IntType(32)
_LAYOUT = types.UniTuple(types.int64, 4)
_SQUARE = types.UniTuple(Vector(types.float32, LANES), LANES)


def _rows(context: Any, builder: Any, kind: Any, array: Any, layout: Any) -> list[Memory]:
    start, stride, last, columns = cgutils.unpack_tuple(builder, layout)
    numbers = [
        emit_c_call(builder, "llvm.smin.i64", WORD, [WORD(row), last]) for row in range(LANES)
    ]
    starts = [builder.add(start, builder.mul(number, stride)) for number in numbers]
    return [Memory(context, builder, kind, array, each, LANES, columns) for each in starts]


@intrinsic
def _zero_square(typing: Any) -> Any:
    return _SQUARE(), lambda context, *_: context.get_value_type(_SQUARE)(None)


@intrinsic
def _add_to_each_row(typing: Any, sums: Any, matrix: Any, layout: Any, factors: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _rows(context, builder, matrix, *values[1:3])
        pairs = zip(rows, cgutils.unpack_tuple(builder, values[0]), strict=True)
        added = [
            emit_lanewise(builder, "fmuladd", row.load(), values[3], old) for row, old in pairs
        ]
        return context.make_tuple(builder, _SQUARE, added)

    return _SQUARE(sums, matrix, _LAYOUT, factors), emit


@intrinsic
def _row_totals(typing: Any, square: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, indices = cgutils.unpack_tuple(builder, values[0]), ir.VectorType(_INT32, LANES)
        parities = [indices([_INT32(lane) for lane in range(odd, 2 * LANES, 2)]) for odd in (0, 1)]
        while len(vectors) > 1:  # each round adds neighbouring lanes, and joins neighbouring rows
            vectors = [
                builder.fadd(*(builder.shuffle_vector(*pair, lanes) for lanes in parities))
                for pair in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    return _SQUARE.dtype(square), emit


@jit_inline
def dot_products(
    vector: Array, size: int, matrix: Array, start: int, stride: int, last: int
) -> Any:
    """Of `vector[:size]` with each of LANES rows."""
    sums, whole = _zero_square(), size - size % LANES
    for column in range(0, whole, LANES):
        layout = (start + column, stride, last, LANES)
        sums = _add_to_each_row(sums, matrix, layout, load(vector, column, LANES))
    if whole < size:
        factors = load_first(vector, whole, LANES, size - whole)
        sums = _add_to_each_row(sums, matrix, (start + whole, stride, last, size - whole), factors)
    return _row_totals(sums)


@intrinsic
def _transpose_square(
    typing: Any, target: Any, target_layout: Any, source: Any, source_layout: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [row.load() for row in _rows(context, builder, source, *values[2:])]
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
        targets = _rows(context, builder, target, *values[:2])
        for row, vector in reversed(list(zip(targets, vectors, strict=True))):
            row.store(vector)
        return context.get_dummy_value()

    return types.none(target, _LAYOUT, source, _LAYOUT), emit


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
