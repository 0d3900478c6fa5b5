"""The int64 arithmetic that onnxruntime leaves on the CPU beside an accelerator, at no cost.

It reads only sizes, constants and the model's integer inputs, such as token ids and an attention
mask. All of those start on the CPU, so it never waits for a result from the accelerator.

A model of static shapes can usually do without the CPU, which graph capture needs. So there only
a transformer's arithmetic on its ids and masks is let through, and the rest is folded or lowered.
"""

import enum
import weakref
from collections.abc import Callable, Sequence

import onnx_ir as ir

from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts, shape_of
from opwright.graph.matching import made_by
from opwright.models.graphs import all_nodes, op_name
from opwright.rewrites.targets.onnxruntime_cpu import STANDARD_CPU
from opwright.rewrites.targets.quirks import is_static, rank_of

_MEASURING = ("Shape", "Size")
_LIGHT_OPS = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat ConstantOfShape CumSum Div Equal Expand Flatten
    Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity Less LessOrEqual Max Min
    Mod Mul Neg Not Or Pad Pow Range ReduceMax ReduceMin ReduceProd ReduceSum Reshape
    ScatterElements ScatterND Shape Sign Size Slice Split Sqrt Squeeze Sub Tile Transpose Trilu
    Unsqueeze Where Xor""".split()
)
_INT64, _INT32, _BOOL = ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL


class _Origin(enum.IntEnum):
    SIZES = 0
    INTEGER_INPUTS = 1
    ACCELERATOR = 2


# What a value itself contributes, and the values to look at next.
_Step = tuple[int, Sequence[ir.Value]]
_Answers = weakref.WeakKeyDictionary[Facts, dict[ir.Value, int]]
_ORIGINS, _REACH_AN_OUTPUT = _Answers(), _Answers()


def stays_on_cpu(node: ir.Node, facts: Facts) -> bool:
    """Integers that come from the inputs and go to the outputs are the model's data, and do not."""
    if op_name(node) not in _LIGHT_OPS:
        return False
    varying = [each for each in node.inputs if each is not None and not is_constant(each, facts)]
    is_int64 = any(each.dtype == _INT64 for each in (*varying, *node.outputs))
    origin = max((_origin(each, facts) for each in varying), default=_Origin.ACCELERATOR)
    if not is_int64 or origin == _Origin.ACCELERATOR:
        return False
    if STANDARD_CPU.objection_to_loading(node, facts):
        return False
    if origin == _Origin.SIZES or node.op_type in _MEASURING:
        return True
    return not any(_reaches_an_output(each, facts) for each in node.outputs)


def _origin(start: ir.Value, facts: Facts) -> int:
    def step(value: ir.Value) -> _Step:
        node = value.producer()
        if is_constant(value, facts):
            return _Origin.SIZES, ()
        if node and op_name(node) in _MEASURING:
            return _Origin.SIZES if _has_dynamic_axes(facts) else _Origin.ACCELERATOR, ()
        if node is None:
            is_ids = value.graph is facts.model.graph and value.dtype in (_INT32, _INT64)
            is_ids = is_ids and (_has_dynamic_axes(facts) or _may_be_a_mask(value, facts))
            return _Origin.INTEGER_INPUTS if is_ids else _Origin.ACCELERATOR, ()
        is_light = value.dtype in (_BOOL, _INT32, _INT64) or shape_of(value) in ((), (1,))
        if not is_light or op_name(node) not in _LIGHT_OPS:
            return _Origin.ACCELERATOR, ()
        return _Origin.SIZES, [each for each in node.inputs if each is not None]

    return _highest(start, step, _ORIGINS.setdefault(facts, {}))


def _has_dynamic_axes(facts: Facts) -> bool:
    return not all(map(is_static, facts.model.graph.inputs))


def _may_be_a_mask(value: ir.Value, facts: Facts) -> bool:
    """Or the ids of the tokens that the model attends to."""
    ops = (node.op_type for node in all_nodes(facts.model))
    return rank_of(value) == 2 and any(op == "Softmax" or op.endswith("Attention") for op in ops)


def _reaches_an_output(start: ir.Value, facts: Facts) -> bool:
    """Without ever turning into floats that something else reads."""

    def step(value: ir.Value) -> _Step:
        if value.is_graph_output() or _is_float(value):
            return value.is_graph_output(), ()
        readers = (node for node in value.consumers() if op_name(node) in _LIGHT_OPS)
        return False, [each for node in readers for each in node.outputs if _is_data(value, node)]

    return bool(_highest(start, step, _REACH_AN_OUTPUT.setdefault(facts, {})))


def _is_float(value: ir.Value) -> bool:
    """A sweep has not yet inferred the values that lie ahead of it."""
    cast = made_by(value, "Cast")
    dtype = ir.DataType(cast.attributes.get_int("to", 0)) if cast else value.dtype
    return bool(dtype and dtype.is_floating_point())


def _is_data(value: ir.Value, reader: ir.Node) -> bool:
    """As opposed to the positions, the sizes or the condition that the reader applies to data."""
    if reader.op_type in ("ConstantOfShape", *_MEASURING):
        return False
    if reader.op_type == "Where":
        return value in reader.inputs[1:]
    takes_positions = reader.op_type.startswith(
        ("Expand", "Gather", "Pad", "Reshape", "Scatter", "Slice", "Split", "Tile")
    )
    return value is reader.inputs[0] or not takes_positions


def _highest(start: ir.Value, step: Callable[[ir.Value], _Step], known: dict[ir.Value, int]) -> int:
    """The most that any value on the way contributes."""
    pending = [start]
    while pending:  # not by recursion, because a model may be thousands of nodes deep
        if pending[-1] in known:
            pending.pop()
            continue
        own, following = step(pending[-1])
        if unknown := [each for each in following if each not in known]:
            pending += unknown
        else:
            known[pending.pop()] = max([own, *(known[each] for each in following)])
    return known[start]
