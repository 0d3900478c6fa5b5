"""What Linear means. Stored files hold it; a rewrite writes LinearLayer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer import definition as layer
from opwright.ops.builtin.linear_layer.activations import ACTIVATIONS, Name
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

PANEL_WIDTH = 32


def check_panels(x_rank: int, depth: int, panel_rank: int, panel_depth: int, width: int) -> None:
    """Shared with the kernel. The sizes are those of last and next-to-last axes."""
    require(x_rank > 0, "x needs at least one axis")
    require(panel_rank == 3 and width == PANEL_WIDTH, "panels must be [count, depth, 32]")
    require(depth == panel_depth, "x has depth {}, but the panels have {}", depth, panel_depth)


def from_panels(panels: Array) -> Array:
    count, depth, width = panels.shape
    return panels.swapaxes(0, 1).reshape(depth, count * width)


def reference(
    x: Array,
    panels: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: Name = "none",
) -> Array:
    """`activation(x @ weights + bias) + residual`, with the weights in panels.

    `panels[p]` is `weights[:, 32 * p : 32 * p + 32]`. `bias` is a vector, and `residual` has the
    shape of the result.

    It is for stored files. `--fuse` writes [LinearLayer](linear_layer.md).
    """
    panel_depth, width = (1, 1, *panels.shape)[-2:]
    check_panels(x.ndim, (1, *x.shape)[-1], panels.ndim, panel_depth, width)
    return layer.reference(x, from_panels(panels), bias, residual, activation=activation)


def shapes(
    x: Spec, panels: Spec, bias: Spec | None, residual: Spec | None, *, activation: Name
) -> list[Shape]:
    count = panels.shape[0] if panels.shape else None
    return [(*x.shape[:-1], count * PANEL_WIDTH if isinstance(count, int) else None)]


def decompose(
    g: Builder,
    x: Value,
    panels: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    activation: Name,
) -> Value:
    weights = g.Flatten(g.Transpose(panels, perm=[1, 0, 2]), axis=1)
    return layer.decompose(g, x, weights, bias, residual, activation=activation)


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def tensors(*shapes: tuple[int, ...]) -> list[Array]:
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    yield Sample(*tensors((1, 2), (1, 2, 32)))
    yield Sample(*tensors((7,), (2, 7, 32), (64,)))
    yield Sample(*tensors((3, 47, 601), (11, 601, 32), (352,), (3, 47, 352)))
    x, panels, residual = tensors((2, 300), (3, 300, 32), (2, 96))
    yield Sample(x, panels, None, residual)
    for activation in ACTIVATIONS:
        yield Sample(x / 8, panels, None, residual, activation=activation)
    yield Sample(x[:0], panels)
    yield Sample(x[:, 1:], panels, raises="x has depth 299")
    yield Sample(x, panels[..., 1:], raises="panels must be")
    yield Sample(x, panels, x[0], raises="bias must have")
    yield Sample(x, panels, None, residual.T, raises="residual must have")


LINEAR = define_op(
    "Linear",
    inputs=dict.fromkeys(("x", "panels", "bias", "residual"), np.float32),
    outputs={"y": np.float32},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.linear.cpu:linear",
    samples=samples,
    row_inputs=("x", "residual"),
)
