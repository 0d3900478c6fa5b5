"""QuantizeLinear and DequantizeLinear, for targets without their types, zero points or blocks.

Every form here gives the same bits as the nodes that it replaces.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import made_by, operands, same_grid
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.models.graphs import attribute_values, op_name
from opwright.rewrites.engine.editing import RULE_KEY
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, graph_pass, rule
from opwright.rewrites.lower.quantization import (
    along_axis,
    as_float,
    grid_at,
    is_single,
    lazy_constant,
)
from opwright.rewrites.lower.reading import again, count_to
from opwright.rewrites.lower.standard.casts import by_way_of_int32
from opwright.rewrites.opsets import older_opset_that_runs
from opwright.rewrites.targets.objections import Severity

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_MOST_ZERO_POINTS = 2**26
# Their nodes are a DequantizeLinear, or are lowered to one and a float op.
_DEQUANTIZING = ("DequantizeLinear", "QLinear", "QGemm")
# These give the same result whether they come before or after a QuantizeLinear with one scale.
_MOVING = ("Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@rule(Stage.LOWER, *_MOVING, order=Order.FIRST)
def quantize_after_moving(g: Site, node: ir.Node) -> Replacement:
    """Reshape or pool the floats before they are quantized, which keeps a QDQ pair together."""
    source = made_by(node.inputs[0], "QuantizeLinear")
    if source is None or not _commutes(g, source, node):
        return None
    return _copy(g, source, _copy(g, node, source.inputs[0], *node.inputs[1:]), *source.inputs[1:])


@rule(Stage.LOWER, *_MOVING, order=Order.LAST)
def move_between_qdq(g: Site, node: ir.Node) -> Replacement:
    """Reshape or pool quantized values between a QDQ pair of their own grid."""
    source = made_by(node.inputs[0], "QuantizeLinear")
    if source is None or not _commutes(g, source, node):
        return None
    floats = g.DequantizeLinear(node.inputs[0], *source.inputs[1:])
    return _copy(g, source, _copy(g, node, floats, *node.inputs[1:]), *source.inputs[1:])


@rule(Stage.LOWER, *_MOVING, order=Order.LATE)
def move_integers_as_floats(g: Site, node: ir.Node) -> Replacement:
    """Move int8 values as floats, for a target on which only QDQ nodes convert them."""
    (x,) = operands(node, 1)
    if x.dtype != ir.DataType.INT8 or len(node.outputs) > 1:
        return None
    moved = _copy(g, node, _to_floats(g, x), *node.inputs[1:])
    return _to_integers(g, moved, _INT8) if _is_accepted(g, moved) else None


@rule(Stage.LOWER, "Concat", "Expand", "Split", "Tile", "Where", order=Order.LAST)
def select_integers_as_floats(g: Site, node: ir.Node) -> Replacement:
    """Join, split or choose int8 values as floats, where only QDQ nodes convert them."""
    if node.outputs[0].dtype != ir.DataType.INT8:
        return None
    floats = [
        _to_floats(g, each) if each and each.dtype == ir.DataType.INT8 else each
        for each in node.inputs
    ]
    results = again(g, node, floats)
    if not _is_accepted(g, results[0]):
        return None
    return [_to_integers(g, each, _INT8) for each in results]


@rule(Stage.LOWER, "DequantizeLinear")
def restate_quantized(g: Site, node: ir.Node) -> Replacement:
    """Shift 8-bit weights, or a QDQ pair, and their zero point to a type that the target takes."""
    x, scale = operands(node, 2)
    source, tensor = _paired_quantizer(node), x.const_value
    zeros = _zero_points(g, node)
    if x.dtype not in (ir.DataType.INT8, ir.DataType.UINT8) or zeros is None:
        return None
    if older_opset_that_runs(node, g.target, g.facts):
        return None
    # int8 and uint8 are the same grid, 128 apart.
    other, shift = (_UINT8, 128) if g.dtype(x) == _INT8 else (_INT8, -128)

    def forms() -> Iterator[tuple[Value, Value]]:
        zero = g.const((zeros + shift).astype(other))
        if source is not None:
            yield _copy(g, source, source.inputs[0], scale, zero, output_dtype=None), zero
        if tensor is not None:
            yield _shifted(g, tensor, shift, other), zero
        if tensor is not None and not node.attributes.get_int("block_size"):
            axis, rank = node.attributes.get_int("axis", 1), len(tensor.shape)
            shape = [-1, *[1] * (rank - 1 - axis % rank)] if zeros.size > 1 else []
            centred = tensor.numpy().astype(np.int16) - zeros.reshape(shape)
            if centred.min(initial=0) >= -128 and centred.max(initial=0) <= 127:
                yield g.const(centred.astype(_INT8)), g.const(np.zeros_like(zeros, _INT8))

    for integers, zero in forms():
        floats = _copy(g, node, integers, scale, zero)
        if _is_accepted(g, integers) and _is_accepted(g, floats):
            return floats
    return None


@rule(Stage.LOWER, "DequantizeLinear", order=Order.LATE)
def dequantize_as_arithmetic(g: Site, node: ir.Node) -> Replacement:
    """Dequantise with Cast, Sub and Mul. Constant integers under 8 bits are stored in 8."""
    x, scale = operands(node, 2)
    if older_opset_that_runs(node, g.target, g.facts):
        return None  # which keeps the weights small and the model's QDQ pairs whole
    if g.dtype(scale) not in dtypes.FLOATS:
        raise Decline(f"its scale is {g.dtype(scale)}")
    _require_exact_floats(g, x)
    source = made_by(x, "QuantizeLinear")
    if source is not None and not _is_accepted(g, x):
        steps = _rounded(g, source)
        g.warn(f"{g.target.name} takes no exact form of this QDQ pair, so it is computed in floats")
    else:
        steps = _unscaled_weights(g, node) or _to_floats(g, x)
    return _scaled(g, node, steps)


def _unscaled_weights(g: Site, node: ir.Node) -> Value | None:
    """A layer's integers as floats, by a node that onnxruntime does not fold.

    It would quantize float weights again, with a scale of its own, if they lay between QDQ pairs.
    """
    (x,), readers = operands(node, 1), node.outputs[0].consumers()
    layers = (each for each in readers if each.op_type in ("Conv", "ConvTranspose", "Gemm"))
    is_between_pairs = any(made_by(each.inputs[0], "DequantizeLinear") for each in layers)
    if x.const_value is None or g.dtype(x) not in (_INT8, _UINT8) or not is_between_pairs:
        return None
    floats = g.DequantizeLinear(x, np.float32(1), g.const(0, g.dtype(x)))
    return floats if _is_accepted(g, floats) else None


def _weights_of_float_products(graph: ir.Graph) -> Iterator[ir.Node]:
    """Each DequantizeLinear of the weights of a product whose activations lost their QDQ pair."""
    for node in graph:
        if op_name(node) in ("Gemm", "MatMul") and len(node.inputs) > 1:
            activations, weights = (
                made_by(node.inputs[0], "Mul"),
                made_by(node.inputs[1], "DequantizeLinear"),
            )
            written_by = activations and activations.metadata_props.get(RULE_KEY)
            if weights and written_by == dequantize_as_arithmetic.name:
                yield weights


@graph_pass(lambda graph: next(_weights_of_float_products(graph), None))
def dequantize_weights_too(g: Site, start: ir.Node) -> Mapping[Value, Value]:
    """Write a product's weights as arithmetic too, once its activations' QDQ pair is.

    onnxruntime would take the product for one with only quantized weights, and round its
    activations to 8 bits on a grid of its own.
    """
    replacements = {}
    for node in dict.fromkeys(_weights_of_float_products(g.facts.model.graph)):
        replacements[node.outputs[0]] = _scaled(g, node, as_float(g, operands(node, 1)[0]))
    if any(g.target.objection(node, g.facts) for node in g.nodes):
        raise Decline(f"{g.target.name} cannot cast the weights")
    return replacements


@rule(Stage.LOWER, "QuantizeLinear", order=Order.LATE)
def quantize_as_arithmetic(g: Site, node: ir.Node) -> Replacement:
    """Quantise to integers with Div, Round, Clip and Cast."""
    (y,) = node.outputs
    if older_opset_that_runs(node, g.target, g.facts):
        return None
    if _goes_with_its_readers(g, node):
        return None
    _require_exact_floats(g, y)
    return _to_integers(g, _rounded(g, node), g.dtype(y))


@rule(Stage.LOWER, "DynamicQuantizeLinear")
def dynamic_quantize_as_arithmetic(g: Site, node: ir.Node) -> Replacement:
    """Write DynamicQuantizeLinear as two reductions and arithmetic."""
    (x,) = operands(node, 1)
    lowest = g.Min(g.ReduceMin(x, keepdims=0), 0)
    span = g.Sub(g.Max(g.ReduceMax(x, keepdims=0), 0), lowest)
    # ONNX's function body divides by zero here. onnxruntime takes a scale of 1.
    scale = g.Where(g.Greater(span, 0), g.Div(span, 255), 1)
    zero = g.Round(g.Clip(g.Div(g.Neg(lowest), scale), 0, 255))
    steps = g.Clip(g.Add(g.Round(g.Div(x, scale)), zero), 0, 255)
    return [g.cast(steps, _UINT8), scale, g.cast(zero, _UINT8)]


@rule(Stage.LOWER, "AveragePool", order=Order.FIRST)
def count_padding_after_pooling(g: Site, node: ir.Node) -> Replacement:
    """Average dequantized values without their padding, and scale by each window's real share."""
    (x,) = operands(node, 1)
    if not node.attributes.get_int("count_include_pad") or not made_by(x, "DequantizeLinear"):
        return None
    means = _copy(g, node, x, count_include_pad=None)
    sizes = (g.size(x, axis) for axis in range(2, g.rank(x)))
    ones = g.Expand(g.const(1, g.dtype(x)), g.Concat([1, 1], *sizes, axis=0))
    return g.Mul(means, _copy(g, node, ones)) if _is_accepted(g, means) else None


def _require_exact_floats(g: Site, integers: Value) -> None:
    is_wide = g.dtype(integers).itemsize > 1 and integers.const_value is None
    if is_wide and g.target.computes_in_float16:
        raise Decline(f"float16 does not hold every {g.dtype(integers)}")


def _scaled(g: Site, node: ir.Node, steps: Value) -> Value:
    """The result of a DequantizeLinear, given its integers in float32."""
    scale, zero = grid_at(node, 1)
    if zero is not None and ((zeros := g.constant(zero)) is None or zeros.any()):
        steps = g.Sub(steps, _for_each_element(g, node, zero))
    return g.cast(g.Mul(steps, _for_each_element(g, node, scale)), g.dtype(node.outputs[0]))


def _rounded(g: Site, quantize: ir.Node) -> Value:
    """The result of a QuantizeLinear, as whole numbers in float32."""
    (x,), (scale, zero) = operands(quantize, 1), grid_at(quantize, 1)
    dtype, precision = quantize.outputs[0].dtype, quantize.attributes.get_int("precision", 0)
    if dtype is None or not dtype.is_integer():
        raise Decline("it does not quantize to integers")
    if g.dtype(scale) != dtypes.FLOAT32 or precision not in (0, ir.DataType.FLOAT):
        raise Decline("it does not divide in float32")
    steps = g.Round(g.Div(as_float(g, x), _for_each_element(g, quantize, scale)))
    if zero is not None:
        steps = g.Add(steps, _for_each_element(g, quantize, zero))
    return g.Clip(steps, float(dtype.min), float(dtype.max))


def _for_each_element(g: Site, node: ir.Node, parameter: Value) -> Value:
    """A scale or a zero point in float32, shaped to broadcast against the node's first input."""
    (x,), parameter = operands(node, 1), as_float(g, parameter)
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    if block:
        return g.Gather(parameter, g.Div(count_to(g, g.size(x, axis)), block), axis=axis)
    if is_single(g, parameter):
        return g.scalar(parameter)
    return along_axis(g, parameter, axis, g.rank(x))


def _zero_points(g: Site, node: ir.Node) -> Array | None:
    """As int16. None unless they are constant."""
    scale, zero = grid_at(node, 1)
    known = g.constant(zero or scale, _MOST_ZERO_POINTS)
    if known is None:
        return None
    return np.zeros(known.shape, np.int16) if zero is None else known.astype(np.int16)


def _paired_quantizer(node: ir.Node) -> ir.Node | None:
    """The QuantizeLinear before a DequantizeLinear, if the two have the same grid."""
    source = made_by(node.inputs[0], "QuantizeLinear")
    return source if source and same_grid(source, node) else None


def _commutes(g: Site, quantize: ir.Node, mover: ir.Node) -> bool:
    scale = g.constant(quantize.inputs[1], 1)
    is_rising = scale is not None and scale.size == 1 and scale.item() > 0
    return is_rising and mover.op_type in _MOVING and len(mover.outputs) == 1


def _goes_with_its_readers(g: Site, quantize: ir.Node) -> bool:
    """Whether the rules for its readers, which come later, will look through it and drop it."""
    (y,) = quantize.outputs
    if y.is_graph_output() or _is_accepted(g, g.DequantizeLinear(y, *grid_at(quantize, 1))):
        return False
    return all(
        (reader.op_type.startswith(_DEQUANTIZING) or _commutes(g, quantize, reader))
        and not _is_accepted(g, reader.outputs[0])
        for reader in y.consumers()
    )


def _to_floats(g: Site, integers: Value) -> Value:
    floats = as_float(g, integers)
    if integers.dtype != ir.DataType.INT8 or _is_accepted(g, floats):
        return floats
    unscaled = g.DequantizeLinear(integers, np.float32(1), np.int8(0))
    return unscaled if _is_accepted(g, unscaled) else floats


def _to_integers(g: Site, whole: Value, dtype: DType) -> Value:
    """The floats are whole numbers that fit the type."""
    if _is_accepted(g, integers := g.cast(whole, dtype)):
        return integers
    if _is_accepted(g, integers := g.QuantizeLinear(whole, np.float32(1), g.const(0, dtype))):
        return integers
    if (detour := by_way_of_int32(g, whole, dtype, may_wrap=False)) is not None:
        return detour
    raise Decline(f"{g.target.name} has no other way to make {dtype}")


def _is_accepted(g: Site, value: Value) -> bool:
    producer = value.producer()
    objection = None if producer is None else g.target.objection(producer, g.facts)
    return objection is None or objection.severity is Severity.UNAVOIDABLY_WRONG


def _shifted(g: Site, tensor: ir.TensorProtocol, shift: int, dtype: DType) -> Value:
    return lazy_constant(
        g,
        ir.DataType.from_numpy(dtype),
        tuple(tensor.shape.numpy()),
        lambda: (tensor.numpy().astype(np.int16) + shift).astype(dtype),
    )


def _copy(g: Site, node: ir.Node, *inputs: Value | None, **changes: Any) -> Value:
    """The node on other inputs. An attribute that is changed to None is dropped."""
    attributes = ir.convenience.convert_attributes(attribute_values(node) | changes)
    return g.emit("", node.op_type, inputs, attributes, 1)[0]
