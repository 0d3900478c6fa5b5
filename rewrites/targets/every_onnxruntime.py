"""The target of stored bodies: standard ONNX that onnxruntime runs from 1.17 on."""

import onnx_ir as ir

from opwright.graph.facts import Facts
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name
from opwright.rewrites.targets import Target
from opwright.rewrites.targets.objections import Objection, wrong_result
from opwright.rewrites.targets.onnxruntime_cpu import OnnxRuntimeCpu

_NARROW_AND_UNSIGNED = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")
# The integer kernels that came later, from the two releases' registries. Other types can stand in
# for these exactly, which is not so for the few float64 kernels that came later.
_NOT_IN_1_17 = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Equal"), _NARROW_AND_UNSIGNED),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _NARROW_AND_UNSIGNED),
    **dict.fromkeys(("Max", "Min", "DepthToSpace", "SpaceToDepth"), ("int8", "uint8")),
    "ArgMax": ("int64",),
    "ArgMin": ("int8", "uint8", "int64"),
    "Neg": ("int16",),
    "TopK": ("int8", "int16", "uint8"),
    "Trilu": ("bool", "int32"),
    "Where": ("int8", "uint32"),
}


class _EveryRelease(OnnxRuntimeCpu):
    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        return super().objection(node, facts) or _objection_of_oldest_release(node)


def _objection_of_oldest_release(node: ir.Node) -> Objection | None:
    for dtype in map(element_type, node.inputs):
        if dtype is not None and dtypes.name_of(dtype) in _NOT_IN_1_17.get(op_name(node), ()):
            # Only a warning: a body that no rule can mend still runs on the newer releases.
            return wrong_result(f"onnxruntime 1.17 has no kernel for {dtypes.name_of(dtype)}")
    return None


BODY_TARGET = Target((_EveryRelease("portable", standard_only=True),))
