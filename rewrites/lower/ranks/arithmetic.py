"""Merged forms of the ops that compute."""

from collections.abc import Sequence

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.sizes import Size, size_of
from opwright.rewrites.engine.rule import Site
from opwright.rewrites.lower.ranks.layout import known_axes
from opwright.rewrites.lower.ranks.merged import Group, Merged, group_alike


def elementwise(g: Site, node: ir.Node, *given: Merged) -> list[Merged]:
    if node.op_type.endswith("Linear") and any(size != 1 for size in given[1].sizes):
        raise Decline(f"a {node.op_type} has more than one scale")
    rank = max(len(each.sizes) for each in given)
    aligned = [each.with_rank(rank) for each in given]
    groups = _broadcast_groups(g, node, rank, range(rank))
    # Clip's bounds, for one, have to stay scalars.
    remaining = iter(
        each.value
        if each.sizes in ([], [1]) and g.rank(each.value) < 2
        else wide.grouped(g, groups)
        for each, wide in zip(given, aligned, strict=True)
    )
    inputs = [value and next(remaining) for value in node.inputs]
    (result,) = g.emit("", node.op_type, inputs, list(node.attributes.values()), 1)
    return [Merged(result, _broadcast_sizes(g, aligned, groups, result))]


def matmul(g: Site, node: ir.Node, *given: Merged) -> list[Merged]:
    if min(len(each.sizes) for each in given) < 2:
        raise Decline("a MatMul has a vector as an operand")
    rank = max(len(each.sizes) for each in given)
    left, right = (each.with_rank(rank) for each in given)
    groups = _broadcast_groups(g, node, rank, range(rank - 2))
    matrices = [
        each.grouped(g, [*groups * (len(own.sizes) > 2), [-2], [-1]])
        for each, own in zip((left, right), given, strict=True)
    ]
    result = g.MatMul(*matrices)
    batch = _broadcast_sizes(g, [left, right], groups, result)[:-2]
    return [Merged(result, [*batch, left.sizes[-2], right.sizes[-1]])]


def _broadcast_groups(g: Site, node: ir.Node, rank: int, axes: range) -> list[Group]:
    """Axes merge if the same operands are stretched along them."""
    shapes = [(*[1] * rank, *(g.shape(each) or ()))[-rank:] for each in node.inputs if each]
    roles: list[object] = []
    for axis in axes:
        dims = [shape[axis] for shape in shapes if shape[axis] != 1]
        if len(dims) > 1 and (None in dims or len(set(dims)) > 1):
            roles.append(axis)  # any of them may turn out to be 1
        else:
            roles.append(tuple(shape[axis] == 1 for shape in shapes) if dims else None)
    return group_alike(roles)


def _broadcast_sizes(
    g: Site, aligned: Sequence[Merged], groups: Sequence[Group], result: Value
) -> list[Size]:
    columns = list(zip(*(each.sizes for each in aligned), strict=True))
    sizes: list[Size] = [next((size for size in column if size != 1), 1) for column in columns]
    for place, (axis, *others) in enumerate(groups):
        if not others and len({*columns[axis]} - {1}) > 1:
            sizes[axis] = size_of(g, result, place)
    return sizes


def reduction(g: Site, node: ir.Node, x: Merged, *_: Merged) -> list[Merged]:
    rank = len(x.sizes)
    if not (axes := known_axes(node, 1, rank)) and node.attributes.get_int("noop_with_empty_axes"):
        raise Decline(f"a {node.op_type} reduces no axis")
    is_reduced = [axis in axes or not axes for axis in range(rank)]
    groups = group_alike(
        [None if x.sizes[axis] == 1 and not role else role for axis, role in enumerate(is_reduced)]
    )
    places = [place for place, group in enumerate(groups) if is_reduced[group[0]]]
    (result,) = g.multi(node.op_type, 1, x.grouped(g, groups), places)
    return [Merged(result, _reduced_sizes(node, x, is_reduced))]


def position_of_extreme(g: Site, node: ir.Node, x: Merged) -> list[Merged]:
    rank = len(x.sizes)
    axis = node.attributes.get_int("axis", 0) % rank
    sizes = _reduced_sizes(node, x, [each == axis for each in range(rank)])
    return [Merged(_along(g, node, x, axis), sizes)]


def softmax(g: Site, node: ir.Node, x: Merged) -> list[Merged]:
    if g.opset >= 13:
        return [Merged(_along(g, node, x, node.attributes.get_int("axis", -1)), x.sizes)]
    # Before opset 13 it spans every axis from its own on.
    axes, axis = range(len(x.sizes)), node.attributes.get_int("axis", 1)
    (result,) = g.multi(node.op_type, 1, x.grouped(g, [axes[:axis], axes[axis:]]), axis=1)
    return [Merged(result, x.sizes)]


def _along(g: Site, node: ir.Node, x: Merged, axis: int) -> Value:
    attributes = {**node.attributes, "axis": ir.AttrInt64("axis", 1)}
    axes = range(len(x.sizes))
    # Some runtimes take only the last axis, so it stays the last.
    value = x.grouped(g, [axes[:-1], [-1]]) if axes[axis] == axes[-1] else x.around(g, axis)
    return g.emit("", node.op_type, [value], list(attributes.values()), 1)[0]


def _reduced_sizes(node: ir.Node, x: Merged, is_reduced: Sequence[bool]) -> list[Size]:
    keeps_axes = node.attributes.get_int("keepdims", 1)
    pairs = zip(x.sizes, is_reduced, strict=True)
    return [1 if reduced else size for size, reduced in pairs if keeps_axes or not reduced]
