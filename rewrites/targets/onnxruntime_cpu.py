"""The CPU provider of the installed onnxruntime, from its own registry of kernels."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx.defs import OpSchema
from onnxruntime.capi import _pybind_state

from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.ops import catalog
from opwright.ops.graph import schemas
from opwright.ops.graph.facts import Facts, constant_of
from opwright.ops.record import Op

_STANDARD_DOMAINS = ("", "ai.onnx.ml")
# `opwright.InferenceSession` runs these through onnxruntime-extensions.
EXTENSIONS_DOMAIN = "ai.onnx.contrib"


class _Kernel(NamedTuple):
    versions: range
    types: Mapping[str, frozenset[str]]


@functools.cache
def _kernels() -> dict[tuple[str, str], list[_Kernel]]:
    kernels = defaultdict(list)
    definitions: list[Any] = _pybind_state.get_all_opkernel_def()
    for each in definitions:
        if each.provider == "CPUExecutionProvider":
            first, last = each.version_range
            types = {name: frozenset(allowed) for name, allowed in each.type_constraints.items()}
            kernels[each.domain, each.op_name].append(_Kernel(range(first, last + 1), types))
    return kernels


@dataclass(frozen=True)
class OnnxRuntimeCpu:
    name: str
    fuses: bool
    standard_only: bool
    opsets: range = range(7, 29)

    def objection(self, node: ir.Node, facts: Facts) -> str | None:
        if op := catalog.find(node.domain, node.op_type):
            return self._objection_to_op(node, op)
        if node.domain == EXTENSIONS_DOMAIN:
            return None
        opset = facts.model.opset_imports.get(node.domain, 1)
        schema = schemas.find(node.op_type, opset, node.domain)
        if schema is not None and node.domain in _STANDARD_DOMAINS:
            typed = schemas.typed_values(schema, node)
            types = tuple({(name, schemas.type_text(value.type)): None for name, value in typed})
            return _objection_to_types(schema, opset, types) or _known_fault(node)
        if (node.domain, node.op_type) not in _kernels():
            return "neither ONNX nor onnxruntime knows this op"
        return (
            "only onnxruntime knows this op; --target cpu keeps it" if self.standard_only else None
        )

    def _objection_to_op(self, node: ir.Node, op: Op) -> str | None:
        binding = op.bind(list(map(element_type, node.inputs)))
        if binding.keys() != op.types.keys() or not op.runs_in_session(binding):
            return "it has no kernel for these types"
        if op.decompose is not None:
            return None if self.fuses and op.cpu else "it is not standard ONNX"
        return "it has no decomposition; --target cpu keeps it" if self.standard_only else None


@functools.cache
def _objection_to_types(
    schema: OpSchema, opset: int, types: tuple[tuple[str, str], ...]
) -> str | None:
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    for variable, text in types:
        if text not in allowed.get(variable, [variable]):
            return f"ONNX does not allow {text} here at opset {opset}"
    # onnxruntime runs float16 nodes as float32, between casts of its own.
    widened = [(variable, text.replace("(float16)", "(float)")) for variable, text in types]
    kernels = [
        kernel
        for kernel in _kernels().get((schema.domain, schema.name), ())
        if schema.since_version in kernel.versions
    ]
    for kernel in kernels:
        for choice in (types, widened):
            if all(text in kernel.types.get(variable, (text,)) for variable, text in choice):
                return None
    if schema.name == "Constant" or schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return None  # it needs no kernel
    if not kernels:
        return f"onnxruntime has no kernel for it at opset {opset}"
    unmet = [
        text
        for variable, text in types
        if not any(text in kernel.types.get(variable, (text,)) for kernel in kernels)
    ]
    return f"onnxruntime has no kernel for {' with '.join(unmet[:1] or dict(types).values())}"


def _known_fault(node: ir.Node) -> str | None:
    chosen = constant_of(node.inputs[1]) if node.op_type == "Where" and node.inputs[1:] else None
    if chosen is not None and dtypes.has_negative_zero(chosen):
        return "onnxruntime's Where turns a chosen -0.0 into +0.0"
    return None
