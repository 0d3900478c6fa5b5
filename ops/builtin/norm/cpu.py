"""The Norm kernel. A row is read from memory once, and stays in the cache for two more passes."""

import math
from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.norm.definition import check_vector
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require, simd
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import ZERO, fma, total
from opwright.ops.kernel.tensors import check_residual, or_empty
from opwright.ops.kernel.tiles import WIDTH

jit(check_vector)

_ELEMENTS_PER_TASK = 1 << 14


class _Problem(NamedTuple):
    x: Array
    scale: Array
    bias: Array
    residual: Array
    out: Array
    epsilon: float
    centre: int


@jit_inline
def _copy_sum(problem: _Problem, place: int, count: int) -> Any:
    values = simd.load_first(problem.x, place, WIDTH, count)
    if problem.residual.size:
        values = values + simd.load_first(problem.residual, place, WIDTH, count)
    simd.store_first(problem.out, place, values, count)
    return values


@jit_inline
def _add_squares(squares: Any, out: Array, place: int, count: int, mean: np.float32) -> Any:
    centred = simd.load_first(out, place, WIDTH, count) - mean
    centred = simd.select(simd.first_lanes(count, WIDTH), centred, ZERO)
    return fma(centred, centred, squares)


@jit_inline
def _rescale(problem: _Problem, start: int, offset: int, count: int, moments: Any) -> None:
    result = (simd.load_first(problem.out, start + offset, WIDTH, count) - moments[0]) * moments[1]
    result = result * simd.load_first(problem.scale, offset, WIDTH, count)
    if problem.bias.size:
        result = result + simd.load_first(problem.bias, offset, WIDTH, count)
    simd.store_first(problem.out, start + offset, result, count)


@jit_inline
def _normalize_row(problem: _Problem, start: int) -> None:
    """With a constant count, a vector needs no mask. So only the last one of a row has its own."""
    features, sums = problem.scale.size, simd.splat(ZERO, WIDTH)
    whole, rest, squares = features - features % WIDTH, features % WIDTH, sums
    for offset in range(0, whole, WIDTH):
        prefetch(problem.x, start + features + offset, WIDTH)
        prefetch(problem.out, start + features + offset, WIDTH)
        sums = sums + _copy_sum(problem, start + offset, WIDTH)
    if rest:
        sums = sums + _copy_sum(problem, start + whole, rest)
    # The mean is taken out before squaring, so that a large one costs no digits.
    mean = total(sums) / np.float32(features) if problem.centre else ZERO
    for offset in range(0, whole, WIDTH):
        squares = _add_squares(squares, problem.out, start + offset, WIDTH, mean)
    if rest:
        squares = _add_squares(squares, problem.out, start + whole, rest, mean)
    moments = mean, np.float32(1 / math.sqrt(total(squares) / features + problem.epsilon))
    for offset in range(0, whole, WIDTH):
        _rescale(problem, start, offset, WIDTH, moments)
    if rest:
        _rescale(problem, start, whole, rest, moments)


@jit
def _normalize_rows(ctx: Context, task: int, problem: _Problem, share: int) -> None:
    for start in range(task * share, min((task + 1) * share, problem.out.size), problem.scale.size):
        _normalize_row(problem, start)


@jit
def norm(
    ctx: Context,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    epsilon: float,
    centre: int,
) -> None:
    require(x.shape.size > 0, "x needs at least one axis")
    features = x.shape[-1]
    check_vector(scale.shape.size, scale.data.size, features)
    if bias is not None:
        check_vector(bias.shape.size, bias.data.size, features)
    check_residual(residual, x.shape)
    out = output(ctx, 0, x.shape, np.float32)
    if out.size:
        offsets, addends = or_empty(ctx, bias, np.float32), or_empty(ctx, residual, np.float32)
        problem = _Problem(x.data, scale.data, offsets.data, addends.data, out, epsilon, centre)
        share = (_ELEMENTS_PER_TASK // features + 1) * features
        parallel_for(ctx, _normalize_rows, (out.size + share - 1) // share, (problem, share))
