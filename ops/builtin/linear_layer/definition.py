"""What LinearLayer means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.linear_layer.activations import ACTIVATIONS, Name
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

WEIGHT_TYPES = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)


def check_weights(x_rank: int, depth: int, rank: int, weights_depth: int) -> None:
    """Shared with the kernel. The depths are x's last size and the weights' next-to-last."""
    require(x_rank > 0, "x needs at least one axis")
    require(rank == 2, "weights must be [depth, columns]")
    require(depth == weights_depth, "x has depth {}, but the weights have {}", depth, weights_depth)


def _affine(x: Array, weights: Array, bias: Array | None) -> Array:
    check_weights(x.ndim, (1, *x.shape)[-1], weights.ndim, (1, 1, *weights.shape)[-2])
    product: Array = x @ weights.astype(np.float32, copy=False)
    if bias is None:
        return product
    require(bias.shape == product.shape[-1:], "bias must have one value for each column")
    return np.asarray(product + bias)


def reference(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    up: Array | None = None,
    up_bias: Array | None = None,
    *,
    activation: Name = "none",
) -> Array:
    """`activation(x @ weights + bias) * (x @ up + up_bias) + residual`, computed in float32.

    `weights` is a matrix and `bias` a vector. With `up`, which has the shape of `weights`, it is
    the first half of a gated MLP. `residual` has the shape of the result.
    """
    result = ACTIVATIONS[activation].reference(_affine(x, weights, bias)).astype(np.float32)
    if up is None:
        require(up_bias is None, "up_bias needs up")
    else:
        require(up.shape == weights.shape, "up must have the shape of the weights")
        result = result * _affine(x, up, up_bias)
    if residual is not None:
        require(residual.shape == result.shape, "residual must have the shape of the result")
        result = result + residual
    return result


def shapes(x: Spec, weights: Spec, *others: Spec | None, activation: Name) -> list[Shape]:
    return [(*x.shape[:-1], weights.shape[-1] if weights.shape else None)]


def decompose(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    up: Value | None = None,
    up_bias: Value | None = None,
    *,
    activation: Name,
) -> Value:
    """The weights go straight into MatMul: onnxruntime keeps a copy for each node that it folds."""

    def affine(matrix: Value, vector: Value | None) -> Value:
        product = g.MatMul(x, g.cast(matrix, dtypes.FLOAT32))
        return product if vector is None else g.Add(product, vector)

    result = ACTIVATIONS[activation].decompose(g, affine(weights, bias))
    result = result if up is None else g.Mul(result, affine(up, up_bias))
    return result if residual is None else g.Add(result, residual)


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def matrix(depth: int, columns: int) -> Array:
        return np.asarray(normal(depth, columns) / depth**0.5, dtype)

    # Each choice of present inputs is a kernel to compile, so there are few of them.
    yield Sample(normal(2, 3), matrix(3, 4))
    yield Sample(normal(7), matrix(7, 64))
    x, weights = normal(3, 47, 601), matrix(601, 353)
    yield Sample(x[:0], weights)
    yield Sample(x[0, :13], weights)
    yield Sample(x[..., 1:], weights, raises="x has depth 600")
    yield Sample(x, weights[None], raises="weights must be")
    if dtype != dtypes.FLOAT32:
        yield Sample(x, weights)
        return
    bias, residual, up = normal(353), normal(3, 47, 353), matrix(601, 353)
    for activation in ACTIVATIONS:
        yield Sample(x, weights, bias, residual, up, -bias, activation=activation)
    yield Sample(x, weights, bias[1:], residual, up, bias, raises="bias must have")
    yield Sample(x, weights, bias, residual[0], up, bias, raises="residual must have")
    yield Sample(x, weights, bias, residual, up.T, bias, raises="up must have")


LINEAR_LAYER = define_op(
    "LinearLayer",
    inputs={
        **{"x": np.float32, "weights": "W", "bias": np.float32, "residual": np.float32},
        **{"up": "W", "up_bias": np.float32},
    },
    outputs={"y": np.float32},
    types={"W": WEIGHT_TYPES},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.linear_layer.cpu:linear_layer",
    samples=samples,
    row_inputs=("x", "residual"),
)
