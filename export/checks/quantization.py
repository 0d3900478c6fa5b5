"""Quantization scales that were calibrated on a mask's fill value."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opwright.export.checks.warning import ExportWarning
from opwright.graph.facts import constant_of
from opwright.models import dtypes
from opwright.models.graphs import describe, element_type

# A chosen value this large is taken for a fill. A term or a factor must be larger and negative,
# like BERT's -10000, because arithmetic has other uses for large numbers.
_SMALLEST_CHOSEN_FILL = 1e3
_SMALLEST_ADDED_FILL = 9e3
_LARGEST_MASK = 1 << 24

_CHOOSING = ("Where", "MaskedFill")
_COMBINING = (*_CHOOSING, "Add", "Sub", "Sum")
_CONVERTING = ("QuantizeLinear", "DequantizeLinear")
_CARRYING = frozenset(
    [
        "Cast",
        "CastLike",
        "Clip",
        "Concat",
        "ConstantOfShape",
        "Div",
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Max",
        "Mul",
        "Pad",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Trilu",
        "Unsqueeze",
    ]
).union(_COMBINING, _CONVERTING)


class _Fill(NamedTuple):
    """A tensor in which a mask has replaced some elements with a fill value."""

    magnitude: float
    has_data: bool
    """Whether the other places hold data, and not just the zeros of an additive mask."""


def ruined_scales(nodes: Sequence[ir.Node]) -> Iterator[ExportWarning]:
    if not any(_output_scale(node) for node in nodes):
        return
    fills: dict[ir.Value, _Fill] = {}
    ruined: dict[ir.Node, float] = {}
    for node in nodes:
        if fill := _fill_of(node, fills):
            fills |= dict.fromkeys(node.outputs, fill)
            if (scale := _ruined_scale(node, fill)) is not None:
                ruined[node] = scale
    if not ruined:
        return
    # A tensor is quantized if its producer or any of its readers is, so all must be excluded.
    involved = _connected(list(ruined), fills)
    names = tuple(
        _float_name(node)
        for node in nodes
        if node in involved and node.op_type not in (*_CONVERTING, "Constant", "Shape")
    )
    first, scale = next(iter(ruined.items()))
    others = f" (and {len(ruined) - 1} more)" * (len(ruined) > 1)
    yield ExportWarning(
        "quantized-mask",
        describe(first),
        f"its scale, {scale:.3g}{others}, was calibrated on a mask's fill value, so the values "
        "that are not masked are rounded away",
        f"Quantize the float model again with nodes_to_exclude={list(names)}."
        if all(names)
        else "Name the float model's nodes, quantize it again and check that for those to exclude.",
        names if all(names) else (),
    )


def _is_fused(node: ir.Node) -> bool:
    """QLinearAdd and its kin, which take a scale and a zero point after each operand."""
    return node.op_type.startswith("QLinear")


def _float_name(node: ir.Node) -> str:
    return (node.name or "").removesuffix("_quant" if _is_fused(node) else "")


def _output_scale(node: ir.Node) -> ir.Value | None:
    if node.op_type == "QuantizeLinear":
        return node.inputs[1]
    if node.op_type in ("QLinearAdd", "QLinearMul", "QLinearWhere"):
        return node.inputs[6 + (node.op_type == "QLinearWhere")]
    return None


def _ruined_scale(node: ir.Node, fill: _Fill) -> float | None:
    scales, dtype = constant_of(_output_scale(node)), element_type(node.outputs[0])
    if scales is None or scales.size == 0:
        return None
    scale = float(scales.astype(np.float64).max())
    levels = 2 ** ml_dtypes.iinfo(dtype).bits if dtype in dtypes.INTEGERS else 256
    spans_fill = scale * levels >= min(fill.magnitude / 2, _SMALLEST_ADDED_FILL)
    return scale if not math.isfinite(scale) or (fill.has_data and spans_fill) else None


def _fill_of(node: ir.Node, fills: dict[ir.Value, _Fill]) -> _Fill | None:
    op = node.op_type.removeprefix("QLinear")
    if op not in _CARRYING:
        return None
    operands = _operands(node, op)
    found = [fills[value] for value, _ in operands if value in fills]
    has_data = any(fill.has_data for fill in found)
    magnitudes = [fill.magnitude for fill in found]
    if op == "ConstantOfShape" and (tensor := node.attributes.get_tensor("value")) is not None:
        magnitudes += _fill_magnitudes(tensor.numpy(), op)
    for value, quantization in operands:
        if (constant := _dequantized(value, quantization)) is not None:
            magnitudes += _fill_magnitudes(constant, op)
        elif op in _COMBINING and value not in fills and not _is_uniform(value):
            has_data = True
    return _Fill(max(magnitudes), has_data) if magnitudes else None


def _operands(node: ir.Node, op: str) -> list[tuple[ir.Value, Sequence[ir.Value | None]]]:
    """The inputs that carry numbers, each with its scale and zero point if it has them."""
    inputs = node.inputs[op == "Where" :]
    if op == "DequantizeLinear":
        groups = [inputs]
    elif _is_fused(node):
        groups = [
            inputs[i : i + 3] for i in ((0, 3) if op != "Concat" else range(2, len(inputs), 3))
        ]
    else:
        groups = [[value] for value in inputs[: 1 if op == "QuantizeLinear" else None]]
    return [
        (value, rest)
        for value, *rest in filter(None, groups)
        if value is not None and (rest or element_type(value) != dtypes.BOOL)
    ]


def _dequantized(value: ir.Value, quantization: Sequence[ir.Value | None]) -> dtypes.Array | None:
    constant = constant_of(value, _LARGEST_MASK)
    if constant is None or not quantization:
        return constant
    scale, zero_point = (constant_of(each) for each in [*quantization, None][:2])
    if scale is None or scale.size != 1 or constant.size == 0:
        return None
    if not np.isfinite(scale).all():
        return np.array(-np.inf)
    offset = 0 if zero_point is None else float(zero_point.flat[0])
    return (np.array([constant.min(), constant.max()], np.float64) - offset) * float(scale.flat[0])


def _fill_magnitudes(constant: dtypes.Array, op: str) -> list[float]:
    if not dtypes.is_float(constant.dtype) or constant.size == 0 or op in ("Clip", "Max", "Div"):
        return []
    lowest, highest = float(constant.min()), float(constant.max())
    if op in _CHOOSING:
        return [size for size in (-lowest, highest) if size >= _SMALLEST_CHOSEN_FILL]
    return [-lowest] if -lowest >= _SMALLEST_ADDED_FILL else []


def _is_uniform(value: ir.Value) -> bool:
    """A constant that was quantized or broadcast."""
    producer = value.producer()
    if producer is None or producer.op_type not in (*_CONVERTING, "Expand", "Cast", "CastLike"):
        return value.const_value is not None or bool(
            producer and producer.op_type == "ConstantOfShape"
        )
    return producer.inputs[0] is not None and _is_uniform(producer.inputs[0])


def _connected(seeds: list[ir.Node], fills: dict[ir.Value, _Fill]) -> set[ir.Node]:
    """The nodes that make or read the filled tensors around `seeds`."""
    reached: set[ir.Node] = set()
    seen: set[ir.Value] = set()
    while seeds:
        node = seeds.pop()
        reached.add(node)
        for value in (*node.inputs, *node.outputs):
            if value in fills and value not in seen:
                seen.add(value)
                seeds += [n for n in (value.producer(), *value.consumers()) if n is not None]
    return reached
