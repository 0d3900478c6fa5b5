"""The Rotary kernel: one pass over the rows, with the heads left side by side."""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.rotary.definition import check_shapes
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, simd
from opwright.ops.kernel.memory import copy
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.tiles import WIDTH

jit(check_shapes)

_ELEMENTS_PER_TASK = 1 << 14


class _Problem(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    out: Array
    heads: int
    interleaved: int
    by_pair: int


@jit_inline
def _row_of(table: Tensor, batch: int, token: int) -> Array:
    batches, tokens, columns = table.shape[0], table.shape[1], table.shape[2]
    start = (min(batch, batches - 1) * tokens + min(token, tokens - 1)) * columns
    return table.data[start : start + columns]


@jit_inline
def _turn_halves(out: Array, x: Array, cos: Array, sin: Array, pairs: int) -> None:
    later_angles = cos.size - pairs  # 0 if a pair shares its angle
    for pair in range(0, pairs, WIDTH):
        count, later = pairs - pair, later_angles + pair
        first = simd.load_first(x, pair, WIDTH, count)
        second = simd.load_first(x, pairs + pair, WIDTH, count)
        result = first * simd.load_first(cos, pair, WIDTH, count)
        result = result - second * simd.load_first(sin, pair, WIDTH, count)
        simd.store_first(out, pair, result, count)
        result = second * simd.load_first(cos, later, WIDTH, count)
        result = result + first * simd.load_first(sin, later, WIDTH, count)
        simd.store_first(out, pairs + pair, result, count)


@jit_inline
def _turn_neighbours(out: Array, x: Array, cos: Array, sin: Array, pairs: int) -> None:
    """A loop for each kind of table, so that the compiler can vectorise it."""
    if cos.size == pairs:
        for pair in range(pairs):
            first, second = x[2 * pair], x[2 * pair + 1]
            out[2 * pair] = first * cos[pair] - second * sin[pair]
            out[2 * pair + 1] = second * cos[pair] + first * sin[pair]
    else:
        for pair in range(pairs):
            first, second = x[2 * pair], x[2 * pair + 1]
            out[2 * pair] = first * cos[2 * pair] - second * sin[2 * pair]
            out[2 * pair + 1] = second * cos[2 * pair + 1] + first * sin[2 * pair + 1]


@jit_inline
def turn_head(
    out: Array, x: Array, size: int, cos: Array, sin: Array, pairs: int, interleaved: int
) -> None:
    """`x[:size]` into `out`, with its first `pairs` pairs turned by one row of the tables."""
    if interleaved:
        _turn_neighbours(out, x, cos, sin, pairs)
    else:
        _turn_halves(out, x, cos, sin, pairs)
    if size > 2 * pairs:
        copy(out, 2 * pairs, x, 2 * pairs, size - 2 * pairs)


@jit
def _turn_rows(ctx: Context, task: int, problem: _Problem, share: int) -> None:
    x, cos, sin, out, heads, interleaved, by_pair = problem
    tokens, features = x.shape[1], x.shape[2]
    size, pairs = features // heads, cos.shape[2] if by_pair else cos.shape[2] // 2
    for row in range(task * share, min((task + 1) * share, out.size // features)):
        batch, token = row // tokens, row % tokens
        cosines, sines = _row_of(cos, batch, token), _row_of(sin, batch, token)
        for start in range(row * features, (row + 1) * features, size):
            turn_head(out[start:], x.data[start:], size, cosines, sines, pairs, interleaved)


@jit
def rotary(
    ctx: Context, x: Tensor, cos: Tensor, sin: Tensor, heads: int, interleaved: int, by_pair: int
) -> None:
    check_shapes(x.shape, cos.shape, sin.shape, heads, by_pair)
    out = output(ctx, 0, x.shape, np.float32)
    rows, share = x.shape[0] * x.shape[1], _ELEMENTS_PER_TASK // x.shape[2] + 1
    problem = _Problem(x, cos, sin, out, heads, interleaved, by_pair)
    parallel_for(ctx, _turn_rows, (rows + share - 1) // share, (problem, share))
