"""Reductions, for a target that mishandles them on empty tensors or at the ends of a type."""

import math

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.inference import constant_integers
from opwright.graph.matching import operands
from opwright.graph.sizes import lengthened
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again, is_asked_for

_REDUCTIONS = [f"Reduce{kind}" for kind in "L1 L2 Max Mean Min Prod Sum SumSquare".split()]


def _neutral(op: str, dtype: DType) -> float:
    """An element that does not change the result."""
    if op not in ("ReduceMax", "ReduceMin", "Softmax"):
        return op == "ReduceProd"
    if dtype == dtypes.BOOL:
        return op == "ReduceMin"
    ends = (
        (-math.inf, math.inf)
        if dtypes.is_float(dtype)
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return ends[op == "ReduceMin"]


@rule(Stage.LOWER, "CumSum", "Gemm", "MatMul", "Softmax", *_REDUCTIONS)
def never_run_empty(g: Site, node: ir.Node) -> Replacement:
    """Add a neutral element to each axis that may be empty, and cut off what comes of it."""
    if not is_asked_for(g, node, "never-run-empty"):
        return None
    (x,) = operands(node, 1)
    rank = g.rank(x)
    axes = [axis for axis in range(rank) if not isinstance(size := g.dim(x, axis), int) or not size]
    reduced: list[int] = []
    if node.op_type in _REDUCTIONS:
        if (given := constant_integers(node, 1, "axes")) is None:
            raise Decline("its axes are not constant")
        everything = () if node.attributes.get_int("noop_with_empty_axes") else range(rank)
        reduced = [axis % rank for axis in given or everything]
    if node.op_type == "ReduceMean":  # the mean of nothing is undefined
        axes = [axis for axis in axes if axis not in reduced]
    is_product = node.op_type in ("Gemm", "MatMul")
    if is_product and (rank - 1 in axes or not _has_plain_weights(g, node)):
        raise Decline("more than the rows of its first operand may be empty")
    if not axes:
        return None
    for axis in axes:
        x = lengthened(g, x, axis, 1, _neutral(node.op_type, g.dtype(x)))
    (result,) = again(g, node, [x, *node.inputs[1:]])
    dropped = () if node.attributes.get_int("keepdims", 1) else reduced
    for axis in (each for each in axes if each not in reduced):
        result = g.Slice(result, [0], [-1], [axis - sum(each < axis for each in dropped)])
    return result


def _has_plain_weights(g: Site, node: ir.Node) -> bool:
    shapes = [g.shape(each) or () for each in node.inputs[1:] if each]
    is_broadcast = all(len(shape) < 2 or shape[0] == 1 for shape in shapes[1:])
    return len(shapes[0]) == 2 and is_broadcast and not node.attributes.get_int("transA")


@rule(Stage.LOWER, "ReduceMax")
def keep_an_infinite_maximum(g: Site, node: ir.Node) -> Replacement:
    """Give -inf where every element is that, for a target that starts from the lowest number."""
    if not is_asked_for(g, node, "keep-an-infinite-maximum"):
        return None
    (x,) = operands(node, 1)
    is_above = g.cast(g.Not(g.Equal(x, -math.inf)), dtypes.INT32)
    (largest,), (any_above,) = (again(g, node, [each, *node.inputs[1:]]) for each in (x, is_above))
    return g.Where(g.Greater(any_above, 0), largest, -math.inf)
