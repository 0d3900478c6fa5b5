"""Casts between types that a target does not convert directly."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import operands, unquantized
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.opsets import runs_at_opset

# The first opset in which QuantizeLinear makes each.
_QUANTIZED_SINCE = {"int8": 10, "uint8": 10, "int16": 21, "uint16": 21}


@rule(Stage.LOWER, "Cast")
def cast_as_comparison(g: Site, node: ir.Node) -> Replacement:
    """Write a Cast to bool as a comparison with zero."""
    (x,) = operands(node, 1)
    dtype = g.dtype(x)
    if node.outputs[0].dtype != ir.DataType.BOOL or dtype.kind not in "iuf":
        return None
    return g.Not(g.Equal(x, 0)) if dtype.kind != "f" or g.opset >= 11 else None


@rule(Stage.LOWER, "Cast", order=Order.LATE)
def cast_in_steps(g: Site, node: ir.Node) -> Replacement:
    """Cast a small integer or bool by way of int32, and of QDQ nodes if only those convert it."""
    return by_way_of_int32(g, operands(node, 1)[0], g.dtype(node.outputs[0]))


def converted(g: Site, value: Value, dtype: DType, may_wrap: bool = True) -> Value:
    """As `g.cast`, in steps if the target needs that. Without `may_wrap`, every value must fit."""
    direct = g.cast(value, dtype)
    if direct is value or _is_accepted(g, direct):
        return direct
    return by_way_of_int32(g, value, dtype, may_wrap) or direct


def by_way_of_int32(g: Site, value: Value, dtype: DType, may_wrap: bool = True) -> Value | None:
    """None unless one of the two types fits int32, and the target takes every step."""
    source = g.dtype(value)
    is_small = source == dtypes.BOOL or source.name in _QUANTIZED_SINCE
    if not (is_small or dtype.name in _QUANTIZED_SINCE) or dtype == dtypes.BOOL:
        return None
    if dtypes.STRING in (source, dtype) or (whole := _as_int32(g, value)) is None:
        return None
    if dtype == dtypes.INT32 or _is_accepted(g, result := g.cast(whole, dtype)):
        return whole if dtype == dtypes.INT32 else result
    since = _QUANTIZED_SINCE.get(dtype.name)
    if since is None or not runs_at_opset(lambda aside: _quantized(aside, whole, dtype), since, g):
        return None
    g.require_opset(since)
    wraps = may_wrap and source.kind in "iu" and not np.can_cast(source, dtype)
    return _quantized(g, _low_bits(g, whole, dtype) if wraps else whole, dtype)


def _as_int32(g: Site, value: Value) -> Value | None:
    source = g.dtype(value)
    if source == dtypes.INT32:
        return value
    if _is_accepted(g, whole := g.cast(value, dtypes.INT32)):
        return whole
    if (earlier := unquantized(value)) is not None:
        return g.Min(g.Max(earlier, np.iinfo(source).min), np.iinfo(source).max)
    since = _QUANTIZED_SINCE.get(source.name)
    if since is None or not runs_at_opset(lambda aside: _dequantized(aside, value), since, g):
        return None
    g.require_opset(since)
    return _dequantized(g, value)


def _dequantized(g: Builder, value: Value) -> Value:
    floats = g.DequantizeLinear(value, np.float32(1), g.const(0, g.dtype(value)))
    return g.cast(floats, dtypes.INT32)


def _quantized(g: Builder, whole: Value, dtype: DType) -> Value:
    return g.QuantizeLinear(g.cast(whole, dtypes.FLOAT32), np.float32(1), g.const(0, dtype))


def _low_bits(g: Builder, whole: Value, dtype: DType) -> Value:
    """A Cast wraps around, where QuantizeLinear would saturate."""
    limits = np.iinfo(dtype)
    count = 1 << limits.bits
    rest = g.Sub(whole, g.Mul(g.Div(whole, count), count))
    rest = g.Where(g.Less(rest, limits.min), g.Add(rest, count), rest)
    return g.Where(g.Greater(rest, limits.max), g.Sub(rest, count), rest)


def _is_accepted(g: Site, value: Value) -> bool:
    producer = value.producer()
    return producer is None or g.target.objection(producer, g.facts) is None
