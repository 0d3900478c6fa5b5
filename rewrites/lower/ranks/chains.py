"""Replacing a chain of nodes of too high a rank, from the node at which it ends."""

from collections.abc import Callable

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.sizes import reshaped
from opwright.models.graphs import describe, op_name
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.ranks import arithmetic, layout
from opwright.rewrites.lower.ranks.merged import Merged, unmerged

_ELEMENTWISE = """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh DequantizeLinear Div Elu Equal Erf Exp Floor
    Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu QuantizeLinear Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    ThresholdedRelu Where Xor""".split()
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
# Each takes the builder, the node and its inputs, and gives its outputs.
_MERGED_FORMS: dict[str, Callable[..., list[Merged]]] = {
    **dict.fromkeys(_ELEMENTWISE, arithmetic.elementwise),
    **{f"Reduce{name}": arithmetic.reduction for name in _REDUCTIONS},
    **dict.fromkeys(("ArgMax", "ArgMin"), arithmetic.position_of_extreme),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), arithmetic.softmax),
    "Concat": layout.concat,
    "Expand": layout.expand,
    "Flatten": layout.flatten,
    "Gather": layout.gather,
    "MatMul": arithmetic.matmul,
    "Reshape": layout.reshape,
    "Shape": layout.shape,
    "Slice": layout.slice_,
    "Split": layout.split,
    "Squeeze": layout.squeeze,
    "Transpose": layout.transpose,
    "Unsqueeze": layout.unsqueeze,
}
_RESHAPING = ("Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze")
_ANY_SIZE = 2**31


@rule(Stage.LOWER, *_MERGED_FORMS, order=Order.FIRST)
def merge_axes(g: Site, node: ir.Node) -> Replacement:
    """Compute what is above the target's highest rank with neighbouring axes merged."""
    is_too_high = g.target.is_above_highest_rank
    if not any(map(is_too_high, node.inputs)) or any(map(is_too_high, node.outputs)):
        return None
    merged: dict[Value, Merged] = {}
    for each in _chain_before(g, node):
        written = len(g.nodes)
        for value in each.inputs:
            if value is not None and value not in merged:
                merged[value] = _at_the_start(g, value)
        inputs = [merged[value] for value in each.inputs if value is not None]
        results = _MERGED_FORMS[each.op_type](g, each, *inputs)
        if any(is_too_high(value) for new in g.nodes[written:] for value in new.outputs):
            raise Decline(f"too few axes of {describe(each)} can be merged")
        merged.update(zip(each.outputs, results, strict=True))
    return [reshaped(g, *merged[value]) for value in node.outputs]


@rule(Stage.LOWER, *_MERGED_FORMS, order=Order.LAST)
def merge_axes_of_one_node(g: Site, node: ir.Node) -> Replacement:
    """Merge the axes of a node that the target runs only below its highest rank."""

    def has_every_axis(node: ir.Node) -> bool:
        values = filter(None, (*node.inputs, *node.outputs))
        return any(len(g.shape(each) or ()) == g.target.highest_rank for each in values)

    if node.op_type in _RESHAPING or not has_every_axis(node):
        return None
    inputs = [unmerged(g, value) for value in node.inputs if value is not None]
    results = [reshaped(g, *each) for each in _MERGED_FORMS[node.op_type](g, node, *inputs)]
    is_in_vain = any(has_every_axis(each) for each in g.nodes if each.op_type == node.op_type)
    return None if is_in_vain else results


def _chain_before(g: Site, last: ir.Node) -> list[ir.Node]:
    """`last` and the nodes that reach it through high ranks, each after those that it reads."""
    chain: dict[ir.Node, None] = {}
    pending = [last]
    while pending:
        makers = [
            _maker(value)
            for value in pending[-1].inputs
            if value and g.target.is_above_highest_rank(value) and value.const_value is None
        ]
        if unseen := [maker for maker in makers if maker not in chain]:
            pending.append(unseen[0])
        else:
            chain[pending.pop()] = None
    return list(chain)


def _maker(value: Value) -> ir.Node:
    if (node := value.producer()) is None:
        raise Decline(f"the input {value.name!r} itself has too many axes")
    if op_name(node) not in _MERGED_FORMS:
        raise Decline(f"the axes of {describe(node)} cannot be merged")
    return node


def _at_the_start(g: Site, value: Value) -> Merged:
    if not g.target.is_above_highest_rank(value):
        return unmerged(g, value)
    if (weights := g.constant(value, _ANY_SIZE)) is None:
        raise Decline(f"the constant {value.name!r} is too large to copy")
    return Merged(g.const(weights.ravel()), list(weights.shape))
