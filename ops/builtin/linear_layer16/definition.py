"""What LinearLayer16 means, and how its weights are scaled."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.linear_layer import definition as layer
from opwright.ops.builtin.linear_layer.activations import Name
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

# Rows and columns are scaled to this Euclidean norm. By Cauchy-Schwarz their dot product then fits
# int32, with room for the rounding of DEEPEST elements.
NORM, DEEPEST = 46_000, 1 << 18
LARGEST_ELEMENT = 32_767
_ROWS_AT_ONCE = 64


def check_scales(rank: int, size: int, columns: int) -> None:
    """Shared with the kernel."""
    require(rank == 1 and size == columns, "scales must have one value for each column")


def scales_of(*matrices: Array) -> Array:
    """The size of one int16 step in each column. It is not finite if the column is not."""
    scales = []
    for matrix in matrices:
        squares = peaks = np.zeros(matrix.shape[1])
        for start in range(0, len(matrix), _ROWS_AT_ONCE):  # to stay in the cache
            rows = np.abs(matrix[start : start + _ROWS_AT_ONCE].astype(np.float64))
            squares, peaks = squares + np.square(rows).sum(0), np.maximum(peaks, rows.max(0))
        scales.append(np.maximum(np.sqrt(squares) / NORM, peaks / (LARGEST_ELEMENT - 1)))
    return np.asarray(np.maximum(np.concatenate(scales), np.finfo(np.float32).tiny), np.float32)


def reference(
    x: Array,
    weights: Array,
    scales: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    up: Array | None = None,
    up_bias: Array | None = None,
    *,
    activation: Name = "none",
) -> Array:
    """[LinearLayer](linear_layer.md), whose kernel may multiply in 16 bits.

    `scales` has a value for each column of `weights`, and then for each of `up`. The kernel divides
    a column by its scale and rounds it to int16, after which its Euclidean norm may not pass
    46,340. It rounds each row of `x` in the same way. The decomposition is in float32.
    """
    result = layer.reference(x, weights, bias, residual, up, up_bias, activation=activation)
    check_scales(scales.ndim, scales.size, result.shape[-1] * (1 if up is None else 2))
    return result


def decompose(
    g: Builder, x: Value, weights: Value, scales: Value, *others: Value | None, activation: Name
) -> Value:
    return layer.decompose(g, x, weights, *others, activation=activation)


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    for sample in layer.samples(random, dtype):
        x, weights, *others = sample.inputs
        assert x is not None and weights is not None
        matrices = [each for each in (weights, *others[2:3]) if each is not None]
        scales = scales_of(*(each.reshape(each.shape[-2:]) for each in matrices))
        yield Sample(x, weights, scales, *others, raises=sample.raises, **sample.attributes)
    x = random.standard_normal((11, 300), np.float32)
    weights = random.standard_normal((300, 40)).astype(dtype)
    for odd in (0, np.inf, np.nan):
        row = np.where(np.arange(300) == 7, odd, 0).astype(np.float32)
        yield Sample(np.vstack([x, row]), weights, scales_of(weights))
    yield Sample(x, weights, scales_of(weights)[1:], raises="scales must have")


LINEAR_LAYER16 = define_op(
    "LinearLayer16",
    inputs={
        **{"x": np.float32, "weights": "W", "scales": np.float32},
        **{"bias": np.float32, "residual": np.float32, "up": "W", "up_bias": np.float32},
    },
    outputs={"y": np.float32},
    types={"W": layer.WEIGHT_TYPES},
    reference=reference,
    shapes=layer.shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.linear_layer16.cpu:linear_layer16",
    samples=samples,
    row_inputs=("x", "residual"),
    rounds_to_16_bits=True,
)
