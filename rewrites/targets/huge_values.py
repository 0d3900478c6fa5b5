"""Following constants that float16 cannot hold, such as a mask of -3.4e38, through a model.

A runtime that saturates in their place gives the same Softmax. It does not give the same output,
the same test for infinity, or the same quotient.
"""

import enum
import functools
import operator
import weakref

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import Facts
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name, to_array
from opwright.rewrites.targets.overflowing_masks import data_inputs

LARGEST_FLOAT16 = 65504
# These only copy the elements of their float inputs.
MOVING = frozenset(
    """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape
    ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze
    Where""".split()
)
# These give one huge number for another.
_CARRYING = MOVING | frozenset(
    """Abs Add Cast CastLike Ceil Clip CumSum Div Floor LogSoftmax Max MaxPool Min Mul Neg ReduceMax
    ReduceMin ReduceSum Relu Round Sub Sum TopK""".split()
)
_KEEPING_SIGNS = _CARRYING - {"Abs", "Div", "Mul", "Neg", "Sub"}
# These give the same for every huge number of one sign.
_ABSORBING = frozenset(
    "ArgMax ArgMin DequantizeLinear Exp QuantizeLinear Shape Sigmoid Sign Size Softmax Tanh".split()
)
_COMPARING = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())


class Holds(enum.Flag):
    """What some element of a tensor may be, whatever the model's inputs are."""

    NEGATIVE = enum.auto()
    POSITIVE = enum.auto()
    HUGE = NEGATIVE | POSITIVE
    INFINITE = enum.auto()
    FINITE = enum.auto()
    """Whether the huge constants behind it are infinite, or finite, or both."""
    COMPUTED = enum.auto()
    """A huge number that has been through arithmetic or a Cast."""
    ZERO = enum.auto()
    """A zero that a mask has put there."""


_NOTHING = Holds(0)
_ANSWERS: weakref.WeakKeyDictionary[Facts, dict[ir.Value, Holds]] = weakref.WeakKeyDictionary()


def holds(value: ir.Value | None, facts: Facts) -> Holds:
    if value is None or not _is_float(value):
        return _NOTHING
    answers = _ANSWERS.setdefault(facts, {})
    pending = [value] * (value not in answers)
    while pending:  # not by recursion, because a model may be thousands of nodes deep
        last, node = pending[-1], pending[-1].producer()
        if last.const_value is not None:
            answers[last] = _in_constant(last.const_value)
        elif node and op_name(node) == "ConstantOfShape" and "value" in node.attributes:
            answers[last] = _in_constant(node.attributes["value"].value)
        elif node is None or op_name(node) not in _CARRYING:
            answers[last] = _NOTHING
        elif unknown := [each for each in data_inputs(node) if each not in answers]:
            pending.append(unknown[0])
            continue
        else:
            answers[last] = _in_result(node, [answers[each] for each in data_inputs(node)])
        pending.pop()
    return answers[value]


def _is_float(value: ir.Value) -> bool:
    return element_type(value) in dtypes.FLOATS


def _in_constant(tensor: ir.TensorProtocol) -> Holds:
    array, found = to_array(tensor), _NOTHING
    if not array.size or -LARGEST_FLOAT16 <= array.min() <= array.max() <= LARGEST_FLOAT16:
        return found
    huge = array[~(abs(array) <= LARGEST_FLOAT16)]
    for flag, is_so in (
        (Holds.NEGATIVE, ~(huge > 0)),
        (Holds.POSITIVE, ~(huge < 0)),
        (Holds.INFINITE, ~np.isfinite(huge)),
        (Holds.FINITE, np.isfinite(huge)),
    ):
        found |= flag if is_so.any() else _NOTHING
    return found


def _in_result(node: ir.Node, inputs: list[Holds]) -> Holds:
    op, found = node.op_type, functools.reduce(operator.or_, inputs, _NOTHING)
    if op == "Clip":
        x, low, high = (*node.inputs, None, None)[:3]
        given = dict(zip(data_inputs(node), inputs, strict=True))
        for bound, name, sign in ((low, "min", Holds.NEGATIVE), (high, "max", Holds.POSITIVE)):
            limit = abs(node.attributes.get_float(name, np.inf))
            sides = [given[each] for each in (x, bound) if each is not None]
            if limit <= LARGEST_FLOAT16 or not all(each & sign for each in sides):
                found &= ~sign
    elif op in ("Max", "Min", "Relu"):
        sign = Holds.POSITIVE if op == "Min" else Holds.NEGATIVE
        if op == "Relu" or not all(each & sign for each in inputs):
            found &= ~sign
    elif op not in _KEEPING_SIGNS and found & Holds.HUGE:
        found |= Holds.HUGE
    huge = found & ~Holds.ZERO if found & Holds.HUGE else _NOTHING
    if huge and op not in MOVING:
        huge |= Holds.COMPUTED
    return huge | (Holds.ZERO if _has_masked_zeros(node, found) else _NOTHING)


def _has_masked_zeros(node: ir.Node, found: Holds) -> bool:
    if node.op_type == "Where":  # which may as well be a guard that takes zeros out
        constants = (each.const_value for each in data_inputs(node))
        return any(each is not None and not to_array(each).all() for each in constants)
    if node.op_type == "Cast" and element_type(node.inputs[0]) == dtypes.BOOL:
        return True
    return Holds.ZERO in found and (node.op_type in MOVING or node.op_type in ("Cast", "Mul"))


def reaches_an_output(node: ir.Node, facts: Facts) -> bool:
    """An infinity of float16 itself stays one, as long as it is only moved."""
    for value in filter(ir.Value.is_graph_output, node.outputs):
        found = holds(value, facts)
        is_intact = value.dtype == ir.DataType.FLOAT16 and Holds.COMPUTED not in found
        if found & Holds.HUGE and not is_intact:
            return True
    return False


def needs_the_true_number(node: ir.Node, facts: Facts) -> bool:
    """Whether the node would give something else for a saturated number."""
    op = op_name(node)
    if op in _ABSORBING:
        return False
    huge = [bool(holds(each, facts) & Holds.HUGE) for each in data_inputs(node)]
    if op in _COMPARING:
        return bool(huge) and all(huge)
    if op in ("Cast", "CastLike"):
        (result,) = node.outputs
        return any(huge) and not _is_float(result) and result.dtype != ir.DataType.BOOL
    if op == "IsNaN" and (softmax := softmax_before(node)) is not None:
        return Holds.INFINITE in holds(softmax.inputs[0], facts)
    if op == "Attention":  # which gives zeros for a row that is wholly -inf
        return any(huge[:3]) or any(
            Holds.INFINITE in holds(each, facts) for each in data_inputs(node)
        )
    return any(huge[1:]) if op == "Div" else any(huge) and op not in _CARRYING


def softmax_before(node: ir.Node) -> ir.Node | None:
    source = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
    if source is not None and op_name(source) == "Cast":
        return softmax_before(source)
    return source if source is not None and op_name(source) == "Softmax" else None


def makes_infinities(node: ir.Node, facts: Facts) -> bool:
    """For a Div, a Reciprocal or a Log."""
    return Holds.ZERO in holds(node.inputs[-1], facts)
