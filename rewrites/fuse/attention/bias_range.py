"""Whether `(scores + a) + b` may be computed as `scores + (a + b)`.

If a is huge, rounding loses the scores, even if b then cancels a. The second form would keep them,
and so give another result. The ranges of a and b are estimated to see whether they can cancel.
"""

import itertools
import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.facts import constant_of
from opwright.models import dtypes
from opwright.models.graphs import element_type

Range = tuple[float, float]

# Cancelling this much moves a logit by 3e-5 at most.
_HUGE = 512
_LARGEST_TABLE = 1 << 24
_LONGEST_SEARCH = 32
_ANYTHING = (-math.inf, math.inf)
# Activations and positions are assumed to be about as large as the scores. Only a constant or a
# float input of the model can make a term huge.
_ORDINARY = (-2.0, 2.0)
_MAKING_ORDINARY = ("Gemm", "Log", "MatMul", "Range", "ReduceMean", "Sigmoid", "Softmax", "Tanh")
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
# Each element of their results is zero or a copy of an input's element.
_SELECTING = frozenset(
    """Concat Expand Flatten Gather GatherElements GatherND Identity MaskedFill Max Min Pad Reshape
    Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""".split()
)


def may_cancel(first: Value, second: Value) -> bool:
    known: dict[Value, Range] = {}
    (low, high), (other_low, other_high) = (_range(x, known, 0) for x in (first, second))
    return max(min(-low, other_high), min(high, -other_low)) > _HUGE


def _range(value: Value, known: dict[Value, Range], depth: int) -> Range:
    """The range of the finite elements. An infinity gives the same result in either order."""
    if value not in known:
        dtype, node = element_type(value), value.producer()
        if (constant := constant_of(value, _LARGEST_TABLE)) is not None:
            finite = constant[np.isfinite(constant)]
            known[value] = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        elif dtype is not None and not dtypes.is_float(dtype):
            known[value] = (0, 1) if dtype == dtypes.BOOL else _ORDINARY
        elif node is None or depth > _LONGEST_SEARCH:
            known[value] = _ANYTHING
        else:
            known[value] = _range_of_result(node, lambda each: _range(each, known, depth + 1))
    return known[value]


def _range_of_result(node: ir.Node, range_of: Callable[[Value], Range]) -> Range:
    inputs = [each for each in node.inputs if each is not None]
    if node.op_type in _MAKING_ORDINARY:
        return _ORDINARY
    if node.op_type in ("Cast", "CastLike", "CumSum"):
        return range_of(inputs[0])
    if node.op_type == "Neg":
        ends = [-end for end in range_of(inputs[0])]
    elif node.op_type in _ARITHMETIC:
        pairs = itertools.product(*map(range_of, inputs))
        results = itertools.starmap(_ARITHMETIC[node.op_type], pairs)
        ends = [0 if math.isnan(end) else end for end in results]
    elif node.op_type in _SELECTING:
        data = [each for each in inputs if element_type(each) == element_type(node.outputs[0])]
        ends = [0, *(end for each in data for end in range_of(each))]
    else:
        return _ANYTHING
    return min(ends), max(ends)
