"""The type in which PyTorch would have computed a node that ONNX finds ill-typed."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.rewrites.recognize.aten.promotion import common_type, result_type

BOOL, INT64, FLOAT32 = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT

# PyTorch promotes the operands of these, and lets one without axes give way.
_PROMOTING = frozenset(
    """Add BitwiseAnd BitwiseOr BitwiseXor Clip Div Equal Greater GreaterOrEqual Less LessOrEqual
    Max Min Mod Mul Range Slice Sub Sum Where""".split()
)
COUNTING = frozenset("CumProd CumSum ReduceProd ReduceSum".split())
# On bools, the same op on 0 and 1 is non-zero exactly where the result is true.
LOGICAL = frozenset(("Add", "Mul"))
_REAL_VALUED = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Reciprocal Sigmoid Sin Sinh Sqrt Tan
    Tanh""".split()
)
_BOOLEAN = frozenset("And Not Or Xor".split())


def promoted(
    op_type: str, given: Sequence[ir.DataType], ranks: Callable[[], Sequence[int | None]]
) -> set[ir.DataType]:
    """Every type that mixed operands may have been promoted to. It takes one to repair them."""
    types = [each.numpy() for each in given]
    is_integer_division = op_type == "Div" and not any(map(dtypes.is_float, types))
    if op_type == "Concat":
        return {ir.DataType.from_numpy(common_type(types))}
    if op_type not in _PROMOTING or is_integer_division:  # which may or may not round
        return set(given)
    known = ranks()
    unknown = [place for place, rank in enumerate(known) if rank is None]
    # An operand of unknown rank may or may not have axes.
    guesses = [[], unknown, *([place] for place in unknown)]
    operands = (
        [np.zeros([1] * (known[at] or at in guess), each) for at, each in enumerate(types)]
        for guess in guesses
    )
    return {ir.DataType.from_numpy(result_type(*each)) for each in operands}


def in_place_of_forbidden(
    node: ir.Node,
    given: ir.DataType,
    allowed: frozenset[ir.DataType],
    expected: ir.DataType | None,
) -> ir.DataType | None:
    """The type for operands that ONNX forbids. `expected` is that declared for the result."""
    if allowed == {BOOL}:
        # On integers, And and its like may also have meant the bitwise op.
        is_logic = node.op_type in _BOOLEAN and expected == BOOL
        return BOOL if is_logic or node.op_type == "Where" else None
    if given.numpy().kind not in "biu":
        return None
    if given == BOOL and node.op_type in COUNTING:
        return expected if expected in allowed else INT64  # as with `dtype=`
    is_widened = node.op_type in COUNTING and node.outputs[0].dtype == INT64
    if allowed == {INT64} or is_widened or (given == BOOL and node.op_type in LOGICAL):
        return INT64
    return FLOAT32 if node.op_type in _REAL_VALUED else None
