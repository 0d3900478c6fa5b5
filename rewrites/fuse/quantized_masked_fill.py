"""A masked fill between DequantizeLinear and QuantizeLinear, as QuantizedMaskedFill."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.graph.patterns import Match, is_no_op, op, steps_back, through
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.ops.builtin.quantized_masked_fill.definition import QUANTIZED_MASKED_FILL
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.masked_fill import FILL_OP

# Each Where that fills with one value has become a MaskedFill by now.
_FILLED = op(FILL_OP)(through(op.DequantizeLinear(...).named("real"), FILL_OP), ...)


class _Quantization(NamedTuple):
    dtype: DType
    scale: np.float32
    zero_point: int


@rule(Stage.FUSE, op.QuantizeLinear(_FILLED.named("filled"), ...).shared())
def fuse_quantized_masked_fill(g: Site, m: Match) -> Replacement:
    """Fill a quantized tensor directly, where it is dequantized, filled and quantized again."""
    dequantize = m.node("real")
    (result,) = operands(dequantize, 1)
    quantization = _quantization(g, m.node(), m.value)
    if quantization != _quantization(g, dequantize, result):
        raise Decline("the tensor is dequantized and quantized with different parameters")
    if not _survives_round_trip(quantization):
        raise Decline(f"with a scale of {quantization.scale}, quantizing again changes values")
    steps = steps_back(m["filled"], FILL_OP, is_no_op)
    for fill in reversed([node for node, _ in steps if not is_no_op(node)]):
        _, mask, value = operands(fill, 3)
        inputs = result, mask, value, quantization.scale, quantization.zero_point
        result = g.call(QUANTIZED_MASKED_FILL, *inputs, invert=fill.attributes.get_int("invert", 0))
    return result


def _quantization(g: Site, node: ir.Node, integers: Value) -> _Quantization:
    real = node.outputs[0] if integers is node.inputs[0] else operands(node, 1)[0]
    _, scale, zero_point = (*node.inputs, None)[:3]
    if (dtype := g.dtype(integers)) not in (dtypes.INT8, dtypes.UINT8):
        raise Decline(f"the tensor is {dtype}, not int8 or uint8")
    known_scale = g.constant(scale)
    known_zero = np.array(0) if zero_point is None else g.constant(zero_point)
    if known_scale is None or known_zero is None:
        raise Decline("the scale or the zero point is not a constant")
    if known_scale.size != 1 or known_zero.size != 1:
        raise Decline("the tensor has more than one scale")
    precision = node.attributes.get_int("precision", 0) or ir.DataType.FLOAT
    if {known_scale.dtype, g.dtype(real)} != {dtypes.FLOAT32} or precision != ir.DataType.FLOAT:
        raise Decline("the arithmetic is not in float32")
    return _Quantization(dtype, known_scale.flat[0], known_zero.item())


def _survives_round_trip(quantization: _Quantization) -> bool:
    """Tried on every integer. A subnormal scale fails, because a runtime may flush it to zero."""
    dtype, scale, zero_point = quantization
    limits = np.iinfo(dtype)
    centred = np.arange(limits.min, limits.max + 1, dtype=np.float32) - zero_point
    with np.errstate(all="ignore"):
        is_exact = np.array_equal(np.rint(centred * scale / scale), centred)
    return is_exact and bool(scale >= np.finfo(np.float32).tiny)
