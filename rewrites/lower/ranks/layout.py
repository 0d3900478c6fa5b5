"""Merged forms of the ops that only move elements."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.inference import constant_integers
from opwright.graph.matching import operands
from opwright.graph.sizes import Size, product, reshaped, size_of, size_vector
from opwright.rewrites.engine.rule import Site
from opwright.rewrites.lower.ranks.merged import Group, Merged, group_alike, unmerged


def known_axes(node: ir.Node, position: int, rank: int) -> list[int]:
    if (axes := constant_integers(node, position, "axes")) is None:
        raise Decline(f"the axes of a {node.op_type} are not constant")
    return [axis % rank for axis in axes]


def _element(g: Site, vector: Value, position: int) -> Size:
    known = g.constant(vector)
    elements = g.facts.elements_of(vector) if known is None else known.tolist()
    if elements is not None and isinstance(element := elements[position], int):
        return element
    return g.Slice(vector, [position], [position + 1])


def reshape(g: Site, node: ir.Node, x: Merged, shape: Merged) -> list[Merged]:
    old_dims = g.shape(operands(node, 1)[0]) or ()
    sizes: list[Size] = []
    for axis, dim in enumerate(g.shape(node.outputs[0]) or ()):
        if isinstance(dim, int):
            sizes.append(dim)
        elif dim is not None and dim in old_dims:
            sizes.append(x.sizes[old_dims.index(dim)])
        else:
            sizes.append(_requested_size(g, node, x, shape.value, axis))
    resolved = [_without_minus_one(g, x, sizes, axis) for axis in range(len(sizes))]
    return [Merged(x.value, resolved)]


def _requested_size(g: Site, node: ir.Node, x: Merged, shape: Value, axis: int) -> Size:
    """Without `allowzero`, 0 stands for the input's size."""
    size = _element(g, shape, axis)
    if node.attributes.get_int("allowzero") or axis >= len(x.sizes):
        return size
    if isinstance(size, int):
        return size or x.sizes[axis]
    return g.Where(g.Equal(size, 0), size_vector(g, [x.sizes[axis]]), size)


def _without_minus_one(g: Site, x: Merged, sizes: Sequence[Size], axis: int) -> Size:
    size = sizes[axis]
    may_be_minus_one = size == -1 if isinstance(size, int) else -1 not in sizes
    if size in x.sizes or not may_be_minus_one:
        return size
    total = size_vector(g, [product(g, x.sizes)])
    others = size_vector(g, [product(g, [*sizes[:axis], *sizes[axis + 1 :]])])
    remainder = g.Div(total, g.Max(others, 1))
    return remainder if isinstance(size, int) else g.Where(g.Less(size, 0), remainder, size)


def flatten(g: Site, node: ir.Node, x: Merged) -> list[Merged]:
    axis = node.attributes.get_int("axis", 1)
    return [Merged(x.value, [product(g, x.sizes[:axis]), product(g, x.sizes[axis:])])]


def squeeze(g: Site, node: ir.Node, x: Merged, *_: Merged) -> list[Merged]:
    axes = known_axes(node, 1, len(x.sizes))
    if not axes and not all(isinstance(size, int) for size in x.sizes):
        raise Decline("a Squeeze names no axes, and some sizes vary")
    axes = axes or [axis for axis, size in enumerate(x.sizes) if size == 1]
    return [Merged(x.value, [size for axis, size in enumerate(x.sizes) if axis not in axes])]


def unsqueeze(g: Site, node: ir.Node, x: Merged, *_: Merged) -> list[Merged]:
    rank, old = g.rank(node.outputs[0]), iter(x.sizes)
    axes = known_axes(node, 1, rank)
    return [Merged(x.value, [1 if axis in axes else next(old) for axis in range(rank)])]


def transpose(g: Site, node: ir.Node, x: Merged) -> list[Merged]:
    """One Transpose if few enough blocks of axes move, and else one for each block."""
    order = list(node.attributes.get_ints("perm") or range(len(x.sizes))[::-1])
    wanted = [axis for axis in order if x.sizes[axis] != 1]
    current, value = sorted(wanted), x.value
    while current != wanted:
        steps = _steps_towards(current, wanted)
        step = next((each for each in steps if _fits(g, _blocks(current, each))), None)
        if step is None:
            raise Decline("a Transpose needs three axes")
        after = _blocks(current, step)
        before = sorted(after, key=lambda block: current.index(block[0]))
        value = Merged(value, x.sizes).grouped(g, before)
        value, current = g.Transpose(value, perm=[before.index(each) for each in after]), step
    return [Merged(value, [x.sizes[axis] for axis in order])]


def _fits(g: Site, blocks: Sequence[Group]) -> bool:
    return len(blocks) <= g.target.highest_rank


def _blocks(current: Sequence[int], wanted: Sequence[int]) -> list[Group]:
    """The runs of axes that are neighbours in both orders, in the wanted one."""
    shifts = [current.index(axis) - place for place, axis in enumerate(wanted)]
    return [[wanted[place] for place in group] for group in group_alike(shifts)]


def _steps_towards(current: list[int], wanted: list[int]) -> list[list[int]]:
    """Orders that are nearer to the wanted one, the nearest first.

    The last takes only three axes: the first misplaced axis comes forward with all that follow it.
    """
    blocks = _blocks(current, wanted)
    steps = []
    for count in range(len(blocks), 0, -1):
        placed = list(itertools.chain(*blocks[:count]))
        steps.append(placed + [axis for axis in current if axis not in placed])
    first = next(place for place, axis in enumerate(wanted) if axis != current[place])
    source = current.index(wanted[first])
    steps.append(current[:first] + current[source:] + current[first:source])
    return [step for step in steps if step != current]


def expand(g: Site, node: ir.Node, x: Merged, shape: Merged) -> list[Merged]:
    new_dims = g.shape(node.outputs[0]) or ()
    rank, length = len(new_dims), shape.sizes[0]
    if not isinstance(length, int):
        raise Decline("the length of an Expand's shape varies")
    old_dims = (*[1] * rank, *(g.shape(operands(node, 1)[0]) or ()))[-rank:]
    x, roles, asked = x.with_rank(rank), list[object](), list[Size]()
    for axis, (old, new) in enumerate(zip(old_dims, new_dims, strict=True)):
        if old == new and old is not None:
            roles.append(None if old == 1 else "kept")
            asked.append(1)
        else:
            roles.append("repeated" if old == 1 else axis)
            position = axis - rank + length
            asked.append(new if isinstance(new, int) else _element(g, shape.value, position))
    groups = group_alike(roles)
    wanted = [product(g, (asked[axis] for axis in group)) for group in groups]
    result = g.Expand(x.grouped(g, groups), size_vector(g, wanted))
    sizes = [
        asked[axis] if role == "repeated" else x.sizes[axis] for axis, role in enumerate(roles)
    ]
    for place, (axis, *_) in enumerate(groups):
        if roles[axis] == axis:
            sizes[axis] = size_of(g, result, place)
    return [Merged(result, sizes)]


def concat(g: Site, node: ir.Node, *pieces: Merged) -> list[Merged]:
    axis = node.attributes.get_int("axis", 1)
    result = g.Concat(*(piece.around(g, axis) for piece in pieces), axis=1)
    return [pieces[0].resized(g, axis, result)]


def split(g: Site, node: ir.Node, x: Merged, *_: Merged) -> list[Merged]:
    axis = node.attributes.get_int("axis", 0)
    attributes = {**node.attributes, "axis": ir.AttrInt64("axis", 1)}
    inputs = [x.around(g, axis), *node.inputs[1:]]
    pieces = g.emit("", "Split", inputs, list(attributes.values()), len(node.outputs))
    return [x.resized(g, axis, piece) for piece in pieces]


def gather(g: Site, node: ir.Node, x: Merged, indices: Merged) -> list[Merged]:
    axis = node.attributes.get_int("axis", 0) % len(x.sizes)
    positions = reshaped(g, indices.value, [product(g, indices.sizes)])
    result = g.Gather(x.around(g, axis), positions, axis=1)
    return [Merged(result, [*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]])]


def slice_(g: Site, node: ir.Node, x: Merged, *_: Merged) -> list[Merged]:
    """One axis after another."""
    if "starts" in node.attributes:
        bounds = [g.const(node.attributes[name].value) for name in ("starts", "ends")]
    else:
        bounds = [g.vector(each) for each in (*node.inputs[1:3], *node.inputs[4:]) if each]
    if not isinstance(count := unmerged(g, bounds[0]).sizes[0], int):
        raise Decline("the number of a Slice's axes varies")
    for place, axis in enumerate(known_axes(node, 3, len(x.sizes)) or range(count)):
        start, end, *step = (size_vector(g, [_element(g, each, place)]) for each in bounds)
        x = x.resized(g, axis, g.Slice(x.around(g, axis), start, end, [1], *step))
    return [x]


def shape(g: Site, node: ir.Node, x: Merged) -> list[Merged]:
    get = node.attributes.get_int
    return [unmerged(g, size_vector(g, x.sizes[get("start") : get("end")]))]
