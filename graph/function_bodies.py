"""The function bodies by which ONNX defines some of its ops in terms of others."""

import functools
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from opwright.graph import removal, schemas
from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.facts import Facts
from opwright.models.graphs import nested_graphs


def schema_body(node: ir.Node, facts: Facts) -> ir.Function | None:
    """The newest body that the model's opset has reached, or else the oldest."""
    schema: Any = schemas.find(
        node.op_type, facts.model.opset_imports.get(node.domain, 1), node.domain
    )
    if schema is None:
        return None
    fixed = schema.function_opset_versions
    if not (versions := fixed or schema.context_dependent_function_opset_versions):
        return None
    version = max((each for each in versions if each <= facts.opset), default=min(versions))
    if fixed:
        return _parsed(schema.get_function_with_opset_version(version))
    if any(value is not None and value.type is None for value in node.inputs):
        raise Decline("the types of its inputs are unknown")
    types = [
        b"" if value is None else ir.serde.serialize_value(value).type.SerializeToString()
        for value in node.inputs
    ]
    call = ir.serde.serialize_node(node).SerializeToString()
    try:
        data = schema.get_context_dependent_function_with_opset_version(version, call, types)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise Decline(f"ONNX cannot build its body: {error}") from error
    return _parsed(data) if data else None


@functools.lru_cache(maxsize=256)
def _parsed(data: bytes) -> ir.Function:
    proto = onnx.FunctionProto.FromString(data)
    # A body lists every output of its op, but computes only those that the node asks for.
    made = {name for node in proto.node for name in node.output}
    proto.output[:] = [name if name in made else proto.output[0] for name in proto.output]
    return ir.serde.deserialize_function(proto)


def inline_body(g: Builder, node: ir.Node, body: ir.Function) -> list[Value]:
    """Write the body's nodes as they are, at the body's own opset."""
    schema = schemas.find(node.op_type, g.facts.model.opset_imports[node.domain], node.domain)
    assert schema is not None
    defaults = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    results = g.inline(body.graph, node.inputs, defaults | dict(node.attributes))
    return results[: len(node.outputs)]


def body_is_accepted(
    node: ir.Node, facts: Facts, objection: Callable[[ir.Node, Facts], str | None]
) -> bool:
    """Whether the node has a body that needs no change, for a runtime that expands it itself."""
    g = Builder(facts, node.op_type)
    try:
        body = schema_body(node, facts)
        if body is None or not _is_current(node, body, facts.opset):
            return False
        inline_body(g, node, body)
        return not any(objection(each, facts) for each in g.nodes)
    except Decline:  # with unknown types, it is for the runtime to judge
        return any(value is not None and value.type is None for value in node.inputs)
    finally:
        removal.discard(g.nodes)


def _is_current(node: ir.Node, body: ir.Function, opset: int) -> bool:
    """Whether the body holds at this opset. A fixed one does not, once an op in it changed."""
    own = body.opset_imports.get("", opset)
    if not getattr(schemas.find(node.op_type, opset), "has_function", False):
        return own <= opset
    ops = {each.op_type for graph in nested_graphs(body.graph) for each in graph}
    versions = (getattr(schemas.find(op, opset), "since_version", own) for op in ops)
    return max(versions) <= own <= opset
