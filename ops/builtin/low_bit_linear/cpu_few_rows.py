"""The kernel for a row or a few, whose time goes into reading the weights from memory.

The weights are read where they lie, in order. A lane takes one word of a column, and so the row is
laid out in planes, each with what one part of every word is multiplied by.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_blocks import ceiling
from opwright.ops.builtin.low_bit_linear.cpu_layer import (
    Layer,
    Layout,
    Matrix,
    ZeroPoints,
    after,
    as_words,
    code_at,
    even_codes,
    excess,
    middle_code,
    odd_codes,
    write_results,
    zero_points_of,
)
from opwright.ops.builtin.low_bit_linear.cpu_rows import Input, Rounded, load_row, round_row
from opwright.ops.builtin.low_bit_linear.packing import BITS
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.integers import add_byte_products, as_float32
from opwright.ops.kernel.lanes import add_nibble_products, lane_numbers, pick, shift_right, unrolled
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import LANES, ZERO, fma, total

# These share each load of the row.
_COLUMNS_AT_ONCE = 4
# Enough to cover the latency of memory at the speed at which one core reads it.
_WORDS_AHEAD = 1024
_SMALLEST_TASK_WORDS, _LARGEST_TASK_WORDS = 4 << 10, 64 << 10
_TASKS_WANTED = 8
# A task's columns fill whole cache lines of the result.
_COLUMN_MULTIPLE = 16
# Floats have a plane for each code of a word. Rounded rows have the bytes for the even codes, or
# for all four; those for the odd codes; what the integer sums start from; and the scales.
_PLANES = 8
_ODD, _STARTS, _SCALES = LANES, 2 * LANES, 3 * LANES
_NIBBLE, _BYTE = BITS
_ONES = np.int32(0x01010101)


class _Columns(NamedTuple):
    """Those that are multiplied at once."""

    words: Array
    scales: Array
    zero_points: ZeroPoints
    last: int
    """Later ones stand for this one."""


class _Kind(NamedTuple):
    """Constants, for each choice of which the loops are compiled."""

    bits: int
    is_rounded: bool
    has_zero_points: bool


@jit_inline
def _place(word: int, planes: int) -> int:
    """In the first plane. The planes take turns, a vector at a time."""
    return word // LANES * LANES * planes + word % LANES


@jit
def _lay_out_rounded(values: Array, layout: Layout, planes: Array, memory: Array) -> None:
    words, parts, spans = as_words(planes), 8 // layout.bits, values.size // layout.span
    codes = array_at(address_of(memory), values.size, np.int8)
    scales, starts = memory[values.size // 4 :], as_words(memory[values.size // 4 + spans :])
    round_row(values, layout, Rounded(codes, scales, starts, 1))
    quads, ones, zeros = as_words(memory), simd.splat(_ONES, LANES), simd.splat(np.int32(0), LANES)
    span_words, lanes = layout.span * layout.bits // 32, lane_numbers(LANES)
    for word in range(0, layout.words, LANES):
        count, place = layout.words - word, 4 * word
        first, second = simd.load_first(quads, word * parts, LANES, count * parts), zeros
        if parts == 2:
            low, high = first, simd.load_first(quads, 2 * word + LANES, LANES, 2 * count - LANES)
            is_low, even = lanes < LANES // 2, (lanes + lanes) & (LANES - 1)
            first = simd.select(is_low, pick(low, even), pick(high, even))
            second = simd.select(is_low, pick(low, even + 1), pick(high, even + 1))
        sums = add_nibble_products(zeros, ones, first, ones, second)
        simd.store(words, place, first)
        simd.store(words, place + _ODD, second)
        simd.store(words, place + _STARTS, sums * -middle_code(layout.bits))
        span = word // span_words
        own = simd.load_first(scales, span, LANES, spans - span)
        simd.store(planes, place + _SCALES, pick(own, shift_right(lanes, layout.block_shift)))


@jit
def _lay_out_floats(values: Array, layout: Layout, planes: Array) -> None:
    codes = 32 // layout.bits
    planes[(ceiling(layout.words, LANES) - 1) * LANES * codes :] = 0
    for word in range(layout.words):
        for code in range(codes):
            planes[_place(word, codes) + code * LANES] = values[word * codes + code]


@jit_inline
def _of_each_word(array: Array, start: int, layout: Layout, count: int) -> Any:
    """From a value for each block, the one for each of `count` words."""
    blocks = ((count - 1) >> layout.block_shift) + 1
    values = simd.load_first(array, start, LANES, blocks)
    return pick(values, shift_right(lane_numbers(LANES), layout.block_shift))


@jit_inline
def _add_vector(
    index: int, sums: Any, at: _Columns, layout: Layout, row: Array, span: Any, kind: _Kind
) -> Any:
    """Add the products of one column's words in `span`, which is a start and a count."""
    (word, count), column = span, min(index, at.last)
    words = simd.load_first(at.words, column * layout.words + word, LANES, count)
    block = word >> layout.block_shift
    scales = _of_each_word(at.scales, column * layout.blocks + block, layout, count)
    zero_points = simd.splat(np.float32(middle_code(kind.bits)), LANES)
    if kind.has_zero_points:
        values, stride = at.zero_points
        zero_points = _of_each_word(values, column * stride + block, layout, count)
    if not kind.is_rounded:
        products, codes = simd.splat(ZERO, LANES), 32 // kind.bits
        for code in range(codes):
            factors = simd.load(row, word * codes + code * LANES, LANES)
            products = fma(code_at(words, code, kind.bits) - zero_points, factors, products)
        return fma(products, scales, sums[index])
    planes, place = as_words(row), 4 * word
    starts, first = simd.load(planes, place + _STARTS, LANES), simd.load(planes, place, LANES)
    if kind.bits == 4:
        second = simd.load(planes, place + _ODD, LANES)
        exact = add_nibble_products(starts, even_codes(words), first, odd_codes(words), second)
    else:
        exact = add_byte_products(starts, words, first)
    products = as_float32(exact)
    if kind.has_zero_points:
        products = fma(excess(zero_points, kind.bits), as_float32(starts), products)
    return fma(products, scales * simd.load(row, place + _SCALES, LANES), sums[index])


@jit_inline
def _nothing(index: int) -> Any:
    return simd.splat(ZERO, LANES)


@jit_inline
def _store_total(index: int, sums: Any, totals: Array) -> int:
    totals[index] = total(sums[index])
    return 0


@jit_inline
def _multiply_columns(at: _Columns, layout: Layout, row: Array, totals: Array, kind: _Kind) -> None:
    ahead = max(_WORDS_AHEAD, _COLUMNS_AT_ONCE * layout.words)
    prefetch(at.scales, ahead >> layout.block_shift, _COLUMNS_AT_ONCE * layout.blocks)
    sums, whole = unrolled(_nothing, _COLUMNS_AT_ONCE, ()), layout.words & -LANES
    for word in range(0, whole, LANES):
        prefetch(at.words, ahead + _COLUMNS_AT_ONCE * word, _COLUMNS_AT_ONCE * LANES)
        span = word, int(LANES)
        sums = unrolled(_add_vector, _COLUMNS_AT_ONCE, (sums, at, layout, row, span, kind))
    if whole < layout.words:
        prefetch(at.words, ahead + _COLUMNS_AT_ONCE * whole, _COLUMNS_AT_ONCE * LANES)
        span = whole, layout.words - whole
        sums = unrolled(_add_vector, _COLUMNS_AT_ONCE, (sums, at, layout, row, span, kind))
    unrolled(_store_total, _COLUMNS_AT_ONCE, (sums, totals))


class _Problem(NamedTuple):
    layer: Layer
    planes: Array
    row_size: int
    totals: Array
    """[matrix, row, column], with whole tasks in each row."""
    totals_stride: int
    task_columns: int


@jit_inline
def _multiply_all(problem: _Problem, part: _Columns, totals: Array, kind: _Kind) -> None:
    layout, (values, stride) = problem.layer.layout, part.zero_points
    for column in range(0, part.last + 1, _COLUMNS_AT_ONCE):
        at = _Columns(
            after(part.words, column * layout.words),
            after(part.scales, column * layout.blocks),
            ZeroPoints(after(values, column * stride), stride),
            part.last - column,
        )
        for row in range(problem.layer.rows):
            own = after(totals, row * problem.totals_stride + column)
            _multiply_columns(at, layout, after(problem.planes, row * problem.row_size), own, kind)


@jit_inline
def _multiply_by_bits(
    problem: _Problem, part: _Columns, totals: Array, is_rounded: bool, has_zero_points: bool
) -> None:
    if problem.layer.layout.bits == 4:
        _multiply_all(problem, part, totals, _Kind(int(_NIBBLE), is_rounded, has_zero_points))
    else:
        _multiply_all(problem, part, totals, _Kind(int(_BYTE), is_rounded, has_zero_points))


@jit
def _multiply(ctx: Context, problem: _Problem, matrix: Matrix, column: int, totals: Array) -> None:
    layout = problem.layer.layout
    count = min(problem.task_columns, layout.columns - column)
    words, scales = matrix.words[column * layout.words :], matrix.scales[column * layout.blocks :]
    part = _Columns(words, scales, zero_points_of(ctx, matrix, layout, column, count), count - 1)
    if layout.span and part.zero_points.values.size:
        _multiply_by_bits(problem, part, totals, True, True)
    elif layout.span:
        _multiply_by_bits(problem, part, totals, True, False)
    elif part.zero_points.values.size:
        _multiply_by_bits(problem, part, totals, False, True)
    else:
        _multiply_by_bits(problem, part, totals, False, False)


@jit_inline
def _start_fetching(layer: Layer, column: int) -> None:
    layout = layer.layout
    for matrix in (layer.first, layer.up):
        if matrix.words.size:
            prefetch(matrix.scales, column * layout.blocks, _WORDS_AHEAD >> layout.block_shift)
            prefetch(matrix.words, column * layout.words, _WORDS_AHEAD)


@jit
def _multiply_task(ctx: Context, task: int, problem: _Problem) -> None:
    layer, totals, stride = problem.layer, problem.totals, problem.totals_stride
    first, up_totals = task * problem.task_columns, totals[totals.size // 2 :]
    _start_fetching(layer, first)
    _multiply(ctx, problem, layer.first, first, totals[first:])
    if layer.up.words.size:
        _multiply(ctx, problem, layer.up, first, up_totals[first:])
    for row in range(layer.rows):
        for column in range(first, min(first + problem.task_columns, layer.layout.columns), LANES):
            place, count = row * stride + column, layer.layout.columns - column
            sums = simd.load_first(totals, place, LANES, count)
            up_sums = simd.load_first(up_totals, place, LANES, count if layer.up.words.size else 0)
            write_results(layer, row, column, sums, up_sums)


@jit
def multiply_few_rows(ctx: Context, x: Input, layer: Layer) -> None:
    layout, rows = layer.layout, layer.rows
    _start_fetching(layer, 0)
    column_words = layout.words * (2 if layer.up.words.size else 1)
    task_words = layout.columns * column_words // _TASKS_WANTED
    task_words = min(max(task_words, _SMALLEST_TASK_WORDS), _LARGEST_TASK_WORDS)
    task_columns = ceiling(task_words, column_words * _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
    stride = ceiling(layout.columns, _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
    row_size, depth = ceiling(layout.words, LANES) * LANES * _PLANES, layout.padded_depth
    memory = scratch(ctx, rows * (row_size + 2 * stride) + 2 * depth, np.float32)
    planes, totals = memory[2 * depth :], memory[2 * depth + rows * row_size :]
    for row in range(rows):
        values, own = memory[:depth], planes[row * row_size : (row + 1) * row_size]
        load_row(x, row, values)
        if layout.span:
            _lay_out_rounded(values, layout, own, memory[depth : 2 * depth])
        else:
            _lay_out_floats(values, layout, own)
    problem = _Problem(layer, planes, row_size, totals, stride, task_columns)
    parallel_for(ctx, _multiply_task, ceiling(layout.columns, task_columns), (problem,))
