"""Where tract's way with sizes gets a model into trouble.

It works out every size on loading, as a formula of the inputs' axes. Sizes have a type of their
own. An axis whose length the data decide gets a new symbol, with no value until it is computed.
"""

import re

import onnx_ir as ir

from opwright.graph.facts import Facts, constant_of, shape_of
from opwright.graph.formulas import (
    SIZE_OPERANDS,
    Known,
    has_sizes_from_data,
    matched_axes,
    merges_formulas,
    origin_of,
)
from opwright.graph.inference import constant_integers
from opwright.graph.matching import integer_in, made_by
from opwright.models.graphs import op_name
from opwright.rewrites.targets.quirks import input_at, rank_of, size_at

_USUAL_END = 2**31 - 1
_LONGEST_WALK = 200
# tract must prove that the sizes which meet in these ops agree.
_MATCHING_SIZES = frozenset(
    """Attention Conv ConvTranspose Einsum GRU GatherND Gemm If LSTM MatMul RNN Reshape Scan
    ScatterElements ScatterND Split Squeeze""".split()
)


def lets_sizes_escape(node: ir.Node, facts: Facts) -> bool:
    """Whether sizes reach the model's outputs, or an op that does not keep them as formulas."""
    results = [(each, origin_of(each, facts)) for each in node.outputs]
    if any(origin.holds_sizes and each.is_graph_output() for each, origin in results):
        return True
    result = results[0][1]
    if node.op_type in ("Cast", "CastLike", "Shape", "Size"):
        return result.holds_sizes and result.known is Known.AT_RUN_TIME
    places = {at for at, each in enumerate(node.inputs) if origin_of(each, facts).holds_sizes}
    if node.op_type != "TopK" and not has_sizes_from_data(node, facts):
        places -= {*SIZE_OPERANDS.get(node.op_type, ())}
    is_formula = result.known is Known.AS_FORMULA or (
        result.known is Known.AS_CONSTANT and (result.holds_sizes or node.op_type == "Equal")
    )
    return bool(places) and not is_formula


def measures_too_early(node: ir.Node, facts: Facts) -> bool:
    if not origin_of(input_at(node, 0), facts).is_sized_by_data:
        return False
    (result,) = node.outputs
    return result.is_graph_output() or not all(
        op_name(reader) == "Max" and made_by(input_at(reader, 1), "Neg")
        for reader in result.consumers()
    )


def counts_to_a_cast_size(node: ir.Node, facts: Facts) -> bool:
    start, step = (constant_of(input_at(node, at)) for at in (0, 2))
    cast = made_by(input_at(node, 1), "Cast", "CastLike")
    if cast is None or start is None or step is None or start % 1 or step % 1:
        return False
    size = origin_of(input_at(cast, 0), facts)
    return has_sizes_from_data(node, facts) and size.holds_sizes and size.known is Known.AS_FORMULA


def may_become_a_mask(node: ir.Node, facts: Facts) -> bool:
    """It follows positions through arithmetic, and wrongly splits a tensor where a mask changes."""

    def is_gathered(value: ir.Value) -> bool:
        return all(
            reader.op_type == "Gather"
            or (reader.op_type == "Unsqueeze" and is_gathered(reader.outputs[0]))
            for reader in value.consumers()
        )

    (positions,) = node.outputs
    return origin_of(positions, facts).known is not Known.AS_CONSTANT and not is_gathered(positions)


def cannot_count_elements(node: ir.Node, facts: Facts) -> bool:
    """It must prove that a Reshape keeps their number, and divide formulas to resolve a -1."""
    x, numbers = node.inputs[0], constant_integers(node, 1, "shape") or ()
    if (-1 in numbers and 0 not in numbers) or (rank_of(x) == 1 and made_by(x, "Gather")):
        return False
    given = (node.inputs[1] and facts.elements_of(node.inputs[1])) or ()
    divides_a_sum = -1 in given and any(
        re.search("[-+]", str(each)) for each in given if each != -1
    )
    return divides_a_sum or origin_of(x, facts).is_opaque or merges_formulas(node, facts)


def flattens_several_sizes(node: ir.Node, facts: Facts) -> bool:
    dims, axis = (
        (node.inputs[0] and shape_of(node.inputs[0])) or (),
        node.attributes.get_int("axis", 1),
    )
    sides = (dims[:axis], dims[axis:])
    return any(sum(not isinstance(dim, int) for dim in side) > 1 for side in sides) or (
        origin_of(node.inputs[0], facts).is_opaque
    )


def joins_unrelated_sizes(node: ir.Node, facts: Facts) -> bool:
    for group in matched_axes(node):
        dims = {(shape_of(value) or ())[axis] for value, axis in group}
        if all(isinstance(dim, int) for dim in dims) or len({*group}) == 1:
            continue
        is_opaque = any(origin_of(value, facts).is_opaque for value, _ in group)
        if (len(dims) > 1 or is_opaque) and len({_index_along(*each) for each in group}) > 1:
            return True
    return False


def _index_along(value: ir.Value, axis: int) -> ir.Value | None:
    """The index of the Gather that gave an axis its size, or else the value itself."""
    source: ir.Value | None = value
    while (gather := made_by(source, "Gather")) and len(
        shape_of(gather.inputs[1] or value) or ()
    ) == 1:
        if gather.attributes.get_int("axis", 0) == axis:
            return gather.inputs[1]
        source = gather.inputs[0]
    return value


def _cuts(node: ir.Node) -> list[tuple[int | None, int | None, int | None, int]]:
    """The length of the axis, and the start, stop and step, where they are numbers."""
    starts, stops = constant_integers(node, 1, "starts"), constant_integers(node, 2, "ends")
    count = len(starts or stops or ()) or size_at(input_at(node, 1), 0) or 0
    axes = constant_integers(node, 3, "axes", range(count)) or ()
    steps = constant_integers(node, 4, "steps", None) or [1] * len(axes)
    return [
        (size_at(node.inputs[0], axis), starts and starts[at], stops and stops[at], steps[at])
        for at, axis in enumerate(axes)
    ]


def slices_by_data(node: ir.Node, facts: Facts) -> bool:
    """Or with a step, which it gets wrong on formulas and moves across a Reshape."""
    is_loose = origin_of(node.inputs[0], facts).is_sized_by_data or len(node.inputs) == 1
    return has_sizes_from_data(node, facts) or any(
        step != 1 or (length is None and is_loose) for length, _, _, step in _cuts(node)
    )


def may_slice_outside(node: ir.Node, facts: Facts) -> bool:
    """Clamped bounds make formulas that tract cannot always match, so likely ones are trusted."""
    first, last = input_at(node, 1), input_at(node, 2)
    least = made_by(first, "Min")
    if (least and least.inputs[1] is last) or (integer_in(first) == 0 and made_by(last, "Min")):
        return False
    is_doubtful = False
    for length, start, stop, step in _cuts(node):
        if step != 1 or (start == 0 and stop is not None and stop >= _USUAL_END):
            continue
        if length is not None and start is not None and stop is not None:
            cut = range(length)[start:stop]
            if cut.start > cut.stop:
                return True
        elif length is None and (
            start is None or any(1 < abs(each or 0) < _USUAL_END for each in (start, stop))
        ):
            return True
        else:
            is_doubtful = True
    return is_doubtful and not _meets_other_sizes(node.outputs[0])


def _meets_other_sizes(value: ir.Value) -> bool:
    pending, seen = [value], set[ir.Node]()
    while pending and len(seen) < _LONGEST_WALK:
        for reader in {*pending.pop().consumers()} - seen:
            seen.add(reader)
            is_flattening = reader.op_type == "Reshape" and integer_in(reader.inputs[1]) == -1
            if reader.op_type in _MATCHING_SIZES and not is_flattening:
                return True
            pending += (
                each for each in reader.outputs if not (each.shape or ir.Shape([None])).is_static()
            )
    return bool(pending)
