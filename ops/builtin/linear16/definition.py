"""What Linear16 means, and how weights are split for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.builtin.linear import definition as linear
from opwright.ops.builtin.linear.activations import ACTIVATIONS, Name
from opwright.ops.builtin.linear.definition import PANEL_WIDTH
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

# Rows and columns are scaled to this Euclidean norm. By Cauchy-Schwarz their dot product then fits
# int32, with room for the rounding of DEEPEST elements.
NORM, DEEPEST = 46_000, 1 << 18
LARGEST_ELEMENT = 32_767
LOW_UNIT = 2.0**-16


def check_layout(rank: int, width: int, pair: int, sizes: tuple[int, int], spare: int) -> None:
    """Shared with the kernel. `sizes` are of `high` and `low`; `spare` is scales less columns."""
    is_by_pairs = rank == 4 and width == PANEL_WIDTH and pair == 2
    require(is_by_pairs and sizes[0] == sizes[1], "high and low must be [count, depth / 2, 32, 2]")
    require(spare == 0, "scales must have one value for each column")


def split_weights(panels: Array) -> tuple[Array, Array, Array]:
    """`high`, `low` and `scales` for Linear's panels, which must be finite and of even depth."""
    count, depth, _ = panels.shape
    high, low = (np.empty((count, depth // 2, PANEL_WIDTH, 2), np.int16) for _ in range(2))
    scales = np.empty((count, PANEL_WIDTH), np.float32)
    for index, panel in enumerate(panels):  # one at a time, to stay in the cache
        exact = panel.astype(np.float64)
        peaks = np.abs(exact).max(axis=0, initial=0)
        steps = np.maximum(np.linalg.norm(exact, axis=0) / NORM, peaks / (LARGEST_ELEMENT - 1))
        scales[index] = np.maximum(steps, np.finfo(np.float32).tiny)
        levels = (exact / scales[index]).reshape(depth // 2, 2, PANEL_WIDTH).swapaxes(1, 2)
        high[index] = np.rint(levels)
        low[index] = np.minimum(np.rint((levels - high[index]) / LOW_UNIT), LARGEST_ELEMENT)
    return high, low, scales.ravel()


def reference(
    x: Array,
    high: Array,
    low: Array,
    scales: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: Name = "none",
) -> Array:
    """[Linear](linear.md), whose kernel may multiply in 16 bits.

    The weights are `(high + low / 65536) * scales`, which is as exact as float32 and as large.
    `high[p, k, c, i]` belongs to row `2 * k + i` of column `32 * p + c`, and the Euclidean norm of
    a column of `high` may not pass 46,340. The kernel reads only `high`, and rounds each row of `x`
    to int16 in the same way. The decomposition is in float32.
    """
    width, pair = (1, 1, *high.shape)[-2:]
    columns = len(high) * width if high.ndim else 0
    check_layout(high.ndim, width, pair, (high.size, low.size), scales.size - columns)
    count, pairs = high.shape[:2]
    levels = high + low.reshape(high.shape) * LOW_UNIT
    panels = levels.swapaxes(2, 3).reshape(count, 2 * pairs, width) * scales.reshape(-1, 1, width)
    return linear.reference(x, panels.astype(np.float32), bias, residual, activation=activation)


def shapes(
    x: Spec,
    high: Spec,
    low: Spec,
    scales: Spec,
    bias: Spec | None,
    residual: Spec | None,
    *,
    activation: Name,
) -> list[Shape]:
    return linear.shapes(x, high, bias, residual, activation=activation)


def decompose(
    g: Builder,
    x: Value,
    high: Value,
    low: Value,
    scales: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    activation: Name,
) -> Value:
    high, low = (
        g.cast(g.Flatten(g.Transpose(each, perm=[1, 3, 0, 2]), axis=2), dtypes.FLOAT32)
        for each in (high, low)
    )
    weights = g.Mul(g.Add(high, g.Mul(low, LOW_UNIT)), scales)
    return linear.finish(g, g.MatMul(x, weights), bias, residual, activation)


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def weights(count: int, depth: int) -> tuple[Array, Array, Array]:
        return split_weights(normal(count, depth, PANEL_WIDTH))

    yield Sample(normal(1, 2), *weights(1, 2))
    yield Sample(normal(6), *weights(2, 6), normal(64))
    yield Sample(normal(3, 47, 602), *weights(11, 602), normal(352), normal(3, 47, 352))
    x, (high, low, scales), residual = normal(2, 300), weights(3, 300), normal(2, 96)
    for activation in ACTIVATIONS:
        yield Sample(x / 32, high, low, scales, None, residual, activation=activation)
    for odd in (0, np.inf, np.nan):
        row = np.where(np.arange(300) == 7, odd, 0).astype(np.float32)
        yield Sample(np.vstack([x, row]), high, low, scales)
    yield Sample(x[:0], high, low, scales)
    yield Sample(x[:, 1:], high, low, scales, raises="x has depth 299")
    yield Sample(x, high, low[1:], scales, raises="high and low must be")
    yield Sample(x, high, low, scales[1:], raises="scales must have")
    yield Sample(x, high, low, scales, x[0], raises="bias must have")


LINEAR16 = define_op(
    "Linear16",
    inputs={
        **{"x": np.float32, "high": np.int16, "low": np.int16},
        **dict.fromkeys(("scales", "bias", "residual"), np.float32),
    },
    outputs={"y": np.float32},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.linear16.cpu:linear16",
    samples=samples,
    row_inputs=("x", "residual"),
    rounds_to_16_bits=True,
)
