"""What a runtime's quirks are written with: the faults of ops for which it has a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import Facts, constant_of, shape_of
from opwright.graph.formulas import is_never_negative, origin_of
from opwright.graph.matching import integer_in, made_by
from opwright.models.graphs import op_name
from opwright.rewrites.targets.objections import Objection, Severity

EVERY_OP = ()


class Fault(NamedTuple):
    """A quirk of only some releases, which holds where the table lists its name."""

    name: str
    example: str
    """A model that shows it, as ONNX text."""


class Quirk(NamedTuple):
    ops: tuple[str, ...]
    applies: Callable[..., bool]
    """Takes the node, and then the facts if `reads_facts` is set."""
    objection: Objection
    reads_facts: bool = False
    is_missing_kernel: bool = False
    """Whether it is excused as a missing kernel is: if the node is folded or expanded."""
    fault: Fault | None = None

    def holds(self, node: ir.Node, facts: Facts) -> bool:
        return self.applies(node, facts) if self.reads_facts else self.applies(node)


def limit(ops: str, reason: str, applies: Callable[..., bool], reads_facts: bool = False) -> Quirk:
    """A form of these ops, separated by spaces, for which the runtime has no kernel."""
    return Quirk(tuple(ops.split()), applies, Objection(reason), reads_facts, True)


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def rank_of(value: ir.Value | None) -> int | None:
    shape = None if value is None else shape_of(value)
    return None if shape is None else len(shape)


def attribute_of(node: ir.Node, name: str) -> Any:
    return node.attributes[name].value if name in node.attributes else None


def size_at(value: ir.Value | None, axis: int) -> int | None:
    shape = (None if value is None else shape_of(value)) or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def gives_causal_scores(node: ir.Node) -> bool:
    is_asked_for = len(node.outputs) > 3 and attribute_of(node, "qk_matmul_output_mode") == 2
    return is_asked_for and bool(attribute_of(node, "is_causal"))


def is_static(value: ir.Value | None) -> bool:
    shape = None if value is None else shape_of(value)
    return shape is not None and all(isinstance(size, int) for size in shape)


def is_computed(value: ir.Value | None) -> bool:
    """As opposed to absent, or stored in the file as an initializer or a Constant."""
    if value is None:
        return False
    producer = value.producer()
    return value.const_value is None or (producer is not None and op_name(producer) != "Constant")


def is_empty(value: ir.Value | None) -> bool:
    """Whether it is known to have no elements."""
    return value is not None and 0 in (shape_of(value) or ())


def is_dilated(node: ir.Node) -> bool:
    return any(step > 1 for step in attribute_of(node, "dilations") or ())


def has_uneven_pads(node: ir.Node) -> bool:
    """Whether some axis gets more at one end than at the other."""
    pads = list(attribute_of(node, "pads") or ())
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :]


def counts_padding_in_ceil_mode(node: ir.Node) -> bool:
    return bool(attribute_of(node, "ceil_mode") and attribute_of(node, "count_include_pad"))


def may_start_a_window_past_the_end(node: ir.Node) -> bool:
    """ONNX drops such a window of a pool with ceil_mode."""
    kernel, ends = attribute_of(node, "kernel_shape"), attribute_of(node, "pads") or [0]
    spans = np.subtract(kernel, 1) * (attribute_of(node, "dilations") or 1)
    reach = np.add(ends[len(ends) // 2 :], attribute_of(node, "strides") or 1) - 1
    return bool(attribute_of(node, "ceil_mode") and (reach > spans).any())


def has_further_outputs(node: ir.Node) -> bool:
    return any(each.name for each in node.outputs[1:])


def by_axis(node: ir.Node, values: Sequence[Any], axes: Sequence[int] | None) -> dict[int, Any]:
    """Values that are given for these axes of the first input, or for all, by negative axis."""
    rank = rank_of(input_at(node, 0)) or len(values)
    named = range(rank) if axes is None else axes
    return {axis % rank - rank: value for axis, value in zip(named, values, strict=False)}


def may_index_from_the_end(node: ir.Node) -> bool:
    """For GatherND and ScatterND, unless a Where has already moved the indices that are below 0."""
    indices = input_at(node, 1)
    choice = made_by(indices, "Where")
    test = choice and made_by(choice.inputs[0], "Less")
    return not (is_never_negative(indices) or (test and integer_in(test.inputs[1]) == 0))


def is_lengthened(value: ir.Value | None) -> bool:
    """Whether a filler has been joined to its end."""
    cast = made_by(value, "Cast", "CastLike")
    longer = made_by(cast.inputs[0] if cast else value, "Concat")
    filler = longer.inputs[-1] if longer else None
    while gather := made_by(filler, "Gather"):  # which is how some targets get their Expand
        filler = gather.inputs[0]
    return filler is not None and bool(filler.const_value is not None or made_by(filler, "Expand"))


def _is_a_later_piece(value: ir.Value | None, depth: int = 8) -> bool:
    """Whether a dynamic axis was cut from a place that it may not reach, as in tensor_split."""
    if value is None or (node := value.producer()) is None or not depth:
        return False
    open_dims = {dim for dim in shape_of(value) or () if not isinstance(dim, int)}
    keeping = [each for each in node.inputs if each and open_dims <= set(shape_of(each) or ())]
    if op_name(node) == "Split" and not keeping:
        return is_computed(input_at(node, 1))
    if op_name(node) == "Slice" and not keeping:
        starts = constant_of(input_at(node, 1))
        return starts is None or bool((starts > 0).any())
    return bool(open_dims and keeping) and _is_a_later_piece(keeping[0], depth - 1)


def fails_when_empty(runtime: str, *other_ops: str, on_pieces: bool = False) -> Quirk:
    """For tensors whose size the data decide, as after NonZero. Inputs are not judged."""
    reductions = (f"Reduce{kind}" for kind in "L1 L2 Max Mean Min Prod Sum SumSquare".split())

    def may_be_empty(node: ir.Node, facts: Facts) -> bool:
        x = node.inputs[0]
        is_at_risk = origin_of(x, facts).is_sized_by_data or (on_pieces and _is_a_later_piece(x))
        return is_at_risk and not is_lengthened(x)

    reason = f"{runtime} fails if the data leave this tensor empty"
    objection = Objection(reason, Severity.WRONG_RESULT, "never-run-empty")
    return Quirk((*reductions, *other_ops), may_be_empty, objection, reads_facts=True)
