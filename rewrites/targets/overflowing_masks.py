"""Finding a mask that is finite in float32, and becomes infinite in a Cast to float16.

Softmax then gives NaN in a wholly masked row. onnxruntime's CPU provider mostly hides that, because
it computes float16 arithmetic in float32 and drops the Cast.
"""

import onnx_ir as ir

from opwright.graph.facts import constant_of
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name, to_array
from opwright.rewrites.targets.objections import Objection, Severity

SOFTMAX_OPS = ("LogSoftmax", "Softmax")
OBJECTION = Objection(
    "its mask overflows in a Cast to float16, so a wholly masked row is NaN",
    Severity.WRONG_RESULT,
    only_rule="keep-mask-in-float32",
)

# The ops between a mask's constant and the Softmax.
_CARRYING = frozenset(
    """Add Cast CastLike Concat Div Expand Flatten Gather Identity Mul Neg Reshape Slice Squeeze Sub
    Sum Tile Transpose Trilu Unsqueeze Where""".split()
)
_LONGEST_PATH = 24
_LARGEST_MASK = 1 << 24
_FIRST_TO_OVERFLOW = 65520


def overflowed_nodes(softmax: ir.Node) -> list[ir.Node]:
    """The Casts that overflow and the nodes from them to `softmax`, each after those it reads."""
    overflowed: dict[ir.Node, None] = {}
    answers: dict[ir.Value, bool] = {}

    def is_huge(value: ir.Value | None, steps_left: int) -> bool:
        if value is None or element_type(value) not in dtypes.FLOATS:
            return False
        if value not in answers:
            node = value.producer()
            if node is not None and op_name(node) in _CARRYING and steps_left:
                read = data_inputs(node)
                answers[value] = sum(is_huge(each, steps_left - 1) for each in read) > 0
                is_later = any(each.producer() in overflowed for each in read)
                if is_later or (answers[value] and value.dtype == ir.DataType.FLOAT16):
                    overflowed[node] = None
            else:
                answers[value] = _is_huge_constant(value)
        return answers[value]

    if op_name(softmax) in SOFTMAX_OPS and softmax.inputs:
        is_huge(softmax.inputs[0], _LONGEST_PATH)
    return list(overflowed)


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """Not indices or conditions, nor the input from which CastLike takes only a type."""
    inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
    return [each for each in inputs if each is not None and element_type(each) in dtypes.FLOATS]


def _is_huge_constant(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and op_name(node) == "ConstantOfShape" and "value" in node.attributes:
        array = to_array(node.attributes["value"].value)
    elif value.dtype == ir.DataType.FLOAT16 or (known := constant_of(value, _LARGEST_MASK)) is None:
        return False
    else:
        array = known
    magnitudes = abs(array.astype(dtypes.FLOAT64))
    return bool(((magnitudes >= _FIRST_TO_OVERFLOW) & (magnitudes < float("inf"))).any())
