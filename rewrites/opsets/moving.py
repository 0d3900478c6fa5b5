"""Restating standard nodes for another opset, in place.

ONNX's own converter stops at the first foreign node and has few adapters that go downwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from opwright.graph import removal, schemas
from opwright.graph.builder import Builder, Decline
from opwright.graph.facts import Facts
from opwright.models.graphs import describe, subgraphs
from opwright.rewrites.opsets import downward, negatives, upward
from opwright.rewrites.opsets.form import Form

# The steps cover the changes from the first of these opsets to the last.
_KNOWN_OPSETS = range(schemas.OLDEST_OPSET, 30)


def restated(g: Builder, node: ir.Node, source: int, opset: int) -> Form | None:
    """The node's form at `opset`, or None if its op has not changed. Declines if it has none."""
    before, after = (schemas.find(node.op_type, each) for each in (source, opset))
    if node.domain or before is None or (after and after.since_version == before.since_version):
        return None
    crossed = range(min(source, opset) + 1, max(source, opset) + 1)
    for version in crossed:
        changed = schemas.find(node.op_type, version)
        if changed and changed.since_version == version and version not in _KNOWN_OPSETS[1:]:
            raise Decline(f"opwright does not know how the op changed in opset {version}")
    form = Form(node)
    steps = upward.STEPS if opset > source else downward.STEPS
    for version in crossed if opset > source else reversed(crossed):
        if opset < source:
            _drop_defaults_that_came_in(form, version)
        steps.cross(g, form, version)
        # At once, because a later step may rebuild the form without looking at the attribute.
        if opset < source and (older := schemas.find(form.op_type, version - 1)):
            _check_attributes(form, older)
    while form.inputs and form.inputs[-1] is None:
        form.inputs.pop()
    schema = schemas.find(form.op_type, opset)
    if schema is None or schema.deprecated:
        raise Decline("the op does not exist there")
    _check_form(form, schema)
    # Old exporters wrote integer constants all along, and every runtime takes them.
    if opset < source and not (form.op_type == "Constant" and opset < 9):
        _check_types(form, schema)
    return form


def move_graph(facts: Facts, graph: ir.Graph, source: int) -> int:
    """Restate a graph of opset `source` for the model's opset, and count the changed nodes."""
    changed = 0
    for node in list(graph):
        changed += sum(move_graph(facts, body, source) for body in subgraphs(node))
        changed += _edit(facts, node, functools.partial(_move_node, node=node, source=source))
    return changed


def remove_negatives(facts: Facts, node: ir.Node) -> bool:
    """Restate a node of an opset before 11 that was written as if that opset took negatives."""

    def change(g: Builder) -> bool:
        form = Form(node)
        negatives.count_axes_from_the_front(g, form)
        negatives.count_indices_from_the_front(g, form)
        return _write_back(g, form)

    return not node.domain and node.op_type in negatives.OPS and _edit(facts, node, change)


def _edit(facts: Facts, node: ir.Node, change: Callable[[Builder], bool]) -> bool:
    """Change a node in place, and put the nodes that this writes before it."""
    g = Builder(facts, node.outputs[0].name or node.op_type if node.outputs else "")
    formerly_read = [value.producer() for value in node.inputs if value is not None]
    if not change(g):
        return False
    assert node.graph is not None
    node.graph.insert_before(node, g.nodes)
    removal.remove_unread([*g.nodes, *filter(None, formerly_read)])
    return True


def adapt_nodes(g: Builder, source: int) -> None:
    """Restate the builder's nodes, copied from a body of opset `source`, for the model's opset."""
    pending, g.nodes = g.nodes[::-1], []
    try:
        while pending:
            for body in subgraphs(pending[-1]):
                move_graph(g.facts, body, source)
            _move_node(g, pending[-1], source)
            g.facts.reconsider(pending[-1])
            g.facts.infer(pending[-1])
            g.nodes.append(pending.pop())
    finally:  # so that the caller can discard them all
        g.nodes += pending[::-1]


def _move_node(g: Builder, node: ir.Node, source: int) -> bool:
    try:
        form = restated(g, node, source, g.opset)
    except Decline as reason:
        message = f"{describe(node)} cannot move from opset {source} to {g.opset}: {reason}"
        raise Decline(message) from reason
    return form is not None and _write_back(g, form)


def _write_back(g: Builder, form: Form) -> bool:
    """Make the form's node match it, and say whether that changed the node."""
    node = form.node
    inputs = [g.const(each) if isinstance(each, np.ndarray) else each for each in form.inputs]
    stale = [
        name for name, old in node.attributes.items() if form.attributes.get(name) is not old.value
    ]
    is_same_op = (form.op_type, inputs) == (node.op_type, list(node.inputs))
    if is_same_op and not stale and form.attributes.keys() == node.attributes.keys():
        return False
    for name in stale:
        del node.attributes[name]
    for name in sorted(form.attributes.keys() - node.attributes.keys()):
        node.attributes[name] = ir.convenience.convert_attribute(name, form.attributes[name])
    node.op_type = form.op_type
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
    return True


def _drop_defaults_that_came_in(form: Form, version: int) -> None:
    for name, default in _new_defaults(form.op_type, version).items():
        if form.attributes.get(name) == default:
            del form.attributes[name]


@functools.cache
def _new_defaults(op_type: str, version: int) -> dict[str, Any]:
    """The attributes that the op gained in this opset, with their defaults."""
    old, new = schemas.find(op_type, version - 1), schemas.find(op_type, version)
    if old is None or new is None:
        return {}
    return {
        name: ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in new.attributes.items()
        if name not in old.attributes and attribute.default_value.type
    }


def _check_attributes(form: Form, schema: OpSchema) -> None:
    if unknown := form.attributes.keys() - schema.attributes.keys():
        raise Decline(f"the op has no attribute {min(unknown)} there")


def _check_form(form: Form, schema: OpSchema) -> None:
    _check_attributes(form, schema)
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in form.attributes:
            raise Decline(f"the op needs the attribute {name} there")
    if not schema.min_input <= len(form.inputs) <= schema.max_input:
        raise Decline(f"the op does not take {len(form.inputs)} inputs there")
    if len(form.node.outputs) > schema.max_output:
        raise Decline(f"the op does not give {len(form.node.outputs)} outputs there")


def _check_types(form: Form, schema: OpSchema) -> None:
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    bound: dict[str, str] = {}
    for formals, values in ((schema.inputs, form.inputs), (schema.outputs, form.node.outputs)):
        for position, value in enumerate(values):
            if not isinstance(value, ir.Value) or not value.dtype:
                continue
            formal, text = formals[min(position, len(formals) - 1)], schemas.type_text(value.type)
            is_tied = formal.is_homogeneous and bound.setdefault(formal.type_str, text) != text
            if is_tied or text not in allowed.get(formal.type_str, [formal.type_str]):
                raise Decline(f"its {formal.name} cannot be {text} there")


def oldest_ir_version(model: ir.Model) -> int:
    """That the model's opsets allow."""
    imports = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
    return onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
