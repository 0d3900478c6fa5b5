"""OpenVINO computes 64-bit types in 32 bits, so a constant that does not fit them is lost."""

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import constant_of
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.graphs import element_type, op_name, to_array
from opwright.rewrites.targets.objections import Objection, Severity
from opwright.rewrites.targets.quirks import EVERY_OP, Quirk, attribute_of

_NARROWED = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32, ir.DataType.DOUBLE)
_LARGEST_CONSTANT = 1 << 26
# Such a constant saturates, which does no harm if it only ends up as a bound or in a comparison.
_PASSING = frozenset(
    """Cast Concat ConstantOfShape Expand Flatten Gather Identity Reshape Slice Squeeze Tile
    Transpose Unsqueeze Where""".split()
)
_COMPARING = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual Shape Size".split())


def _loses_a_constant(node: ir.Node) -> bool:
    if op_name(node) == "ConstantOfShape":
        value = attribute_of(node, "value")
        is_wide = value is not None and value.dtype in _NARROWED
        signs = _overflow(to_array(value)) if is_wide else set()
        return bool(signs) and _matters(node.outputs[0], signs, set())
    for position, each in enumerate(node.inputs):
        if each is not None and each.dtype in _NARROWED and (signs := _overflow_of(each)):
            if all(constant_of(output) is not None for output in node.outputs):
                break  # it is folded in 64 bits
            if _matters_to(node, position, signs, set()):
                return True
    return any(
        each.dtype in _NARROWED and each.is_graph_output() and _overflow_of(each)
        for each in node.outputs
    )


def _overflow_of(value: ir.Value) -> set[int]:
    constant = constant_of(value, _LARGEST_CONSTANT)
    return set() if constant is None else _overflow(constant)


def _overflow(constant: Array) -> set[int]:
    """The signs of the values that do not fit."""
    if constant.dtype == dtypes.FLOAT64:
        lost = np.isfinite(constant) & (abs(constant) > np.finfo(np.float32).max)
    else:
        lost = (constant < np.iinfo(np.int32).min) | (constant > np.iinfo(np.int32).max)
    return {1 if each else -1 for each in np.unique(constant[lost] > 0)}


def _matters(value: ir.Value, signs: set[int], seen: set[ir.Value]) -> bool:
    if value in seen:
        return False
    seen.add(value)
    return value.is_graph_output() or any(_matters_to(*use, signs, seen) for use in value.uses())


def _matters_to(node: ir.Node, position: int, signs: set[int], seen: set[ir.Value]) -> bool:
    op = op_name(node)
    if op in _COMPARING or (op, signs) in (("Min", {1}), ("Max", {-1})):
        return False
    if (op == "Slice" and position > 0) or (op == "Loop" and position == 0):
        return False
    if op == "Clip" and position > 0:
        return signs != ({-1} if position == 1 else {1})
    result = node.outputs[0]
    if op == "Softmax" and signs == {-1}:  # a mask
        return False
    keeps_it = op in _PASSING or (op == "Add" and element_type(result) == dtypes.FLOAT64)
    return not keeps_it or _matters(result, signs, seen)


CONSTANT_OVER_32_BITS = Quirk(
    EVERY_OP,
    _loses_a_constant,
    Objection(
        "OpenVINO computes in 32 bits, and a constant here does not fit them",
        Severity.UNSUPPORTED_RESULT,
    ),
)
