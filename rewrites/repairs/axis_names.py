"""One name on axes of the inputs that may have different sizes.

onnxruntime takes two values with the same named shape to be equally large, and fails when it reuses
the buffer of one for the other.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set

import onnx_ir as ir

from opwright.graph.facts import shape_of
from opwright.models import dtypes
from opwright.models.flaws import Flaw
from opwright.models.graphs import element_type, required_inputs, subgraphs
from opwright.ops.shapes import Dim


def split_by_sizes(model: ir.Model, given: Iterable[Mapping[str, Sequence[int]]]) -> list[Flaw]:
    """Where the user's own inputs, given by their shapes, have two sizes for one name."""
    flaws = []
    for shapes in given:
        names: dict[tuple[str, int], str] = {}
        first_sizes: dict[str, int] = {}
        for value in model.graph.inputs:
            dims, sizes = shape_of(value) or (), shapes.get(value.name or "", ())
            for axis, (dim, size) in enumerate(zip(dims, sizes, strict=False)):
                if not _is_name(dim) or first_sizes.setdefault(name := str(dim), size) == size:
                    continue
                new = names.setdefault((name, size), _free_name(model.graph, name, value))
                _rename(value, [axis], new)
                computed = [each for node in model.graph.all_nodes() for each in node.outputs]
                _forget_name(computed, name)
                problem = f"the axis name {name!r} stands for {first_sizes[name]} and for {size}"
                flaws.append(_flaw(problem, value, new))
    return flaws


class UnrelatedAxes:
    """Axes of one name that the graph never brings together, so their sizes are free to differ.

    They are found while the model has its inferred shapes, and split once it has its own again.
    """

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        holders: dict[str, list[ir.Value]] = defaultdict(list)
        for value in required_inputs(model.graph):
            for name in dict.fromkeys(filter(_is_name, shape_of(value) or ())):
                holders[str(name)].append(value)
        self._found = [
            (name, value, reach)
            for name, inputs in holders.items()
            if len(inputs) > 1
            for value, reach in _unrelated(model.graph, name, inputs, holders.keys()).items()
        ]

    def split(self) -> list[Flaw]:
        flaws = []
        for name, value, reach in self._found:
            new = _free_name(self._graph, name, value)
            for each in reach:
                _rename(each, _axes_called(each, name), new)
            problem = f"the axis name {name!r} is on inputs that need not have the same size there"
            flaws.append(_flaw(problem, value, new))
        return flaws


def _unrelated(
    graph: ir.Graph, name: str, inputs: list[ir.Value], plain_axes: Collection[str]
) -> dict[ir.Value, list[ir.Value]]:
    """Each input that needs a name of its own, with the values that take the axis from it."""
    others = {*plain_axes} - {name}
    origins = {value: value for value in inputs}
    free = set(inputs)
    for node in graph:
        if not free or subgraphs(node):
            return {}
        if not (sources := {origins[each] for each in node.inputs if each in origins}):
            continue
        if _joins_along(node, name):
            continue
        if len(sources) > 1 or node.domain or _meets_another_size(node, origins, others):
            free -= sources
        for value in node.outputs:
            if _may_depend(value, others):
                origins[value] = next(iter(sources))
    inner = [each for each in origins if each not in inputs and not each.is_graph_output()]
    makers: dict[object, set[ir.Value]] = defaultdict(set)
    for value in filter(lambda each: _axes_called(each, name), inner):
        makers[shape_of(value)].add(origins[value])
    # Only values that could share a buffer do harm.
    at_risk = {each for group in makers.values() if len(group) > 1 for each in group}
    renamed = [each for each in inputs if each in free & at_risk]
    if at_risk <= free:
        renamed = renamed[1:]  # one keeps the name
    return {each: [value for value in origins if origins[value] is each] for each in renamed}


def _joins_along(node: ir.Node, name: str) -> bool:
    axis = node.attributes.get_int("axis", 0) if node.op_type == "Concat" else None
    return axis is not None and all(
        (shape := each and shape_of(each)) and _axes_called(each, name) == [axis % len(shape)]
        for each in node.inputs
        if each is not None
    )


def _meets_another_size(node: ir.Node, origins: Collection[ir.Value], others: Set[str]) -> bool:
    operands = [each for each in node.inputs if each is not None and each.const_value is None]
    own = {dim for each in operands if each in origins for dim in shape_of(each) or ()}
    return any(
        _may_depend(each, others) or any(_is_name(dim) for dim in {*(shape_of(each) or ())} - own)
        for each in operands
        if each not in origins
    )


def _may_depend(value: ir.Value, others: Set[str]) -> bool:
    """Whether the axis may decide its shape, or its elements if they could be sizes."""
    if (shape := shape_of(value)) is None:
        return True
    could_be_sizes = len(shape) < 2 and element_type(value) == dtypes.INT64
    return could_be_sizes or not all(isinstance(dim, int) or dim in others for dim in shape)


def _is_name(dim: Dim) -> bool:
    return isinstance(dim, str) and dim not in ("", "?")


def _axes_called(value: ir.Value, name: str) -> list[int]:
    return [axis for axis, dim in enumerate(shape_of(value) or ()) if dim == name]


def _rename(value: ir.Value, axes: Collection[int], name: str | None) -> None:
    if axes:
        dims = enumerate(shape_of(value) or ())
        value.shape = ir.Shape([name if axis in axes else dim for axis, dim in dims])


def _forget_name(values: Iterable[ir.Value], name: str) -> None:
    for value in values:
        _rename(value, _axes_called(value, name), None)


def _free_name(graph: ir.Graph, name: str, value: ir.Value) -> str:
    taken = {dim for each in graph.inputs for dim in shape_of(each) or ()}
    new = "".join(each if each.isalnum() else "_" for each in f"{name}_of_{value.name}")
    while new in taken:
        new += "_"
    return new


def _flaw(problem: str, value: ir.Value, new: str) -> Flaw:
    return Flaw(problem, f"on {value.name!r} it is now {new!r}", tolerated_by=None)
