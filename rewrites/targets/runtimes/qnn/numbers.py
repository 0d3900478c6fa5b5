"""What goes wrong because the NPU has 16-bit floats without infinities, and 32-bit integers."""

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import Facts, constant_of
from opwright.graph.matching import made_by
from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.rewrites.targets import huge_values
from opwright.rewrites.targets.objections import Severity
from opwright.rewrites.targets.quirks import attribute_of
from opwright.rewrites.targets.runtimes.qnn.faults import fault

_SATURATES = "computes in float16 without infinities, and"
_NO_RULE = Severity.UNSUPPORTED_RESULT


@fault("", "computes int64 in 32 bits, which a constant here does not fit", _NO_RULE)
def _has_long_constant(node: ir.Node, facts: Facts) -> bool:
    limits = np.iinfo(np.int32)
    # To Slice, any large bound means the end.
    for value in filter(None, node.inputs[: 1 if node.op_type == "Slice" else None]):
        filler = value.producer()
        is_filled = filler is not None and filler.op_type == "ConstantOfShape"
        tensor = attribute_of(filler, "value") if filler and is_filled else value.const_value
        if tensor is not None and tensor.dtype == ir.DataType.INT64 and tensor.size:
            array = tensor.numpy()
            if not limits.min <= array.min() <= array.max() <= limits.max:
                return True
    return False


@fault("Exp", "gives arbitrary numbers for an Exp of less than -88", only_rule="clip-before-exp")
def _may_underflow(node: ir.Node, facts: Facts) -> bool:
    clipped = made_by(node.inputs[0], "Max")
    least = constant_of(clipped.inputs[-1], 1) if clipped else None
    return least is None or not (least >= -88).all()


@fault(
    "QuantizeLinear Round",
    "rounds to float16 first, so a value near a tie may land one step away",
    Severity.UNAVOIDABLY_WRONG,
)
def _rounds_twice(node: ir.Node, facts: Facts) -> bool:
    # Lowerings use a scale of 1 as a Cast of whole numbers.
    is_a_cast = node.op_type == "QuantizeLinear" and constant_of(node.inputs[1], 1) == 1
    return element_type(node.inputs[0]) == dtypes.FLOAT32 and not is_a_cast


QUIRKS = (
    fault("", f"{_SATURATES} a constant beyond 65,504 reaches this output", _NO_RULE)(
        huge_values.reaches_an_output
    ),
    fault("", f"{_SATURATES} this node needs a constant beyond 65,504")(
        huge_values.needs_the_true_number
    ),
    fault("Div Log Reciprocal", f"{_SATURATES} this node makes them of a mask's zeros", _NO_RULE)(
        huge_values.makes_infinities
    ),
    _has_long_constant,
    _may_underflow,
    _rounds_twice,
)
