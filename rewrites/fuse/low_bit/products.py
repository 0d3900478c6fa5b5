"""MatMulNBits, and a MatMul with weights that are dequantized by blocks."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import Match, capture, constant, op, optional
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.builtin.low_bit_linear import packing
from opwright.ops.builtin.low_bit_linear.definition import LOW_BIT_LINEAR
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.float16 import as_float32, narrowed
from opwright.rewrites.fuse.linear.products import swaps_axes
from opwright.rewrites.fuse.linear.weights import contents, is_replaceable, stored
from opwright.rewrites.lower.microsoft.coverage import COVERAGE
from opwright.rewrites.lower.reading import optional_inputs

INPUTS = [operand.name for operand in LOW_BIT_LINEAR.inputs]
_BITS_AND_OFFSETS = {
    ir.DataType.UINT4: (4, 0),
    ir.DataType.INT4: (4, 8),
    ir.DataType.UINT8: (8, 0),
    ir.DataType.INT8: (8, 128),
}


def call_low_bit(g: Builder, replaced: Value, given: dict[str, Any]) -> Value:
    """A LowBitLinear of these inputs and attributes, in the dtype of the value that it replaces."""
    inputs = [
        each if each is None or g.dtype(each) == dtypes.UINT8 else as_float32(g, each)
        for each in map(given.get, INPUTS)
    ]
    attributes = {name: value for name, value in given.items() if name not in INPUTS}
    return narrowed(g, g.call(LOW_BIT_LINEAR, *inputs, **attributes), g.dtype(replaced))


def _require_a_kernel(g: Builder, x: Value) -> None:
    if g.dtype(x) not in (dtypes.FLOAT32, dtypes.FLOAT16):
        raise Decline(f"there is no kernel for {g.dtype(x)}")


@rule(Stage.FUSE_LATE, "com.microsoft::MatMulNBits")
def fuse_low_bit_linear(g: Site, node: ir.Node) -> Replacement:
    """Run MatMulNBits on the LowBitLinear kernel."""
    known = COVERAGE[node.op_type].checked_attributes(node)
    (x, weights, scales), (zeros, groups, bias) = operands(node, 3), optional_inputs(node, 3, 6)
    _require_a_kernel(g, x)
    if groups is not None:
        raise Decline("its input g_idx is not supported")
    if not all(is_constant(each, g.facts) for each in (weights, scales, zeros)):
        raise Decline("its weights, scales or zero points are not constants")
    given = {name: known[name] for name in ("block_size", "bits", "accuracy_level")}
    given |= {"depth": known["K"], "columns": known["N"]}
    try:
        packing.check_format(known["K"], known["N"], known["bits"], known["block_size"])
    except ValueError as error:
        raise Decline(str(error)) from error
    kind = "float_zero_points" if zeros and g.dtype(zeros) != dtypes.UINT8 else "zero_points"
    given |= {"x": x, "weights": weights, "scales": scales, kind: zeros, "bias": bias}
    return [call_low_bit(g, node.outputs[0], given)]


_DEQUANTIZED = op.DequantizeLinear(
    constant("codes"),
    constant("scales"),
    optional("zeros"),
    axis=capture("axis"),
    block_size=capture("block"),
).where(lambda g, m: m["block"] and g.rank(m["codes"]) == 2)
_TRANSPOSED = op.Transpose(_DEQUANTIZED).named("transposed")


@rule(Stage.FUSE_LATE, op.MatMul("x", _DEQUANTIZED | _TRANSPOSED))
def fuse_dequantized_linear(g: Site, m: Match) -> Replacement:
    """Run a MatMul with weights that are dequantized by blocks on the LowBitLinear kernel."""
    x, codes, scales, zeros, block = map(m.get, ("x", "codes", "scales", "zeros", "block"))
    is_transposed = "transposed" in m and swaps_axes(m.node("transposed"))
    _require_a_kernel(g, x)
    if codes.const_value.dtype not in _BITS_AND_OFFSETS or made_by(x, "DequantizeLinear"):
        return None
    if m["axis"] % 2 != is_transposed or block < 0 or block % packing.SMALLEST_BLOCK:
        raise Decline("its blocks do not lie along the depth, or are no multiple of 16")
    if not all(is_replaceable(each) for each in (codes, scales, zeros) if each is not None):
        raise Decline("something else reads its weights, so the file would hold them twice")
    bits, offset = _BITS_AND_OFFSETS[codes.const_value.dtype]
    block_size = math.gcd(block, 1 << block.bit_length())

    def by_column(value: Value) -> Array:
        return contents(g, value) if is_transposed else contents(g, value).T

    def unsigned(array: Array) -> Array:
        return np.asarray(array.astype(np.int16) + offset, np.uint8)

    whole = unsigned(by_column(codes))
    (columns, depth), factors = whole.shape, by_column(scales)
    points = np.zeros(factors.shape, np.uint8) if zeros is None else by_column(zeros)
    if not whole.size or {factors.shape, points.shape} != {(columns, -(-depth // block))}:
        raise Decline("it does not have one scale and one zero point for each block")
    whole = np.pad(whole, [(0, 0), (0, -depth % block_size)]).reshape(columns, -1, block_size)
    owners = np.arange(whole.shape[1]) * block_size // block
    given = {"x": x, "depth": depth, "columns": columns, "block_size": block_size, "bits": bits}
    given["weights"] = stored(g, packing.pack(whole, bits), codes, "packed")
    given["scales"] = stored(g, factors[:, owners], scales, "by_column")
    if (unsigned(points) != 1 << (bits - 1)).any():
        packed = packing.pack(unsigned(points)[:, owners], bits)
        given["zero_points"] = stored(g, packed, zeros or codes, "zero_points")
    if block_size < block:
        g.warn(f"its blocks of {block} are stored as blocks of {block_size}, with more scales")
    elif "transposed" not in m:  # which onnxruntime runs as such a MatMulNBits
        given["accuracy_level"] = packing.INT8_ACTIVATIONS
    return [call_low_bit(g, m.value, given)]
