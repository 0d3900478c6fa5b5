"""Declared shapes that contradict the graph.

onnxruntime folds Shape nodes and reuses buffers by them, so a wrong one can change results.
"""

import re
from collections.abc import Set

import onnx_ir as ir

from opwright.graph.facts import Facts, is_tensor, shape_of
from opwright.models.flaws import ONNXRUNTIME, OPENVINO, Flaw, and_more
from opwright.models.inputs import is_fixed
from opwright.ops.shapes import Dim
from opwright.rewrites.repairs.axis_names import UnrelatedAxes


def restore_repaired(facts: Facts) -> list[Flaw]:
    """As `Facts.restore`, but for the wrong annotations. Every node must have been inferred."""
    unrelated_axes = UnrelatedAxes(facts.model)
    flaws = _repair_shapes(facts)
    facts.restore()
    return flaws + unrelated_axes.split()


def _repair_shapes(facts: Facts) -> list[Flaw]:
    graph = facts.model.graph
    axes = {dim for value in graph.inputs for dim in shape_of(value) or () if isinstance(dim, str)}
    sizes_by_name: dict[str, Dim] = {name: name for name in axes}
    impossible, too_narrow = list[str](), list[str]()
    for node in graph.all_nodes():
        for value in node.outputs:
            declared = facts.declared_type_and_shape(value)[1]
            if declared is None or not is_tensor(value) or (shape := shape_of(value)) is None:
                continue
            pairs = list(zip(declared, shape, strict=False))
            if len(declared) != len(shape) or any(_are_other_numbers(*pair) for pair in pairs):
                found = impossible
            elif any(_names_another_size(*pair, axes, sizes_by_name) for pair in pairs):
                found = too_narrow
            else:
                continue
            known = tuple(dim if _is_definite(dim, axes) else None for dim in shape)
            facts.annotate(value, known)
            shown = ",".join("?" if dim is None else str(dim) for dim in known)
            found.append(f"{value.name!r} is declared as {declared}, but the graph makes [{shown}]")
    remedy = "it is now declared as the graph makes it"
    return [
        Flaw(found[0] + and_more(found), remedy, tolerated_by=tolerated_by)
        for found, tolerated_by in ((impossible, ONNXRUNTIME + OPENVINO), (too_narrow, None))
        if found
    ]


def forget_shapes(original: ir.Model, repaired: ir.Model) -> None:
    """Make the original fit to be the truth: no annotation may mislead the runtime.

    Its inputs get the repaired names, so that those axes are tried with different sizes.
    """
    shapes = {value.name: value.shape for value in repaired.graph.inputs}
    for value in original.graph.inputs:
        value.shape = shapes.get(value.name, value.shape)
    for node in original.graph.all_nodes():
        for value in filter(is_tensor, node.outputs):
            value.shape = None


def _are_other_numbers(declared: int | ir.SymbolicDim, inferred: Dim) -> bool:
    return isinstance(inferred, int) and is_fixed(declared) and declared != inferred


def _names_another_size(
    declared: int | ir.SymbolicDim, inferred: Dim, axes: Set[str], sizes_by_name: dict[str, Dim]
) -> bool:
    """A number for an axis that varies, or a name that stands for a different size elsewhere."""
    if isinstance(declared, int):
        return is_fixed(declared) and inferred in axes
    if declared.value in (None, "?") or not _is_definite(inferred, axes):
        return False
    earlier = sizes_by_name.setdefault(str(declared), inferred)
    if isinstance(earlier, int) or isinstance(inferred, int):
        return isinstance(earlier, int) and isinstance(inferred, int) and earlier != inferred
    # Other formulas may be equal on every input that the model takes.
    return earlier != inferred and _multiplied_axis(earlier) == _multiplied_axis(inferred)


def _is_definite(dim: Dim, axes: Set[str]) -> bool:
    return isinstance(dim, int) or (dim is not None and _multiplied_axis(dim) in axes)


def _multiplied_axis(dim: Dim) -> str:
    """The `n` of `2*n + 1`."""
    return re.sub(r"^\d+\*| [+-] \d+$", "", str(dim))
