"""What Norm means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value


def check_vector(rank: int, size: int, features: int) -> None:
    """Shared with the kernel."""
    require(rank == 1 and size == features, "scale and bias must have one value for each feature")


def reference(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    epsilon: float = 1e-5,
    centre: int = 1,
) -> Array:
    """Layer norm of `x + residual` over the last axis, or RMS norm if `centre` is 0.

    `scale` and `bias` are vectors, and `residual` has the shape of `x`.
    """
    require(x.ndim > 0, "x needs at least one axis")
    for vector in (scale, scale if bias is None else bias):
        check_vector(vector.ndim, vector.size, x.shape[-1])
    if residual is not None:
        require(residual.shape == x.shape, "residual must have the shape of the result")
        x = x + residual
    if not x.size:
        return x
    wide = x.astype(np.float64)
    wide -= wide.mean(-1, keepdims=True) if centre else 0
    scaled = wide / np.sqrt(np.square(wide).mean(-1, keepdims=True) + epsilon) * scale
    return np.asarray(scaled if bias is None else scaled + bias, np.float32)


def shapes(
    x: Spec, scale: Spec, bias: Spec | None, residual: Spec | None, *, epsilon: float, centre: int
) -> list[Shape]:
    return [x.shape]


def decompose(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    epsilon: float,
    centre: int,
) -> Value:
    """Spelled so that onnxruntime fuses it again."""
    x = x if residual is None else g.Add(x, residual)
    if centre and g.opset >= 17:
        return g.LayerNormalization(x, scale, bias, epsilon=epsilon)
    x = g.Sub(x, g.ReduceMean(x, [-1])) if centre else x
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), epsilon))
    scaled = g.Mul(g.Div(x, deviation), scale)
    return scaled if bias is None else g.Add(scaled, bias)


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def tensors(*shapes: tuple[int, ...]) -> list[Array]:
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    yield Sample(*tensors((2, 4), (4,)))
    yield Sample(*tensors((5,), (5,), (5,)), epsilon=0.5)
    x, scale, bias, residual = tensors((3, 47, 301), (301,), (301,), (3, 47, 301))
    for centre in (0, 1):
        yield Sample(x, scale, bias, residual, centre=centre)
        yield Sample(x * 1e4, scale, centre=centre)
    yield Sample(x[:0], scale)
    yield Sample(x, scale[1:], raises="scale and bias must have")
    yield Sample(x, scale, bias[None], raises="scale and bias must have")
    yield Sample(x, scale, bias, residual[0], raises="residual must have")


NORM = define_op(
    "Norm",
    inputs=dict.fromkeys(("x", "scale", "bias", "residual"), np.float32),
    outputs={"y": np.float32},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.norm.cpu:norm",
    samples=samples,
    row_inputs=("x", "residual"),
)
