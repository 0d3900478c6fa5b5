"""ONNX's quantized products, for targets that take only QDQ pairs or floats."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.quantization import (
    Grid,
    along_axis,
    as_float,
    dequantized,
    grid_at,
    is_single,
    quantized,
)
from opwright.rewrites.lower.reading import optional_inputs, widened
from opwright.rewrites.opsets import older_opset_that_runs

_LARGEST_STEP = 255
# A longer sum of products may overflow the op's own int32.
_DEEPEST_SUM = 2**31 // _LARGEST_STEP**2


@rule(Stage.LOWER, "QLinearConv")
def qlinear_conv_as_qdq(g: Site, node: ir.Node) -> Replacement:
    """Write QLinearConv as Conv between DequantizeLinear and QuantizeLinear."""
    x, x_scale, _, weights, weight_scale, *_ = operands(node, 8)
    (bias,) = optional_inputs(node, 8, 9)
    y = g.Conv(
        dequantized(g, x, grid_at(node, 1)),
        dequantized(g, weights, grid_at(node, 4), axis=0),
        bias and dequantized(g, bias, Grid(g.Mul(x_scale, weight_scale)), axis=0),
        **attribute_values(node),
    )
    return quantized(g, y, grid_at(node, 6), g.dtype(node.outputs[0]))


@rule(Stage.LOWER, "QLinearMatMul")
def qlinear_matmul_as_qdq(g: Site, node: ir.Node) -> Replacement:
    """Write QLinearMatMul as MatMul between DequantizeLinear and QuantizeLinear."""
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands(node, 8)
    if older_opset_that_runs(node, g.target, g.facts):
        return None
    if not is_single(g, y_scale):
        raise Decline("its result has more than one scale")

    def floats(x: Value, scale: Value, zero: Value, axis: int) -> Value:
        scale = widened(g, scale)
        if g.rank(scale) > 1:
            return g.Mul(g.Sub(as_float(g, x), as_float(g, zero)), scale)
        own_axis = None if is_single(g, scale) and is_single(g, zero) else g.rank(x) + axis
        return dequantized(g, x, Grid(scale, zero), own_axis)

    y = g.MatMul(floats(a, a_scale, a_zero, -2), floats(b, b_scale, b_zero, -1))
    return quantized(g, y, Grid(widened(g, y_scale), y_zero), g.dtype(y_zero))


@rule(Stage.LOWER, "MatMulInteger")
def matmul_integer_in_floats(g: Site, node: ir.Node) -> Replacement:
    """Compute MatMulInteger exactly with MatMul in float32."""
    a, b = operands(node, 2)
    a_zero, b_zero = optional_inputs(node, 2, 4)
    if a_zero is not None and g.rank(a_zero) == 1 and not is_single(g, a_zero):
        a_zero = g.Unsqueeze(a_zero, [1])  # one for each row
    weights = centred(g, b, b_zero)
    gain = _largest_gain(g, b, b_zero, (max(g.rank(b) - 2, 0),))
    return _exact_product(g, centred(g, a, a_zero), gain, lambda x: g.MatMul(x, weights))


@rule(Stage.LOWER, "ConvInteger")
def conv_integer_in_floats(g: Site, node: ir.Node) -> Replacement:
    """Compute ConvInteger exactly with Conv in float32."""
    x, kernels = operands(node, 2)
    x_zero, kernel_zero = optional_inputs(node, 2, 4)
    rank, attributes = g.rank(kernels), attribute_values(node)
    kernel_zero = kernel_zero and along_axis(g, kernel_zero, 0, rank)
    weights = centred(g, kernels, kernel_zero)
    gain = _largest_gain(g, kernels, kernel_zero, tuple(range(1, rank)))
    return _exact_product(
        g, centred(g, x, x_zero), gain, lambda part: g.Conv(part, weights, **attributes)
    )


def centred(g: Site, x: Value, zero: Value | None) -> Value:
    return as_float(g, x) if zero is None else g.Sub(as_float(g, x), as_float(g, zero))


def _largest_gain(g: Site, weights: Value, zero: Value | None, summed: tuple[int, ...]) -> int:
    """A bound on the sum of the magnitudes of the weights that meet in one result."""
    offsets = np.int16(0) if zero is None else g.constant(zero, largest=2**20)
    if weights.const_value is not None and offsets is not None:
        steps = np.abs(weights.const_value.numpy().astype(np.int16) - offsets)
        return int(steps.sum(summed, np.int64).max(initial=0))
    return _largest_gain_of_bytes(g, weights, summed)


def _largest_gain_of_bytes(g: Site, weights: Value, summed: tuple[int, ...]) -> int:
    sizes = [g.dim(weights, axis) for axis in summed]
    known = [size for size in sizes if isinstance(size, int)]
    return _LARGEST_STEP * (math.prod(known) if known == sizes else _DEEPEST_SUM)


def matmul_of_16_bits_in_floats(g: Site, a: Value, b: Value) -> Value:
    """The int32 product, from each byte of `b` in turn."""
    gain, x = _largest_gain_of_bytes(g, b, (max(g.rank(b) - 2, 0),)), as_float(g, a)
    high = g.Floor(g.Mul(as_float(g, b), 1 / 256))
    low = g.Sub(as_float(g, b), g.Mul(high, 256))

    def times(byte: Value) -> Value:
        return _exact_product(g, x, gain, lambda digit: g.MatMul(digit, byte), 2**16 - 1)

    return g.Add(times(low), g.Mul(times(high), 256))


def _exact_product(
    g: Site, x: Value, gain: int, multiply: Callable[[Value], Value], bound: int = _LARGEST_STEP
) -> Value:
    """float32 holds whole numbers up to 2**24. If a sum may pass that, x goes digit by digit."""
    floats, whole = ("float16", 2**11) if g.target.computes_in_float16 else ("float32", 2**24)
    largest_digit = whole // max(gain, 1)
    if largest_digit < 1:
        raise Decline(f"its sums are too long to be exact in {floats}")
    base = 1 << (largest_digit + 1).bit_length() - 1

    def product(rest: Value, largest: int) -> Value:
        if largest <= largest_digit:
            return g.cast(multiply(rest), dtypes.INT32)
        high = g.Floor(g.Mul(rest, 1 / base))
        low = g.cast(multiply(g.Sub(rest, g.Mul(high, base))), dtypes.INT32)
        return g.Add(low, g.Mul(product(high, -(-largest // base)), base))

    return product(x, bound)
