"""Letting IntegerLinear nodes share the work of quantizing."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import made_by
from opwright.models.graphs import attribute_values, op_name
from opwright.ops.builtin.integer_linear.definition import INTEGER_LINEAR, PANEL_WIDTH
from opwright.rewrites.engine.rule import Site, graph_pass
from opwright.rewrites.fuse.linear.products import call_integer_layer, inputs_by_name
from opwright.rewrites.fuse.linear.weights import contents, is_replaceable, stored

INTEGER_OP = INTEGER_LINEAR.qualified_name
_BY_COLUMN = ("panels", "scales", "sums", "zero_points", "bias")


def finds_its_range(node: ir.Node) -> bool:
    return op_name(node) == INTEGER_OP and "x_scale" not in inputs_by_name(node)


def _siblings(graph: ir.Graph) -> list[list[ir.Node]]:
    """Nodes that differ only in their columns."""
    groups = defaultdict(list)
    for node in graph:
        if not finds_its_range(node) or len(node.outputs) > 1:
            continue
        inputs = inputs_by_name(node)
        constants = [inputs[name] for name in _BY_COLUMN if name in inputs]
        if len(constants) + 1 < len(inputs) or any(each.const_value is None for each in constants):
            continue
        scales, panels = inputs["scales"].const_value, inputs["panels"]
        if scales is not None and scales.size % PANEL_WIDTH == 0 and is_replaceable(panels):
            activation = node.attributes.get_string("activation", "none")
            groups[inputs["x"], panels.dtype, activation].append(node)
    return [group for group in groups.values() if len(group) > 1]


@graph_pass(start=lambda graph: next((group[0] for group in _siblings(graph)), None))
def join_integer_products(g: Site, first: ir.Node) -> dict[Value, Value]:
    """Make one IntegerLinear of those that read one input, such as a query, a key and a value."""
    replacements: dict[Value, Value] = {}
    for group in _siblings(g.facts.model.graph):
        members = list(map(inputs_by_name, group))
        widths = [contents(g, each["scales"]).size for each in members]
        inputs = {"x": members[0]["x"]}
        for name in _BY_COLUMN:
            if given := [each[name] for each in members if name in each]:
                parts = [
                    contents(g, each[name]) if name in each else np.zeros(width, g.dtype(given[0]))
                    for each, width in zip(members, widths, strict=True)
                ]
                inputs[name] = stored(g, np.concatenate(parts), members[0]["panels"], name)
        attributes = attribute_values(group[0]) | {"widths": widths}
        results = call_integer_layer(g, inputs, len(group), **attributes)
        replacements |= zip((node.outputs[0] for node in group), results, strict=True)
    return replacements


def _handovers(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Each node that searches the whole result of another, after that other."""
    for node in filter(finds_its_range, graph):
        maker = made_by(node.inputs[0], INTEGER_OP)
        if maker and len(maker.outputs) == 1 and "widths" not in maker.attributes:
            yield maker, node


@graph_pass(start=lambda graph: next((maker for maker, _ in _handovers(graph)), None))
def hand_over_ranges(g: Site, first: ir.Node) -> dict[Value, Value]:
    """Let an IntegerLinear find its result's range as it writes it, for the one that follows."""
    graph = g.facts.model.graph
    maker_of = {reader: maker for maker, reader in _handovers(graph)}
    makers = set(maker_of.values())
    grids: dict[ir.Node, Value] = {}
    replacements: dict[Value, Value] = {}
    for node in graph:
        if node in makers or node in maker_of:
            inputs = inputs_by_name(node) | (
                {"grid": grids[maker_of[node]]} if node in maker_of else {}
            )
            count = len(node.outputs) + (node in makers)
            results = call_integer_layer(g, inputs, count, **attribute_values(node))
            replacements |= zip(node.outputs, results, strict=False)
            grids[node] = results[-1]
    return replacements
