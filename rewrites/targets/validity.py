"""What no runtime accepts: nodes that break the rules of ONNX itself."""

import functools

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from opwright.graph import schemas
from opwright.graph.facts import Facts
from opwright.models.graphs import subgraphs
from opwright.rewrites.targets.kernels import Signature, signature_of, type_name
from opwright.rewrites.targets.objections import Objection, invalid


def objection(node: ir.Node, facts: Facts) -> Objection | None:
    opset = facts.model.opset_imports.get(node.domain, 1)
    schema = schemas.find(node.op_type, opset, node.domain)
    # Old exporters wrote integer constants before ONNX allowed them, and runtimes take them.
    if schema is None or (schema.name == "Constant" and opset < 9):
        return None
    return (
        malformation(node, facts)
        or _stale_declaration(node, facts, schema)
        or _objection_to_types(schema, opset, signature_of(schema, node))
    )


def malformation(node: ir.Node, facts: Facts) -> Objection | None:
    """What is wrong with the node's inputs and attributes, whatever their types."""
    schema = schemas.find(node.op_type, facts.model.opset_imports.get(node.domain, 1), node.domain)
    if schema is None:
        return None
    present = tuple(value is not None for value in node.inputs)
    return _objection_to_layout(schema, present, len(node.outputs), tuple(node.attributes))


@functools.cache
def _objection_to_layout(
    schema: OpSchema, present: tuple[bool, ...], outputs: int, attributes: tuple[str, ...]
) -> Objection | None:
    inputs = len(present)
    if not schema.min_output <= outputs <= schema.max_output:
        return invalid(f"version {schema.since_version} of the op does not give {outputs} outputs")
    for formal, is_present in zip(schema.inputs, present, strict=False):
        if not is_present and formal.option == OpSchema.FormalParameterOption.Single:
            return invalid(f"it lacks the input {formal.name!r}")
    if not schema.min_input <= inputs <= schema.max_input:
        return invalid(f"version {schema.since_version} of the op does not take {inputs} inputs")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in attributes:
            return invalid(f"it lacks the attribute {name!r}")
    for name in attributes:
        is_unchecked = name.startswith("__") or schema.name == "LayerNormalization"
        if name not in schema.attributes and not is_unchecked:
            return invalid(f"version {schema.since_version} of the op has no attribute {name!r}")
    return None


@functools.cache
def _objection_to_types(schema: OpSchema, opset: int, signature: Signature) -> Objection | None:
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    mixed = {each.type_str for each in (*schema.inputs, *schema.outputs) if not each.is_homogeneous}
    bound: dict[str, str] = {}
    for variable, name in signature:
        if variable not in mixed and bound.setdefault(variable, name) != name:
            return invalid(f"it mixes {bound[variable]} and {name}, where ONNX wants one type")
    for variable, name in signature:
        if name not in map(type_name, allowed.get(variable, [variable])):
            return Objection(f"ONNX does not allow {name} here at opset {opset}")
    return None


def _stale_declaration(node: ir.Node, facts: Facts, schema: OpSchema) -> Objection | None:
    """Converters to float16 often relabel a value and leave the node that makes it."""
    for value in node.outputs:
        declared, _ = facts.declared_type_and_shape(value)
        if declared is None or value.type is None or declared.dtype in (0, value.type.dtype):
            continue
        if _dtype_by_onnx(node, schema, value) == value.type.dtype:
            made, said = (type_name(schemas.type_text(each)) for each in (value.type, declared))
            return invalid(f"it makes {made}, but the file declares {value.name!r} as {said}")
    return None


def _dtype_by_onnx(node: ir.Node, schema: OpSchema, output: ir.Value) -> int | None:
    """A second opinion, before a model is called invalid."""
    inputs = [value for value in node.inputs if value is not None]
    if subgraphs(node) or any(value.type is None for value in inputs):
        return None
    types = {value.name or "": ir.serde.serialize_value(value).type for value in inputs}
    try:
        proto = ir.serde.serialize_node(node)
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    return inferred.get(output.name or "", onnx.TypeProto()).tensor_type.elem_type
