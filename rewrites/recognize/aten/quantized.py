"""PyTorch's per-tensor quantized tensors, which become plain integers.

Such a tensor carries its scale and zero point, and an ONNX value cannot. So the rule that makes
one hands both, as two more inputs, to each operator downstream that needs them. In references
they travel as metadata of the array's dtype, which NumPy keeps wherever it only moves elements.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.models.graphs import describe, op_name
from opwright.ops.graph.builder import Decline, Value
from opwright.ops.quantized_masked_fill.definition import reciprocal, saturate
from opwright.rewrites.recognize.aten.binding import QUANTIZED
from opwright.rewrites.recognize.aten.table import aten
from opwright.rewrites.rule import Replacement, Rule, Site

# By PyTorch's codes for qint8, quint8 and qint32.
_STORAGE = {12: dtypes.INT8, 13: dtypes.UINT8, 14: dtypes.INT32}

# Ops that need the scale and the zero point of a quantized first input.
_TAKE_PARAMETERS = frozenset(["masked_fill", "dequantize"])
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


def _readers_of_parameters(g: Site, quantized: Value) -> list[ir.Node]:
    """Declines if the tensor goes anywhere that would take it for plain integers."""
    readers, pending = [], [quantized]
    while pending:
        value = pending.pop()
        if value.is_graph_output() and value.graph is not g.facts.model.graph:
            raise Decline(f"the quantized tensor {value.name!r} leaves a subgraph or a function")
        for node, position in value.uses():
            name = op_name(node).removeprefix("aten::").strip("_")
            if position == 1 and name in ("expand_as", "reshape_as", "view_as"):
                continue  # for its shape alone
            is_known = name in _KEEP_PARAMETERS or name in _DROP_PARAMETERS
            if position or not is_known:
                raise Decline(f"{describe(node)} is not supported on a quantized tensor")
            if name in _TAKE_PARAMETERS:
                readers.append(node)
            if name in _KEEP_PARAMETERS:
                pending += node.outputs
    return readers


def _handing_on_parameters(entry: Rule) -> Rule:
    """For an entry that gives the integers, the scale and the zero point of its one output."""

    def apply(g: Site, node: ir.Node) -> Replacement:
        integers, *parameters = cast(Sequence[Value], entry.apply(g, node))
        # The readers are edited last, when nothing can decline or need another opset.
        for reader in _readers_of_parameters(g, node.outputs[0]):
            reader.attributes.add(ir.AttrInt64(QUANTIZED, 1))
            count = len(reader.inputs)
            reader.resize_inputs(count + len(parameters))
            for position, parameter in enumerate(parameters, count):
                reader.replace_input_with(position, parameter)
        return integers

    return dataclasses.replace(entry, apply=apply)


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


@_handing_on_parameters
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
    wide = dtypes.FLOAT64 if is_fused else dtypes.FLOAT32
    levels = g.Add(g.Mul(g.cast(x, wide), g.cast(inverse, wide)), g.cast(zero_point, wide))
    nan_level = limits.min if storage == dtypes.INT32 else limits.max
    integers = saturate(g, g.Round(g.cast(levels, dtypes.FLOAT32)), storage, nan_level)
    return integers, scale, zero_point


def _is_fusion_harmless(g: Site, inverse: Value, zero_point: Value) -> bool:
    """A fused multiply-add rounds as two steps do if the product or the sum is exact."""
    factor = g.constant(inverse)
    is_power_of_two = factor is not None and np.frexp(factor)[0] == 0.5
    return bool(is_power_of_two or g.constant(zero_point) == 0)


@_handing_on_parameters
@aten("_make_per_tensor_quantized_tensor", _make_reference)
def make_quantized(g: Site, x: Value, scale: Value, zero_point: Value) -> Replacement:
    if (storage := g.dtype(x)) not in _STORAGE.values():
        raise Decline(f"PyTorch has no quantized type that is stored as {storage}")
    _check_zero_point(g.constant(zero_point), storage)
    return x, as_scalar(g, scale, dtypes.FLOAT32), as_scalar(g, zero_point, storage)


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
    centred = g.Sub(g.cast(x, dtypes.INT32), g.cast(zero_point, dtypes.INT32))
    return g.Mul(g.cast(centred, dtypes.FLOAT32), scale)


@aten("int_repr", lambda x: x.view(x.dtype.type))
def int_repr(g: Site, x: Value) -> Replacement:
    if g.dtype(x) not in _STORAGE.values():
        raise Decline(f"{x.name!r} is not a quantized tensor")
    return x
