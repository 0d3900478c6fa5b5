"""How early a value is known, to a runtime that keeps sizes as formulas of the inputs' axes."""

import enum
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts, constant_of, shape_of
from opwright.graph.matching import made_by
from opwright.models.graphs import op_name, subgraphs

# For each op, the positions of the inputs whose values decide the sizes of its result.
SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
# The axis of the first input, and the input and the axis whose size it must have.
_WEIGHTED_AXES = {
    **dict.fromkeys(
        ("BatchNormalization", "ConvTranspose", "Gemm", "InstanceNormalization"), (1, 1, 0)
    ),
    **dict.fromkeys(("Conv", "ConvInteger"), (1, 1, 1)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (2, 1, 2)),
    "QLinearConv": (1, 3, 1),
}
_SELECTING = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# These pass on elements of their first input.
_MOVING = (
    "Expand",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_COMBINING = ("Add", "Concat", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where")


class Known(enum.IntEnum):
    AS_CONSTANT = enum.auto()
    AS_FORMULA = enum.auto()
    AT_RUN_TIME = enum.auto()


class Origin(NamedTuple):
    known: Known
    holds_sizes: bool = False
    """Whether its elements come from Shape or from a Cast to int64, which is how sizes start."""
    is_sized_by_data: bool = False
    """Whether the length of some axis is known only once the value has been computed."""
    is_opaque: bool = False
    """Whether its sizes, or the sizes that it holds, rest on the data or on a Min or a Max.
    Two such sizes may be equal although their formulas do not show it."""


_ORIGINS: weakref.WeakKeyDictionary[Facts, dict[ir.Value, Origin]] = weakref.WeakKeyDictionary()


def origin_of(value: ir.Value | None, facts: Facts) -> Origin:
    """An absent input is a constant."""
    if value is None:
        return Origin(Known.AS_CONSTANT)
    origins = _ORIGINS.setdefault(facts, {})
    pending = [] if value in origins else [value]
    while pending:  # not by recursion, because a model may be thousands of nodes deep
        node = pending[-1].producer()
        inputs = node.inputs if node else ()
        if unknown := [each for each in inputs if each is not None and each not in origins]:
            pending.append(unknown[0])
        else:
            origins[pending[-1]] = _origin(pending[-1], facts)
            pending.pop()
    return origins[value]


def size_operands(node: ir.Node) -> list[ir.Value]:
    positions = SIZE_OPERANDS.get(op_name(node), ())
    return [each for place, each in enumerate(node.inputs) if each and place in positions]


def has_sizes_from_data(node: ir.Node, facts: Facts) -> bool:
    return any(origin_of(each, facts).known is Known.AT_RUN_TIME for each in size_operands(node))


def matched_axes(node: ir.Node) -> list[list[tuple[ir.Value, int]]]:
    """For a Concat or a MatMul, each group of its operands' axes that must have one size."""
    ranked = [(each, len(each.shape)) for each in node.inputs if each and each.shape is not None]
    if len(ranked) < len(node.inputs) or not all(rank for _, rank in ranked):
        return []
    if node.op_type == "MatMul":
        (left, left_rank), (right, right_rank) = ranked
        return [[(left, left_rank - 1), (right, max(right_rank - 2, 0))]]
    rank = min(rank for _, rank in ranked)
    joined = node.attributes.get_int("axis", 0) % rank
    return [[(each, axis) for each, _ in ranked] for axis in range(rank) if axis != joined]


def fixed_by_weights(node: ir.Node) -> tuple[int, int] | None:
    """A dynamic axis of a layer's input, and the only size that its weights allow there."""
    if (places := _WEIGHTED_AXES.get(op_name(node))) is None:
        return None
    axis, position, weights_axis = places
    if node.op_type == "Gemm":
        axis -= node.attributes.get_int("transA", 0)
        weights_axis += node.attributes.get_int("transB", 0)
    shape, weights = (
        (each and shape_of(each)) or () for each in (node.inputs[0], node.inputs[position])
    )
    if len(shape) <= axis or len(weights) <= weights_axis or isinstance(shape[axis], int):
        return None
    groups = 1 if node.op_type == "ConvTranspose" else node.attributes.get_int("group", 1)
    return (axis, size * groups) if isinstance(size := weights[weights_axis], int) else None


def merges_formulas(node: ir.Node, facts: Facts) -> bool:
    """Whether a Reshape multiplies sizes that are more than axes of the inputs, such as `n - 1`."""
    plain = {dim for each in facts.model.graph.inputs for dim in shape_of(each) or ()}
    before, after = ((each and shape_of(each)) or () for each in (node.inputs[0], node.outputs[0]))
    sides = (
        [dim for dim in own if not isinstance(dim, int) and dim not in other]
        for own, other in ((before, after), (after, before))
    )
    return any(len(merged) > 1 and not plain.issuperset(merged) for merged in sides)


def is_never_negative(value: ir.Value | None, depth: int = 12) -> bool:
    if (known := constant_of(value)) is not None:
        return bool((known >= 0).all())
    if value is None or (node := value.producer()) is None or not depth:
        return False
    op, signs = op_name(node), (is_never_negative(each, depth - 1) for each in node.inputs)
    if op in _MOVING or (op in ("Cast", "CastLike") and value.dtype == ir.DataType.INT64):
        return next(signs)
    if op == "Max":
        return any(signs)
    return op in ("Shape", "Size") or (op in ("Add", "Concat", "Div", "Min", "Mul") and all(signs))


def _origin(value: ir.Value, facts: Facts) -> Origin:
    known = Known.AS_CONSTANT if is_constant(value, facts) else Known.AT_RUN_TIME
    if (node := value.producer()) is None:
        return Origin(known)
    op, sources = op_name(node), [origin_of(each, facts) for each in node.inputs]
    if op in ("Shape", "Size"):
        if sources[0].is_sized_by_data:
            return Origin(Known.AT_RUN_TIME)
        known = Known.AS_CONSTANT if _is_static(node.inputs[0]) else Known.AS_FORMULA
        return Origin(known, holds_sizes=True, is_opaque=sources[0].is_opaque)
    latest = max((each.known for each in sources), default=Known.AS_CONSTANT)
    if known is Known.AS_CONSTANT:
        known = latest
    elif latest is Known.AS_FORMULA and _keeps_a_formula(node, sources, facts):
        known = Known.AS_FORMULA
    carried = sources[:1] if op in _MOVING else sources if op in _COMBINING else ()
    holds_sizes = op == "Cast" or any(each.holds_sizes for each in carried)
    if op == "Gather" and len((node.inputs[0] and node.inputs[0].shape) or ()) == 1:
        sources = sources[1:]  # its result has the shape of the indices
    is_sized_by_data = (
        (op in _SELECTING and known is Known.AT_RUN_TIME)
        or has_sizes_from_data(node, facts)
        or any(each.is_sized_by_data for each in sources)
    )
    is_opaque = is_sized_by_data or any(each.is_opaque for each in sources)
    is_static = _is_static(value)
    return Origin(
        known,
        holds_sizes and value.dtype == ir.DataType.INT64,
        is_sized_by_data and not is_static,
        (is_opaque or op in ("Max", "Min"))
        if known is Known.AS_FORMULA
        else is_opaque and not is_static,
    )


def _is_static(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and value.shape.is_static()


def _keeps_a_formula(node: ir.Node, sources: Sequence[Origin], facts: Facts) -> bool:
    op, result = op_name(node), node.outputs[0]
    has_constant_rest = all(each.known is Known.AS_CONSTANT for each in sources[1:])
    if op == "Equal":  # torch writes `expand` with Where(Equal(sizes, -1), 1, sizes)
        marks = constant_of(node.inputs[1])
        return marks is not None and bool((marks < 0).all())
    if result.dtype != ir.DataType.INT64 or subgraphs(node):
        return False
    if op in ("Div", "Mod") and _may_fall_with_a_size(node.inputs[0], facts):
        return False
    if op == "Div" and not has_constant_rest:
        quotients = facts.elements_of(result)
        return quotients is not None and "/" not in "".join(map(str, quotients))
    if op in (*_MOVING, "Mod"):
        return has_constant_rest
    return op in (*_COMBINING, "Cast")


def _may_fall_with_a_size(value: ir.Value | None, facts: Facts, depth: int = 12) -> bool:
    """A quotient of such a formula is simplified into one that rounds the other way."""
    node = value and value.producer()
    if not node or not depth or origin_of(value, facts).known is Known.AS_CONSTANT:
        return False
    if node.op_type in ("Max", "Min", "Shape"):
        return False
    last = node.inputs[-1]
    if node.op_type in ("Neg", "Sub") and origin_of(last, facts).known is Known.AS_FORMULA:
        return not made_by(last, "Max", "Min")
    factors = map(constant_of, node.inputs if node.op_type == "Mul" else ())
    if node.op_type == "Mod" or any(each is not None and (each < 0).any() for each in factors):
        return True
    return any(_may_fall_with_a_size(each, facts, depth - 1) for each in node.inputs)
