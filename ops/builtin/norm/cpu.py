"""The Norm kernel. A row is read from memory once, and stays in the cache for two more passes."""

import math
from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.norm.definition import check_vector
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require, simd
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
def _normalize_row(problem: _Problem, start: int) -> None:
    x, scale, bias, residual, out, epsilon, centre = problem
    features, sums = scale.size, simd.splat(ZERO, WIDTH)
    for offset in range(0, features, WIDTH):
        values = simd.load_first(x, start + offset, WIDTH, features - offset)
        if residual.size:
            values = values + simd.load_first(residual, start + offset, WIDTH, features - offset)
        simd.store_first(out, start + offset, values, features - offset)
        sums = sums + values
    # The mean is taken out before squaring, so that a large one costs no digits.
    mean, squares = total(sums) / np.float32(features) if centre else ZERO, simd.splat(ZERO, WIDTH)
    for offset in range(0, features, WIDTH):
        centred = simd.load_first(out, start + offset, WIDTH, features - offset) - mean
        centred = simd.select(simd.first_lanes(features - offset, WIDTH), centred, ZERO)
        squares = fma(centred, centred, squares)
    inverse = np.float32(1 / math.sqrt(total(squares) / features + epsilon))
    for offset in range(0, features, WIDTH):
        count = features - offset
        result = (simd.load_first(out, start + offset, WIDTH, count) - mean) * inverse
        result = result * simd.load_first(scale, offset, WIDTH, count)
        if bias.size:
            result = result + simd.load_first(bias, offset, WIDTH, count)
        simd.store_first(out, start + offset, result, count)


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
