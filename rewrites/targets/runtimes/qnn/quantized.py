"""Where QDQ nodes go wrong.

QNN makes a scale and a zero point part of a tensor's type, and runs an op in integers if it stands
between QDQ pairs. A QuantizeLinear or a DequantizeLinear anywhere else is at risk.
"""

import onnx_ir as ir

from opwright.graph.facts import Facts, constant_of
from opwright.graph.matching import made_by, same_grid, unquantized
from opwright.models.graphs import op_name
from opwright.rewrites.targets.quirks import input_at
from opwright.rewrites.targets.runtimes.qnn.faults import fault

_MOVING = "Flatten Gather MaxPool Reshape Slice Squeeze Transpose Unsqueeze"
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _follows_dequantized(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is None or op_name(node) == "DequantizeLinear":
        return node is not None
    if node.op_type in ("Clip", "Relu") and _follows_dequantized(node.inputs[0]):
        return True
    return any(made_by(each, "DequantizeLinear") for each in node.inputs)


def _is_quantized_again(value: ir.Value, steps: int = 2) -> bool:
    """After at most an op and its activation."""
    readers = value.consumers()
    return any(op_name(each) == "QuantizeLinear" for each in readers) or any(
        steps and _is_quantized_again(each.outputs[0], steps - 1) for each in readers
    )


def _stands_apart(quantize: ir.Node) -> bool:
    if unquantized(quantize.outputs[0]) or _follows_dequantized(quantize.inputs[0]):
        return False
    return all(
        each.op_type == "DequantizeLinear" and not _is_quantized_again(each.outputs[0])
        for each in quantize.outputs[0].consumers()
    )


def _has_several_scales(node: ir.Node) -> bool:
    return constant_of(input_at(node, 1), 1) is None


@fault("QuantizeLinear", "does not round in a QuantizeLinear that stands apart from integer ops")
def _quantizes_apart(node: ir.Node, facts: Facts) -> bool:
    return _stands_apart(node)


@fault("QuantizeLinear", "quantizes only with one scale, and only for ops that dequantize with it")
def _quantizes_for_others(node: ir.Node, facts: Facts) -> bool:
    def is_quantized_op(reader: ir.Node) -> bool:
        if reader.op_type == "DequantizeLinear":
            return same_grid(node, reader)
        return reader.op_type.startswith("Q") or reader.op_type in _MOVING.split()

    (y,) = node.outputs
    return _has_several_scales(node) or not (
        unquantized(y) or all(map(is_quantized_op, y.consumers()))
    )


@fault("DequantizeLinear", "dequantizes only weights, inputs, and QDQ pairs beside integer ops")
def _dequantizes_apart(node: ir.Node, facts: Facts) -> bool:
    x = node.inputs[0]
    if x is None or x.const_value is not None:
        return False
    if source := made_by(x, "QuantizeLinear"):
        return not same_grid(source, node) or _stands_apart(source) or _has_several_scales(node)
    others = [each for each in x.consumers() if each.op_type == "DequantizeLinear"]
    is_whole_model = node.outputs[0].is_graph_output()
    has_one_grid = all(same_grid(node, each) for each in others) and not _has_several_scales(node)
    return not x.is_graph_input() or is_whole_model or not has_one_grid


@fault("DequantizeLinear", "takes several scales only by channel, for symmetric signed weights")
def _has_unusual_weights(node: ir.Node, facts: Facts) -> bool:
    x, zero = node.inputs[0], input_at(node, 2)
    if x is None or x.dtype is None or not _has_several_scales(node):
        return False
    zeros = constant_of(zero, 1 << 20)
    is_symmetric = x.dtype.is_signed() and (zero is None or (zeros is not None and not zeros.any()))
    are_weights = all(each.op_type in _WITH_WEIGHTS for each in node.outputs[0].consumers())
    return bool(node.attributes.get_int("block_size")) or not (is_symmetric and are_weights)


@fault("DequantizeLinear", "dequantizes int32 only as the bias of an op between QDQ pairs")
def _is_lone_bias(node: ir.Node, facts: Facts) -> bool:
    x, (y,) = node.inputs[0], node.outputs
    is_bias = all(use.idx == 2 and _is_quantized_again(use.node.outputs[0], 1) for use in y.uses())
    return x is not None and x.dtype == ir.DataType.INT32 and (y.is_graph_output() or not is_bias)


@fault(_MOVING, "moves quantized values only between a QDQ pair", only_rule="move-between-qdq")
def _moves_quantized(node: ir.Node, facts: Facts) -> bool:
    return bool(made_by(node.inputs[0], "QuantizeLinear")) and not unquantized(node.inputs[0])


@fault("Cast", "casts no result of a QuantizeLinear but uint8")
def _casts_quantized(node: ir.Node, facts: Facts) -> bool:
    source = made_by(node.inputs[0], "QuantizeLinear")
    return source is not None and source.outputs[0].dtype != ir.DataType.UINT8


QUIRKS = (
    _quantizes_apart,
    _quantizes_for_others,
    _dequantizes_apart,
    _has_unusual_weights,
    _is_lone_bias,
    _moves_quantized,
    _casts_quantized,
)
