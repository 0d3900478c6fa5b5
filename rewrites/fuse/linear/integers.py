"""A product of quantized activations and constant bytes, in each spelling, as IntegerLinear."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands, same_grid
from opwright.graph.patterns import Match, is_private, op, optional, steps_back
from opwright.graph.patterns.nodes import attribute_of
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.graphs import attribute_values, element_type
from opwright.ops.builtin.integer_linear.definition import GROUP, sums_of, to_panels
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.products import (
    INTEGER_LAYER,
    SHORTEST_SIDE,
    SMALLEST_SIDE,
    amended,
    call_integer_layer,
    swaps_axes,
)
from opwright.rewrites.fuse.linear.weights import contents, stored
from opwright.rewrites.lower.quantization import is_single
from opwright.rewrites.lower.reading import optional_inputs

_BYTES = (dtypes.INT8, dtypes.UINT8)
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_FIRST_OPSET_WITH_COLUMN_SCALES = 13


class _Weights(NamedTuple):
    matrix: Value
    scale: Value
    zero: Value | None
    is_transposed: bool = False


def _is_worth_it(g: Site, x: Value, matrix: Value) -> bool:
    sizes = [size for size in g.shape(matrix) or () if isinstance(size, int)]
    is_large = len(sizes) == 2 and sizes[0] * sizes[1] >= SMALLEST_SIDE**2
    is_fixed = is_constant(matrix, g.facts) and not is_constant(x, g.facts)
    return is_large and g.rank(matrix) == 2 and min(sizes) >= SHORTEST_SIDE and is_fixed


def _for_each_column(g: Site, value: Value, columns: int, what: str) -> Array:
    if not is_constant(value, g.facts):
        raise Decline(f"the {what} of its weights is not constant")
    array = contents(g, value)
    if array.shape not in ((), (1,), (columns,)):
        raise Decline(f"its weights do not have one {what} in all, or one for each column")
    return np.broadcast_to(array, columns)


def _layer(g: Site, x: Value, weights: _Weights, **others: Value | None) -> Value:
    if g.dtype(x) != dtypes.FLOAT32 or g.dtype(weights.scale) != dtypes.FLOAT32:
        raise Decline("its input or its scales are not float32")
    if g.dtype(weights.matrix) not in _BYTES:
        raise Decline(f"there is no kernel for weights of {g.dtype(weights.matrix)}")
    matrix = contents(g, weights.matrix)
    matrix = matrix.T if weights.is_transposed else matrix
    depth, columns = matrix.shape
    if depth % GROUP:
        raise Decline(f"its depth of {depth} is not a multiple of {GROUP}")
    scales = _for_each_column(g, weights.scale, columns, "scale")
    zeros = (
        _for_each_column(g, weights.zero, columns, "zero point")
        if weights.zero
        else np.zeros(1, int)
    )
    arrays = {"scales": scales, "sums": sums_of(matrix, zeros)}
    if zeros.any():
        arrays["zero_points"] = zeros
    inputs = {name: stored(g, array, weights.matrix, name) for name, array in arrays.items()}
    (result,) = call_integer_layer(
        g, {"x": x, "panels": _panels(g, weights, matrix), **inputs, **others}
    )
    return result


def _panels(g: Site, weights: _Weights, matrix: Array) -> Value:
    """Layers that share their weights, as in ALBERT, share the panels too."""
    origin = f"{weights.matrix.name}{'#transposed' * weights.is_transposed}"
    for known in g.facts.model.graph.initializers.values():
        if known.meta.get("panels of") == origin:
            return known
    panels = stored(g, to_panels(matrix), weights.matrix, "panels")
    panels.meta["panels of"] = origin
    return panels


def _bias(g: Site, bias: Value | None, columns: object) -> Value | None:
    if bias and g.shape(bias) != (columns,):
        raise Decline("its bias is not a vector with one value for each column")
    return bias


# Dynamic quantization.


def _dynamic_source(quantized: Value, scale: Value | None, zero: Value | None) -> Value:
    node = made_by(quantized, "DynamicQuantizeLinear")
    if node is None or list(node.outputs) != [quantized, scale, zero]:
        raise Decline("its input, scale and zero point are not those of one DynamicQuantizeLinear")
    return operands(node, 1)[0]


_SUMS = op.Cast(op.MatMulInteger("bytes", "weights", optional("x_zero"), optional("zero")))


@rule(Stage.FUSE_LATE, op.Mul(_SUMS, op.Mul("first", "second").shared()))
def fuse_integer_linear(g: Site, m: Match) -> Replacement:
    """Run DynamicQuantizeLinear, MatMulInteger and their scales on the IntegerLinear kernel."""
    if not _is_worth_it(g, m["bytes"], m["weights"]):
        return None
    x_scale, scale = sorted((m["first"], m["second"]), key=lambda each: is_constant(each, g.facts))
    x = _dynamic_source(m["bytes"], x_scale, m["x_zero"])
    return _layer(g, x, _Weights(m["weights"], scale, m["zero"]))


@rule(
    Stage.FUSE_LATE, "com.microsoft::DynamicQuantizeMatMul", "com.microsoft::MatMulIntegerToFloat"
)
def fuse_optimised_integer_linear(g: Site, node: ir.Node) -> Replacement:
    """Run onnxruntime's dynamically quantized products on the IntegerLinear kernel."""
    x, matrix, scale = operands(node, 3)
    if not _is_worth_it(g, x, matrix):
        return None
    if node.op_type == "DynamicQuantizeMatMul":
        zero, bias = optional_inputs(node, 3, 5)
    else:  # the optimiser may have swapped the scales
        x_scale, scale = sorted(operands(node, 4)[2:], key=lambda each: is_constant(each, g.facts))
        x_zero, zero, bias = optional_inputs(node, 4, 7)
        x = _dynamic_source(x, x_scale, x_zero)
    return _layer(g, x, _Weights(matrix, scale, zero), bias=_bias(g, bias, g.dim(matrix, 1)))


# QDQ pairs.


def _static_grid(g: Site, dequantize: ir.Node) -> tuple[Value, Value] | None:
    """The scale and the zero point as uint8, if it has one fixed grid of bytes."""
    dtype, given = element_type(dequantize.inputs[0]), (*dequantize.inputs, None)[1:3]
    scale, zero = (g.constant(each, 1) if each else np.zeros(1) for each in given)
    if dtype not in _BYTES or scale is None or zero is None or scale.dtype != dtypes.FLOAT32:
        return None
    # Within these, a value on the grid is sure to be quantized to its own byte again.
    if scale.size != 1 or not 1e-30 < scale.item() < 1e30:
        return None
    return g.const(scale.reshape(())), g.const(zero.item() - np.iinfo(dtype).min, dtypes.UINT8)


def _before_rounding(dequantize: ir.Node) -> Value:
    """The input of the pair, unless onnxruntime runs its maker and the pair's first half as one."""
    quantize = made_by(dequantize.inputs[0], "QuantizeLinear")
    if quantize is None or not same_grid(quantize, dequantize):
        return dequantize.outputs[0]
    (x,) = operands(quantize, 1)
    maker = x.producer()
    is_in_a_group = maker is not None and made_by(
        next(iter(maker.inputs), None), "DequantizeLinear"
    )
    is_plain = element_type(x) == dtypes.FLOAT32 and not quantize.attributes.get_int("precision")
    return x if is_plain and not is_in_a_group else dequantize.outputs[0]


@rule(Stage.FUSE_LATE, "MatMul", "Gemm")
def fuse_qdq_linear(g: Site, node: ir.Node) -> Replacement:
    """Run a product of dequantized activations and weights on the IntegerLinear kernel."""
    (left, right), get = operands(node, 2), attribute_values(node).get
    transposes = list(steps_back(right, "Transpose"))
    of_x = made_by(left, "DequantizeLinear")
    of_weights = made_by(transposes[-1][1] if transposes else right, "DequantizeLinear")
    if not of_x or not of_weights or not _is_worth_it(g, left, operands(of_weights, 1)[0]):
        return None
    (matrix, scale), (zero,) = operands(of_weights, 2), optional_inputs(of_weights, 2, 3)
    (bias,) = optional_inputs(node, 2, 3)
    if get("transA") or get("alpha", 1) != 1 or (bias and get("beta", 1) != 1):
        raise Decline("it transposes its input, or has an alpha or a beta")
    is_transposed = (bool(get("transB")) + sum(swaps_axes(step) for step, _ in transposes)) % 2 == 1
    axis = 0 if is_transposed else 1
    if not is_single(g, scale) and (attribute_of(g, of_weights, "axis") or 0) % 2 != axis:
        raise Decline("its weights have a scale for each row, and not for each column")
    if (grid := _static_grid(g, of_x)) is None:
        raise Decline("its input is not quantized to 8 bits with one constant scale")
    bias = _bias(g, bias, g.dim(matrix, axis))
    weights, x = _Weights(matrix, scale, zero, is_transposed), _before_rounding(of_x)
    result = _layer(g, x, weights, bias=bias, x_scale=grid[0], x_zero=grid[1])
    g.require_opset(_FIRST_OPSET_WITH_COLUMN_SCALES)
    return result


@rule(Stage.FUSE_LATE, "DequantizeLinear")
def fuse_linear_rounding(g: Site, node: ir.Node) -> Replacement:
    """Let IntegerLinear round its product, in place of the QDQ pair that follows it."""
    quantize = made_by(node.inputs[0], "QuantizeLinear")
    if quantize is None or not same_grid(quantize, node) or not is_private(quantize.outputs[0]):
        return None
    if any(reader.op_type in _PRODUCTS for reader in node.outputs[0].consumers()):
        return None  # which need the pair, to multiply in integers
    product = operands(quantize, 1)[0]
    if not (m := INTEGER_LAYER.match(g, product)) or not is_private(product):
        return None
    is_bare = "bias" not in m and "y_scale" not in m and m["activation"] == "none"
    is_plain = not quantize.attributes.get_int("precision") and node.graph is m.node().graph
    if not is_bare or not is_plain or (grid := _static_grid(g, node)) is None:
        return None
    return amended(g, m, y_scale=grid[0], y_zero=grid[1])
