"""A runtime that is described by a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from opwright.graph import function_bodies, schemas
from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts, is_tensor
from opwright.models.graphs import op_name
from opwright.rewrites.targets.adapter import Adapter
from opwright.rewrites.targets.kernels import Kernel, missing_kernel, signature_of, type_name
from opwright.rewrites.targets.objections import Objection, unsupported
from opwright.rewrites.targets.onnxruntime_cpu import STANDARD_CPU, has_cpu_kernel


@dataclass(frozen=True)
class Table:
    name: str
    description: str
    opsets: range
    newest_ir_version: int
    kernels: Mapping[str, Sequence[Kernel]]
    """By op, as `graphs.op_name` spells it."""
    folds_constants: bool = False
    expands_functions: bool = False
    highest_rank: int | None = None
    needs_static_shapes: bool = False
    interface_types: frozenset[str] | None = None
    default_types: frozenset[str] | None = None
    """Of the ops that list none."""
    removed: frozenset[str] = frozenset()
    """The ops that it takes out of the table that it extends, function body and all."""
    adapter: Adapter | None = None
    faults: frozenset[str] = frozenset()
    """The names of the adapter's quirks that hold in this release, and not in every one."""
    release: str | None = None
    """The only one that it describes, such as "1.17"."""
    runs_our_kernels = False

    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        missing = unsupported(self._objection_to_loading(node, facts))
        return missing or (
            self.adapter.quirk_of(node, facts, faults=self.faults) if self.adapter else None
        )

    def _objection_to_loading(self, node: ir.Node, facts: Facts) -> str | None:
        if op_name(node) == "Constant":
            return None
        if missing := self._missing(node, facts):
            reason = f"{self.name} has no kernel {missing}"
        elif self.needs_static_shapes and _makes_a_size_vary(node):
            reason = f"{self.name} needs static shapes, and that of its result varies"
        elif self.adapter and (limit := self.adapter.quirk_of(node, facts, True, self.faults)):
            reason = limit.reason
        else:
            return None
        # A runtime keeps quantized weights as they are, to choose its integer kernels by them.
        may_fold = self.folds_constants and node.op_type != "DequantizeLinear"
        is_folded = may_fold and all(
            is_tensor(each) and is_constant(each, facts) for each in node.outputs
        )
        if is_folded and not STANDARD_CPU.objection_to_loading(node, facts):
            return None
        if self.adapter and self.adapter.excuses and self.adapter.excuses(node, facts):
            return None
        may_expand = self.expands_functions and not node.domain and node.op_type not in self.removed
        if self.adapter and self.adapter.has_cpu_fallback and has_cpu_kernel(node, facts):
            return reason
        if may_expand and function_bodies.body_is_accepted(node, facts, self._objection_to_loading):
            return None
        return reason

    def _missing(self, node: ir.Node, facts: Facts) -> str | None:
        opset = facts.model.opset_imports.get(node.domain, 1)
        schema = schemas.find(node.op_type, opset, node.domain)
        signature = signature_of(schema, node) if schema else ()
        kernels = self.kernels.get(op_name(node), ())
        if missing := missing_kernel(kernels, schema, opset, signature):
            return missing
        unmet = [
            kernel.unmet_limit(schema, node, facts) or _foreign_type(kernel, node, schema is None)
            for kernel in kernels
            if not missing_kernel([kernel], schema, opset, signature)
        ]
        return f"for it {unmet[0]}" if all(unmet) else None


def _makes_a_size_vary(node: ir.Node) -> bool:
    """Only the first such node is blamed, and not those that follow it."""

    def are_static(values: Sequence[ir.Value | None]) -> bool:
        tensors = (each for each in values if each is not None and each.name and is_tensor(each))
        return all(each.shape is not None and each.shape.is_static() for each in tensors)

    return not are_static(node.outputs) and are_static(node.inputs)


def _foreign_type(kernel: Kernel, node: ir.Node, is_foreign: bool) -> str | None:
    """An op without a schema is judged by its first input."""
    first = node.inputs[0] if is_foreign and node.inputs else None
    if first is None or not first.dtype or kernel.data_types is None:
        return None
    name = type_name(schemas.type_text(first.type))
    return None if name in kernel.data_types else f"on {name}"
