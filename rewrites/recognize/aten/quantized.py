"""PyTorch's per-tensor quantized tensors, which become plain integers.

Such a tensor carries its scale and zero point, and an ONNX value cannot. So each operator that
needs them first gets both as two more inputs, from the operator that quantized the tensor. In
references they travel as metadata of the array's dtype, which NumPy keeps when it moves elements.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.models.graphs import describe, op_name
from opwright.ops.builtin.quantized_masked_fill.definition import reciprocal, saturate
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage, rule
from opwright.rewrites.recognize.aten.binding import QUANTIZED, bind
from opwright.rewrites.recognize.aten.schemas import all_schemas
from opwright.rewrites.recognize.aten.table import aten

# By PyTorch's codes for qint8, quint8 and qint32.
_STORAGE = {12: dtypes.INT8, 13: dtypes.UINT8, 14: dtypes.INT32}

QUANTIZING_OPS = ("aten::quantize_per_tensor", "aten::_make_per_tensor_quantized_tensor")
# Ops that need the scale and the zero point of a quantized first input.
_TAKE_PARAMETERS = ("masked_fill", "dequantize")
# Ops whose results have the same scale and zero point as that input.
_KEEP_PARAMETERS = frozenset(
    """
    alias chunk clone contiguous detach dsplit expand expand_as flatten flip gather hsplit index
    index_select masked_fill movedim narrow permute repeat reshape reshape_as select slice split
    split_with_sizes squeeze t tensor_split transpose unbind unflatten unsqueeze view view_as vsplit
    Expand Flatten Gather Identity Reshape SequenceAt Slice Split Squeeze Transpose Unsqueeze
    getitem swapaxes unsafe_chunk unsafe_split unsafe_view prim::ListUnpack
    """.split()
)
# Ops whose results are not quantized.
_DROP_PARAMETERS = frozenset(
    ["dequantize", "dim", "int_repr", "len", "numel", "size", "Shape", "Size"]
)


def parameters_of(array: Array) -> tuple[Array, Array] | None:
    """The scale and the zero point of a reference's quantized tensor."""
    metadata = array.dtype.metadata
    return None if metadata is None else metadata.get("quantization")


def as_scalar(g: Site, value: Value, dtype: DType) -> Value:
    if g.shape(value) != ():
        value = g.Reshape(value, np.zeros(0, np.int64))
    return g.cast(value, dtype)


def _storage_type(code: int) -> DType:
    if code not in _STORAGE:
        raise Decline(f"its dtype, number {code} in PyTorch, is not qint8, quint8 or qint32")
    return _STORAGE[code]


def _check_zero_point(zero_point: Array | None, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    if zero_point is not None and not limits.min <= zero_point.item() <= limits.max:
        raise Decline(f"the zero point {zero_point.item()} does not fit in {dtype}")


def _short_name(node: ir.Node) -> str:
    return op_name(node).removeprefix("aten::").strip("_")


def _check_readers(g: Site, quantized: Value) -> None:
    """Declines if the tensor goes anywhere that would take it for plain integers."""
    pending = [quantized]
    while pending:
        value = pending.pop()
        if value.is_graph_output() and value.graph is not g.facts.model.graph:
            raise Decline(f"the quantized tensor {value.name!r} leaves a subgraph or a function")
        for node, position in value.uses():
            name = _short_name(node)
            if position == 1 and name in ("expand_as", "reshape_as", "view_as"):
                continue  # for its shape alone
            is_known = name in _KEEP_PARAMETERS or name in _DROP_PARAMETERS
            lacks_parameters = name in _TAKE_PARAMETERS and QUANTIZED not in node.attributes
            if position or not is_known or lacks_parameters:
                raise Decline(f"{describe(node)} is not supported on a quantized tensor")
            if name in _KEEP_PARAMETERS:
                pending += node.outputs


def _with_checked_readers(entry: Rule) -> Rule:
    def apply(g: Site, node: ir.Node) -> Replacement:
        integers = entry.apply(g, node)
        _check_readers(g, node.outputs[0])
        return integers

    return dataclasses.replace(entry, apply=apply)


@rule(Stage.PREPARE, *(f"aten::{op}{end}" for op in _TAKE_PARAMETERS for end in ("", "_")))
def aten_quantization_parameters(g: Site, node: ir.Node) -> Replacement:
    """Give an operator on a quantized tensor that tensor's scale and zero point."""
    source = None if QUANTIZED in node.attributes else operands(node, 1)[0].producer()
    while source is not None and _short_name(source) in _KEEP_PARAMETERS:
        source = operands(source, 1)[0].producer()
    if source is None or op_name(source) not in QUANTIZING_OPS:
        return None
    overloads = all_schemas()[op_name(source).removeprefix("aten::")]
    parameters = bind(source, source.inputs, overloads)[1][1:3]
    inputs = [
        source.inputs[each] if isinstance(each, int) else g.const(each) for each in parameters
    ]
    attributes = [*node.attributes.values(), ir.AttrInt64(QUANTIZED, 1)]
    return g.emit(node.domain, node.op_type, [*node.inputs, *inputs], attributes, len(node.outputs))


def _make_reference(integers: Array, scale: Array, zero_point: Array) -> Array:
    parameters = scale.astype(np.float32).reshape(()), zero_point.astype(integers.dtype).reshape(())
    return integers.view(np.dtype(integers.dtype.type, metadata={"quantization": parameters}))


def _quantize_reference(x: Array, scale: Array, zero_point: Array, dtype: Array) -> Array:
    storage = _storage_type(dtype.item())
    limits, inverse = np.iinfo(storage), np.float32(1) / np.float32(scale.item())
    if storage == dtypes.INT32:
        levels, nan_level = x * inverse + np.float32(zero_point.item()), limits.min
    else:
        levels, nan_level = x.astype(np.float64) * inverse + zero_point.item(), limits.max
    levels = np.nan_to_num(np.rint(levels.astype(np.float32)).astype(np.float64), nan=nan_level)
    integers = np.asarray(np.clip(levels, limits.min, limits.max)).astype(storage)
    return _make_reference(integers, scale, zero_point)


@_with_checked_readers
@aten("quantize_per_tensor", _quantize_reference)
def quantize_per_tensor(
    g: Site, x: Value, scale: Value, zero_point: Value, dtype: Value
) -> Replacement:
    """QuantizeLinear would round other ways: it divides, and adds the zero point last."""
    storage = _storage_type(g.known(dtype))
    if g.dtype(x) != dtypes.FLOAT32:
        raise Decline("PyTorch quantizes only float32")
    _check_zero_point(g.constant(zero_point), storage)
    scale, zero_point = as_scalar(g, scale, dtypes.FLOAT32), as_scalar(g, zero_point, storage)
    inverse, limits = reciprocal(g, scale), np.iinfo(storage)
    # For 8 bits PyTorch uses a fused multiply-add, whose product only float64 can hold.
    is_fused = storage != dtypes.INT32 and not _is_fusion_harmless(g, inverse, zero_point)
    nan_level = limits.min if storage == dtypes.INT32 else limits.max
    if g.target.computes_in_float16 and (zero := g.constant(zero_point)) is not None:
        # Only whether the zero point is odd decides a tie. The rest would cost float16 its digits.
        odd = int(zero) % 2
        levels = g.Add(g.Round(g.Add(g.Mul(x, inverse), odd)), int(zero) - odd)
        return saturate(g, levels, storage, nan_level)
    wide = dtypes.FLOAT64 if is_fused else dtypes.FLOAT32
    levels = g.Add(g.Mul(g.cast(x, wide), g.cast(inverse, wide)), g.cast(zero_point, wide))
    return saturate(g, g.Round(g.cast(levels, dtypes.FLOAT32)), storage, nan_level)


def _is_fusion_harmless(g: Site, inverse: Value, zero_point: Value) -> bool:
    """A fused multiply-add rounds as two steps do if the product or the sum is exact."""
    factor = g.constant(inverse)
    is_power_of_two = factor is not None and np.frexp(factor)[0] == 0.5
    return bool(is_power_of_two or g.constant(zero_point) == 0)


@_with_checked_readers
@aten("_make_per_tensor_quantized_tensor", _make_reference)
def make_quantized(g: Site, x: Value, scale: Value, zero_point: Value) -> Replacement:
    if (storage := g.dtype(x)) not in _STORAGE.values():
        raise Decline(f"PyTorch has no quantized type that is stored as {storage}")
    _check_zero_point(g.constant(zero_point), storage)
    return x


def _dequantize_reference(x: Array) -> Array:
    if (parameters := parameters_of(x)) is None:
        if not dtypes.is_float(x.dtype):
            raise ValueError("its input has no scale and zero point")
        return x.astype(np.float32)
    scale, zero_point = parameters
    return np.asarray((x.astype(np.int32) - zero_point.astype(np.int32)).astype(np.float32) * scale)


@aten("dequantize", _dequantize_reference)
def dequantize(
    g: Site, x: Value, *, scale: Value | None = None, zero_point: Value | None = None
) -> Replacement:
    """Without DequantizeLinear, which invites a runtime to quantize the ops that follow."""
    if scale is None or zero_point is None:
        if not dtypes.is_float(g.dtype(x)):
            raise Decline(f"the scale and the zero point of {x.name!r} are not in the model")
        return g.cast(x, dtypes.FLOAT32)
    centred = g.Sub(g.cast(x, dtypes.INT32), as_scalar(g, zero_point, dtypes.INT32))
    return g.Mul(g.cast(centred, dtypes.FLOAT32), as_scalar(g, scale, dtypes.FLOAT32))


@aten("int_repr", lambda x: x.view(x.dtype.type))
def int_repr(g: Site, x: Value) -> Replacement:
    if g.dtype(x) not in _STORAGE.values():
        raise Decline(f"{x.name!r} is not a quantized tensor")
    return x
