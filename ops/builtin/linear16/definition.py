"""What Linear16 means. Stored files hold it; a rewrite writes LinearLayer16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.builtin.linear import definition as linear
from opwright.ops.builtin.linear.definition import PANEL_WIDTH
from opwright.ops.builtin.linear_layer import definition as layer
from opwright.ops.builtin.linear_layer.activations import ACTIVATIONS, Name
from opwright.ops.builtin.linear_layer16.definition import LARGEST_ELEMENT, scales_of
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

LOW_UNIT = 2.0**-16


def check_layout(rank: int, width: int, pair: int, sizes: tuple[int, int], spare: int) -> None:
    """Shared with the kernel. `sizes` are of `high` and `low`; `spare` is scales less columns."""
    is_by_pairs = rank == 4 and width == PANEL_WIDTH and pair == 2
    require(is_by_pairs and sizes[0] == sizes[1], "high and low must be [count, depth / 2, 32, 2]")
    require(spare == 0, "scales must have one value for each column")


def _split_weights(panels: Array) -> tuple[Array, Array, Array]:
    """`high`, `low` and `scales` for Linear's panels."""
    scales = scales_of(*panels)
    levels = panels.astype(np.float64) / scales.reshape(-1, 1, PANEL_WIDTH)
    levels = levels.reshape(len(panels), -1, 2, PANEL_WIDTH).swapaxes(2, 3)
    high = np.rint(levels)
    low = np.minimum(np.rint((levels - high) / LOW_UNIT), LARGEST_ELEMENT)
    return high.astype(np.int16, "C"), low.astype(np.int16, "C"), scales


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

    It is for stored files. `--precision 16` writes [LinearLayer16](linear_layer16.md).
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
    return layer.decompose(g, x, weights, bias, residual, activation=activation)


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def weights(count: int, depth: int) -> tuple[Array, Array, Array]:
        return _split_weights(normal(count, depth, PANEL_WIDTH))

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
