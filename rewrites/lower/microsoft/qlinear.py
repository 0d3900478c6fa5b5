"""The ops of onnxruntime's QOperator form, as float ops between QDQ nodes.

onnxruntime fuses most of these back into its integer kernels when it loads the result.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering, window_of
from opwright.rewrites.lower.microsoft.layout import to_channels_first, to_channels_last
from opwright.rewrites.lower.quantization import Grid, as_float, dequantized, grid_at, quantized
from opwright.rewrites.lower.reading import optional_inputs

# The first opset whose QuantizeLinear and DequantizeLinear take 4 and 16 bits.
_MORE_WIDTHS = 21


def _floats(g: Site, node: ir.Node, position: int) -> Value:
    """An input that is followed by its scale and zero point."""
    if position >= len(node.inputs) or (x := node.inputs[position]) is None:
        raise Decline(f"it lacks its input {position}")
    return dequantized(g, x, grid_at(node, position + 1))


def _result(g: Site, node: ir.Node, y: Value, scale_position: int) -> Value:
    return quantized(g, y, grid_at(node, scale_position), g.dtype(node.outputs[0]))


@lowering("QuantizeLinear", "DequantizeLinear")
def microsoft_qdq(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's QuantizeLinear and DequantizeLinear as ONNX's."""
    (x,), (y,) = operands(node, 1), node.outputs
    integers, floats = (y, x) if node.op_type == "QuantizeLinear" else (x, y)
    if integers.dtype and integers.dtype.bitwidth in (4, 16):
        g.require_opset(_MORE_WIDTHS)
    if g.dtype(floats) != dtypes.FLOAT32:
        g.require_opset(19)
    axis = 1 if given["axis"] is None else given["axis"]
    if integers is y:
        return quantized(g, x, grid_at(node, 1), g.dtype(y), axis)
    return dequantized(g, x, grid_at(node, 1), axis)


@lowering("QLinearAdd", "QLinearMul")
def microsoft_qlinear_binary(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QLinearAdd and QLinearMul in QDQ form."""
    combine = g.Add if node.op_type == "QLinearAdd" else g.Mul
    return _result(g, node, combine(_floats(g, node, 0), _floats(g, node, 3)), 6)


@lowering("QLinearLeakyRelu", "QLinearSigmoid")
def microsoft_qlinear_activation(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QLinearLeakyRelu and QLinearSigmoid in QDQ form."""
    activate = g.Sigmoid if node.op_type == "QLinearSigmoid" else g.LeakyRelu
    return _result(g, node, activate(_floats(g, node, 0), **given), 3)


@lowering("QLinearSoftmax")
def microsoft_qlinear_softmax(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QLinearSoftmax in QDQ form."""
    x, (scale, zero) = _floats(g, node, 0), grid_at(node, 3)
    if not g.rank(x):
        raise Decline("its input has no axis")
    axis = given["axis"] % g.rank(x)
    if axis == g.rank(x) - 1:
        y = g.Softmax(x, axis=axis)
    elif given["opset"] < 13:  # which took all the axes from this one on
        y = g.Reshape(g.Softmax(g.Flatten(x, axis=axis), axis=1), g.Shape(x))
    else:
        g.require_opset(13)
        y = g.Softmax(x, axis=axis)
    # The kernel multiplies by the whole part of 1 / scale, where QuantizeLinear divides by scale.
    known = g.constant(scale)
    if known is None or np.floor(1 / known) != 1 / known:
        y, scale = g.Mul(y, g.Floor(g.Div(1.0, g.scalar(scale)))), g.const(1.0)
    return quantized(g, y, Grid(scale, zero), g.dtype(node.outputs[0]))


@lowering("QLinearConcat")
def microsoft_qlinear_concat(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QLinearConcat in QDQ form."""
    pieces = [_floats(g, node, position) for position in range(2, len(node.inputs), 3)]
    return _result(g, node, g.Concat(*pieces, axis=given["axis"]), 0)


@lowering("QLinearWhere")
def microsoft_qlinear_where(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QLinearWhere in QDQ form."""
    return _result(g, node, g.Where(node.inputs[0], _floats(g, node, 1), _floats(g, node, 4)), 7)


@lowering("QLinearAveragePool", "QLinearGlobalAveragePool")
def microsoft_qlinear_pool(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QLinearAveragePool and QLinearGlobalAveragePool in QDQ form."""
    is_last = given["channels_last"]
    x = dequantized(g, to_channels_first(g, operands(node, 1)[0], is_last), grid_at(node, 1))
    if node.op_type == "QLinearGlobalAveragePool":
        y = g.GlobalAveragePool(x)
    else:
        window = window_of(node)
        if given["ceil_mode"] and given["count_include_pad"]:
            window = _with_overhang_as_padding(given)
        y = g.AveragePool(x, count_include_pad=given["count_include_pad"], **window)
    return to_channels_last(g, _result(g, node, y, 3), is_last)


def _with_overhang_as_padding(given: Attributes) -> Attributes:
    """The kernel counts the part of a last window that passes the padding. AveragePool does not."""
    kernel = given["kernel_shape"]
    strides, pads = given["strides"] or [1] * len(kernel), given["pads"] or [0] * 2 * len(kernel)
    ends = [pad + stride - 1 for pad, stride in zip(pads[len(kernel) :], strides, strict=True)]
    if given["auto_pad"] != "NOTSET" or np.greater_equal(ends, kernel).any():
        raise Decline("with ceil_mode, its last window may start in the padding")
    return {"kernel_shape": kernel, "strides": strides, "pads": [*pads[: len(kernel)], *ends]}


@lowering("QLinearConv")
def microsoft_qlinear_conv(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's QLinearConv, whose channels may come last, as ONNX's."""
    x = to_channels_first(g, operands(node, 1)[0], given["channels_last"])
    y = g.QLinearConv(x, *node.inputs[1:], **window_of(node))
    return to_channels_last(g, y, given["channels_last"])


@lowering("QGemm")
def microsoft_qgemm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QGemm in QDQ form."""
    a, a_scale, _, b, b_scale, _ = operands(node, 6)
    bias, y_scale, _ = optional_inputs(node, 6, 9)
    if bias is not None:
        # The kernel adds the bias to the integer sums, before every factor.
        step = g.Mul(g.Mul(a_scale, given["alpha"]), b_scale)
        if g.shape(bias) == (g.dim(b, 0 if given["transB"] else 1),):
            bias = dequantized(g, bias, Grid(step), axis=0)
        else:
            bias = g.Mul(as_float(g, bias), step)
    weights = dequantized(g, b, grid_at(node, 4), axis=0 if given["transB"] else 1)
    g.require_opset(11 if bias is None else 0)
    y = g.Gemm(dequantized(g, a, grid_at(node, 1)), weights, bias, **given)
    return y if y_scale is None else _result(g, node, y, 7)
