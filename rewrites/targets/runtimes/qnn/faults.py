"""How QNN's quirks are written."""

from collections.abc import Callable

import onnx_ir as ir

from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts
from opwright.rewrites.targets.objections import Objection, Severity
from opwright.rewrites.targets.quirks import EVERY_OP, Quirk

Test = Callable[[ir.Node, Facts], object]


def fault(
    ops: str, reason: str, severity: Severity = Severity.UNSUPPORTED, only_rule: str | None = None
) -> Callable[[Test], Quirk]:
    """With no `ops`, any op. It never holds for a node that onnxruntime computes on loading."""

    def make(test: Test) -> Quirk:
        def applies(node: ir.Node, facts: Facts) -> bool:
            is_kept = node.op_type == "DequantizeLinear" or not is_constant(node.outputs[0], facts)
            return is_kept and bool(test(node, facts))

        objection = Objection(f"qnn {reason}", severity, only_rule)
        return Quirk(tuple(ops.split()) or EVERY_OP, applies, objection, reads_facts=True)

    return make
