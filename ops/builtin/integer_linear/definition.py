"""What IntegerLinear means, and how its weights are laid out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.linear_layer.activations import ACTIVATIONS, Name
from opwright.ops.define import define_op
from opwright.ops.record import Sample, Scalar
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

PANEL_WIDTH = 32
# One instruction multiplies this many bytes of a row with as many of a column.
GROUP = 4
HIGHEST_BYTE = np.float32(255)
# From the panels' axes to [depth / 4, 4, panels, 32].
_TO_MATRIX = (1, 3, 0, 2)


def check_panels(x_shape: Any, panels_shape: Any, columns: int) -> None:
    """Shared with the kernel, as the other checks are."""
    require(len(x_shape) > 0, "x needs at least one axis")
    is_laid_out = len(panels_shape) == 4 and panels_shape[2] == PANEL_WIDTH
    require(is_laid_out and panels_shape[3] == GROUP, "panels must be [count, depth / 4, 32, 4]")
    count, depth = panels_shape[0], panels_shape[1] * GROUP
    require(x_shape[-1] == depth, "x has depth {}, but the panels have {}", x_shape[-1], depth)
    fits = count == (columns + PANEL_WIDTH - 1) // PANEL_WIDTH
    require(fits, "there are {} scales for {} panels", columns, count)


def check_vector(rank: int, size: int, columns: int) -> None:
    is_vector = rank == 1 and size == columns
    require(is_vector, "scales, sums, zero_points and bias must have one value for each column")


def check_grids(x_parts: int, y_parts: int, has_grid: bool, grid_size: int) -> None:
    """The parts are how many of a scale and its zero point are given."""
    require(x_parts != 1 and y_parts != 1, "a scale and its zero point go together")
    require(
        not has_grid or (grid_size == 2 and not x_parts), "grid must be two values, for x alone"
    )


def check_pieces(widths: Any, columns: int, outputs: int, has_residual: bool) -> None:
    if len(widths) == 0:
        require(outputs <= 2, "without widths, there are at most two outputs")
        return
    require(outputs == len(widths) and not has_residual, "widths need an output each, no residual")
    total = 0
    for width in widths:
        fits = 0 < width <= columns and total % PANEL_WIDTH == 0
        require(fits, "each piece must start a panel, and lie inside the result")
        total += width
    require(total == columns, "the widths add up to {}, but there are {} columns", total, columns)


def to_panels(weights: Array) -> Array:
    """From [depth, columns], where 4 divides the depth."""
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % PANEL_WIDTH)])
    split = padded.reshape(len(padded) // GROUP, GROUP, padded.shape[1] // PANEL_WIDTH, PANEL_WIDTH)
    return np.ascontiguousarray(split.transpose(np.argsort(_TO_MATRIX)))


def sums_of(weights: Array, zero_points: Array) -> Array:
    offsets = len(weights) * np.asarray(zero_points, np.int64)
    return np.asarray(weights.sum(0, np.int64) - offsets).astype(np.int32)


def grid_between(lowest: Any, highest: Any) -> tuple[np.float32, np.float32]:
    """The scale and zero point of a float32 range that holds 0, step by step as in onnxruntime."""
    scale = np.float32(1) if lowest == highest else (highest - lowest) / HIGHEST_BYTE
    zero = np.float32(0) - lowest / scale
    return scale, np.rint(zero) if zero < HIGHEST_BYTE else HIGHEST_BYTE


def _grid_of(x: Array) -> tuple[np.float32, np.float32]:
    return grid_between(*(each.reduce(x, None, initial=0) for each in (np.fmin, np.fmax)))


def _steps(x: Array, scale: Any, zero: Any) -> Array:
    """The quantized values less their zero point."""
    return np.asarray(np.fmin(np.fmax(np.rint(x / scale), -np.float32(zero)), HIGHEST_BYTE - zero))


def reference(
    x: Array,
    panels: Array,
    scales: Array,
    sums: Array,
    zero_points: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    grid: Array | None = None,
    x_scale: Array | None = None,
    x_zero: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    activation: Name = "none",
    widths: Sequence[int] = (),
    num_outputs: int,
) -> list[Array]:
    """`activation(quantized(x) @ weights + bias) + residual`, with exact sums of bytes.

    `x` is quantized to uint8 with `x_scale` and `x_zero`, or else over its own range, as by
    DynamicQuantizeLinear. With `y_scale` and `y_zero`, the product is rounded to that grid of uint8
    before the bias is added.

    `panels[p, d, c, i]` is the byte in row `4 * d + i` and column `32 * p + c`. A weight is that
    byte less its column's zero point, times its column's scale. `sums` must hold each column's sum
    of those differences. Columns past the last scale are ignored.

    `widths` cuts the result into outputs of that many columns, each of which starts a panel.
    Otherwise a second output may take the scale and zero point that DynamicQuantizeLinear finds for
    the result. The next node then need not search: its `grid` must be those two values for its `x`.
    """
    columns = scales.size
    check_panels(x.shape, panels.shape, columns)
    for vector in (scales, sums, zero_points, bias):
        if vector is not None:
            check_vector(vector.ndim, vector.size, columns)
    parts = [
        sum(each is not None for each in pair) for pair in ((x_scale, x_zero), (y_scale, y_zero))
    ]
    check_grids(parts[0], parts[1], grid is not None, np.size(grid if grid is not None else 0))
    check_pieces(widths, columns, num_outputs, residual is not None)
    matrix = panels.transpose(_TO_MATRIX).reshape(x.shape[-1], len(panels) * PANEL_WIDTH)
    weights = matrix[:, :columns].astype(np.float64) - (0 if zero_points is None else zero_points)
    with np.errstate(all="ignore"):
        scale, zero = _grid_of(x) if x_scale is None else (x_scale, x_zero)
        exact = (_steps(x, scale, zero) @ weights).astype(np.int64).astype(np.int32)
        result = exact.astype(np.float32) * (scale * scales)
        result = result if y_scale is None else _steps(result, y_scale, y_zero) * y_scale
        result = result if bias is None else result + bias
        result = ACTIVATIONS[activation].reference(result).astype(np.float32)
        if residual is not None:
            require(residual.shape == result.shape, "residual must have the shape of the result")
            result = result + residual
        if len(widths):
            return np.split(result, np.cumsum(widths)[:-1], axis=-1)
        return [result, np.array(_grid_of(result))][:num_outputs]


def shapes(
    x: Spec,
    panels: Spec,
    scales: Spec,
    *others: Spec | None,
    activation: Name,
    widths: Sequence[int],
    num_outputs: int,
) -> list[Shape]:
    if len(widths):
        return [(*x.shape[:-1], width) for width in widths]
    both: list[Shape] = [(*x.shape[:-1], scales.shape[0] if scales.shape else None), (2,)]
    return both[:num_outputs]


def row_inputs(*inputs: Spec | None, **attributes: Any) -> tuple[str, ...]:
    """A range that is found on each run ties all the rows together."""
    *_, x_scale, _, _, _ = inputs
    has_grid = attributes["num_outputs"] > max(len(attributes["widths"]), 1)
    return () if x_scale is None or has_grid else ("x", "residual")


def decompose(
    g: Builder,
    x: Value,
    panels: Value,
    scales: Value,
    sums: Value,
    zero_points: Value | None,
    bias: Value | None,
    residual: Value | None,
    grid: Value | None,
    x_scale: Value | None,
    x_zero: Value | None,
    y_scale: Value | None,
    y_zero: Value | None,
    *,
    activation: Name,
    widths: Sequence[int],
    num_outputs: int,
) -> list[Value]:
    """In the spellings of onnxruntime's quantizer, which its optimiser fuses again."""
    weights, columns = g.Flatten(g.Transpose(panels, perm=_TO_MATRIX), axis=2), g.dim(scales, 0)
    if not isinstance(columns, int) or columns % PANEL_WIDTH:
        weights = g.Slice(weights, [0], g.size(scales, 0), [1])
    if x_scale is None:
        quantized, scale, zero = g.multi("DynamicQuantizeLinear", 3, x)
        exact = g.MatMulInteger(quantized, weights, zero, zero_points)
        result = g.Mul(g.cast(exact, dtypes.FLOAT32), g.Mul(scale, scales))
    else:
        floats = g.DequantizeLinear(weights, scales, zero_points, axis=1)
        result = g.MatMul(_write_rounding(g, x, x_scale, x_zero), floats)
    result = result if y_scale is None else _write_rounding(g, result, y_scale, y_zero)
    result = result if bias is None else g.Add(result, bias)
    result = ACTIVATIONS[activation].decompose(g, result)
    result = result if residual is None else g.Add(result, residual)
    if len(widths):
        return g.split(result, list(widths), -1, len(widths))
    if num_outputs == 1:
        return [result]
    # onnxruntime merges this node with the like one of the reader, so the range is found once.
    _, scale, zero = g.multi("DynamicQuantizeLinear", 3, result)
    return [result, g.stack([scale, g.cast(zero, dtypes.FLOAT32)], 0)]


def _write_rounding(g: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def layer(depth: int, columns: int, has_zero_points: bool = False) -> list[Array | None]:
        # Seven bits, because onnxruntime's own sums of int8 saturate on some CPUs.
        lowest, highest = (-64, 64) if dtype == dtypes.INT8 else (0, 256)
        weights = random.integers(lowest, highest, (depth, columns)).astype(dtype)
        zeros = random.integers(lowest, highest, columns).astype(dtype) * has_zero_points
        scales = np.asarray(2.0 ** random.integers(-12, -9, columns), np.float32)
        vectors = [scales, sums_of(weights, zeros), zeros if has_zero_points else None]
        return [to_panels(weights), *vectors, normal(columns)]

    # Each choice of present inputs is a kernel to compile, so there are few of them.
    x, residual = normal(3, 91, 260), normal(3, 91, 353)
    if dtype == dtypes.UINT8:  # with powers of two, so that every runtime rounds the product alike
        grids = np.float32(2**-5), np.uint8(99), np.float32(2**-1), np.uint8(131)
        yield Sample(x, *layer(260, 353), residual, None, *grids, activation="relu")
        return
    small, plain = normal(3, 7, 100), layer(100, 77)
    yield Sample(normal(2, 4), *layer(4, 3))
    yield Sample(normal(8), *layer(8, 64))
    yield Sample(small * 0, *plain)
    yield Sample(small[:0], *plain)
    yield Sample(small, *plain, widths=[32, 32, 13], num_outputs=3)
    yield Sample(small, *plain, widths=[40, 37], num_outputs=2, raises="must start a panel")
    yield Sample(small, *plain, widths=[32, 32], num_outputs=2, raises="the widths add up")
    yield Sample(small[..., 1:], *plain, raises="x has depth 99")
    yield Sample(small, layer(100, 64)[0], *plain[1:], raises="77 scales for 2 panels")
    yield Sample(small, *plain[:-1], normal(5), raises="one value for each column")
    full = layer(260, 353, has_zero_points=True)
    for activation in ACTIVATIONS:
        yield Sample(x, *full, residual, np.array(_grid_of(x)), activation=activation)
    grid = np.array(_grid_of(x[0]))
    yield Sample(x[0], *full, residual[0], grid, num_outputs=2)
    yield Sample(x[0], *full, residual, grid, raises="residual must have")
    yield Sample(x, *full, residual, grid[:1], raises="grid must be")


INTEGER_LINEAR = define_op(
    "IntegerLinear",
    inputs={
        **{"x": np.float32, "panels": "W", "scales": np.float32, "sums": np.int32},
        **{"zero_points": "W", "bias": np.float32, "residual": np.float32, "grid": np.float32},
        **{"x_scale": Scalar(np.float32), "x_zero": Scalar(np.uint8)},
        **{"y_scale": Scalar(np.float32), "y_zero": Scalar(np.uint8)},
    },
    outputs={"y": np.float32},
    types={"W": (np.int8, np.uint8)},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.integer_linear.cpu:integer_linear",
    samples=samples,
    row_inputs=row_inputs,
)
