"""The target of stored bodies: standard ONNX that onnxruntime runs from 1.17 on.

A node of onnxruntime's own stays if the decomposition wrote it. Such an op stands for that very
node, and its standard form would be slower and larger than the original.
"""

import onnx_ir as ir

from opwright.graph import schemas
from opwright.graph.facts import Facts
from opwright.rewrites import targets
from opwright.rewrites.targets.kernels import signature_of
from opwright.rewrites.targets.objections import Objection, wrong_result
from opwright.rewrites.targets.onnxruntime_cpu import OnnxRuntimeCpu
from opwright.rewrites.targets.runtimes.onnxruntime import releases
from opwright.rewrites.targets.table import Table


class _EveryRelease(OnnxRuntimeCpu):
    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        return super().objection(node, facts) or _objection_of_oldest_release(node, facts)


def _objection_of_oldest_release(node: ir.Node, facts: Facts) -> Objection | None:
    """Only to integers and bools: other types can stand in for them exactly, and not for floats."""
    (oldest,) = targets.find(releases.names()[0]).runtimes
    assert isinstance(oldest, Table)
    kernels, schema = oldest.kernels.get(node.op_type), schemas.find(node.op_type, facts.opset)
    if node.domain or not kernels or schema is None:
        return None
    for variable, name in signature_of(schema, node):
        is_exact = name.startswith(("bool", "int", "uint"))
        if is_exact and not any(kernel.takes(schema, variable, name) for kernel in kernels):
            # Only a warning: a body that no rule can mend still runs on the newer releases.
            return wrong_result(f"{oldest.name} has no kernel for {name}")
    return None


BODY_TARGET = targets.Target((_EveryRelease("portable", standard_only=False),))
