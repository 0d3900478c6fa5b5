"""The CPU provider of the installed onnxruntime, from its own registry of kernels."""

import functools
import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnx.defs import OpSchema
from onnxruntime.capi import _pybind_state

from opwright.graph import function_bodies, schemas
from opwright.graph.facts import Facts
from opwright.models import runners
from opwright.models.extensions import EXTENSIONS_DOMAIN
from opwright.models.graphs import element_type
from opwright.models.providers import CPU_PROVIDER
from opwright.ops import catalog
from opwright.ops.record import Op
from opwright.rewrites.targets import extensions, registries
from opwright.rewrites.targets.kernels import (
    Kernel,
    Signature,
    missing_kernel,
    signature_of,
    type_name,
)
from opwright.rewrites.targets.objections import Objection, unsupported
from opwright.rewrites.targets.runtimes.onnxruntime.adapter import ADAPTER

_STANDARD_DOMAINS = ("", "ai.onnx.ml")

_BODIES_THAT_RUN: weakref.WeakKeyDictionary[Facts, dict[object, bool]] = weakref.WeakKeyDictionary()


@functools.cache
def registry(provider: str) -> dict[tuple[str, str], list[Any]]:
    """onnxruntime's records of a provider's kernels, by domain and op."""
    records = defaultdict(list)
    for each in _pybind_state.get_all_opkernel_def():
        if each.provider == provider:
            records[each.domain, each.op_name].append(each)
    return dict(records)


@functools.cache
def registered_kernels(provider: str, domain: str, op_type: str) -> list[Kernel]:
    return [
        registries.kernel_of(domain, op_type, each.version_range, each.type_constraints)
        for each in registry(provider).get((domain, op_type), ())
    ]


def _load(model: onnx.ModelProto) -> None:
    options = runners.quiet_options()
    options.intra_op_num_threads = 1
    runners.OnnxRuntimeRunner(model, options)


@functools.cache
def newest_opset() -> int:
    return registries.newest_opset(_load)


@functools.cache
def newest_ir_version() -> int:
    return registries.newest_ir_version(_load)


def provider_settings() -> dict[str, Any]:
    """What the table of every provider of the installed onnxruntime starts with."""
    return {
        "opsets": [1, newest_opset()],
        "ir_version": newest_ir_version(),
        "folds_constants": True,
        "expands_functions": True,
    }


@dataclass(frozen=True)
class OnnxRuntimeCpu:
    name: str
    standard_only: bool
    highest_rank = None
    runs_our_kernels = True
    needs_static_shapes = False
    interface_types = None
    adapter = ADAPTER

    @property
    def description(self) -> str:
        kind = "standard ONNX that runs on" if self.standard_only else "the CPU provider of"
        return f"{kind} onnxruntime {onnxruntime.__version__}, read from the installed registry"

    @property
    def opsets(self) -> range:
        return range(1, newest_opset() + 1)

    @property
    def newest_ir_version(self) -> int:
        return newest_ir_version()

    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        return unsupported(self.objection_to_loading(node, facts)) or ADAPTER.quirk_of(node, facts)

    def objection_to_loading(self, node: ir.Node, facts: Facts) -> str | None:
        if op := catalog.find(node.domain, node.op_type):
            return self._objection_to_op(node, op)
        if node.domain == EXTENSIONS_DOMAIN:  # which `opwright.InferenceSession` runs
            return extensions.objection(node.op_type)
        if (node.domain, node.op_type) == ("", "Constant"):
            return None
        opset = facts.model.opset_imports.get(node.domain, 1)
        schema = schemas.find(node.op_type, opset, node.domain)
        if schema is None or node.domain not in _STANDARD_DOMAINS:
            return self._objection_to_foreign_node(node, schema)
        objection = _objection_to_types(schema, opset, signature_of(schema, node))
        return None if objection and self._runs_its_body(node, facts, schema) else objection

    def _runs_its_body(self, node: ir.Node, facts: Facts, schema: OpSchema) -> bool:
        """Without a kernel, onnxruntime runs the op's function body."""
        inputs = [each and (each.type, each.shape and len(each.shape)) for each in node.inputs]
        outputs = [bool(each.name) for each in node.outputs]
        key = schema, facts.opset, repr((inputs, outputs, [*node.attributes.values()]))
        answers = _BODIES_THAT_RUN.setdefault(facts, {})
        if key not in answers:
            answers[key] = function_bodies.body_is_accepted(node, facts, self.objection_to_loading)
        return answers[key]

    def _objection_to_foreign_node(self, node: ir.Node, schema: OpSchema | None) -> str | None:
        if (node.domain, node.op_type) not in registry(CPU_PROVIDER):
            if schema is not None:
                return "onnxruntime has no kernel for it"
            return "neither ONNX nor onnxruntime knows this op"
        if self.standard_only:
            return "only onnxruntime knows this op; --target cpu keeps it"
        formals = getattr(schemas.own_schemas().get((node.domain, node.op_type)), "inputs", ())
        signature = [
            (formal.typeStr, _as_computed(type_name(schemas.type_text(value.type))))
            for formal, value in zip(formals, node.inputs, strict=False)
            if value is not None and value.dtype
        ]
        kernels = registered_kernels(CPU_PROVIDER, node.domain, node.op_type)
        for variable, name in signature:
            offered = [kernel.types.get(variable, [name]) for kernel in kernels]
            if name not in map(_as_computed, itertools.chain(*offered)):
                return f"onnxruntime has no kernel for {name}"
        return None

    def _objection_to_op(self, node: ir.Node, op: Op) -> str | None:
        binding = op.bind(list(map(element_type, node.inputs)))
        if binding.keys() != op.types.keys() or not op.runs_in_session(binding):
            return "it has no kernel for these types"
        if op.decompose is None and self.standard_only:
            return "it has no decomposition; --target cpu keeps it"
        return None


STANDARD_CPU = OnnxRuntimeCpu("cpu", standard_only=True)


def has_cpu_kernel(node: ir.Node, facts: Facts) -> bool:
    """For exactly this standard node's types, with no cast and no function body."""
    if node.domain or (schema := schemas.find(node.op_type, facts.opset)) is None:
        return False
    kernels = registered_kernels(CPU_PROVIDER, "", node.op_type)
    return not missing_kernel(kernels, schema, facts.opset, signature_of(schema, node))


def _as_computed(name: str) -> str:
    """onnxruntime runs float16 nodes as float32, between casts of its own."""
    return "float32" if name == "float16" else name


@functools.cache
def _objection_to_types(schema: OpSchema, opset: int, signature: Signature) -> str | None:
    kernels = registered_kernels(CPU_PROVIDER, schema.domain, schema.name)
    widened = tuple((variable, _as_computed(name)) for variable, name in signature)
    missing = missing_kernel(kernels, schema, opset, signature)
    if missing and missing_kernel(kernels, schema, opset, widened):
        return f"onnxruntime has no kernel {missing}"
    return None
