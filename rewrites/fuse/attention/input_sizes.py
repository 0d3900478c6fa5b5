"""Reading a decoder's sizes from its inputs, once, instead of from each layer's own tensors.

A mask that is cut to the size of the extended cache then no longer waits for that cache.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import operands
from opwright.graph.sizes import Size, size_vector
from opwright.models.graphs import op_name, required_inputs
from opwright.ops.shapes import Dim, Dims

_REARRANGING = ("Cast", "Expand", "Identity", "Mul", "Reshape", "Transpose", "Unsqueeze")


class InputSizes:
    def __init__(self, g: Builder, graph: ir.Graph) -> None:
        self._g, self._graph = g, graph
        # A name such as "past + 1" is not trusted: exporters write it where more tokens may come.
        self._axes: dict[Dim, tuple[Value, int]] = {
            dim: (value, axis)
            for value in reversed(required_inputs(graph))
            for axis, dim in enumerate(g.shape(value) or ())
            if isinstance(dim, str) and dim.isidentifier()
        }
        self._sizes: dict[Dims, Value] = {}
        self._vectors: dict[tuple[Dims, ...], Value] = {}

    def in_place_of_shapes(self, joins: Sequence[ir.Node]) -> dict[Value, Value]:
        """For each Shape node that the inputs can answer. `joins` extend the caches."""
        g, replacements = self._g, {}
        behind = {value: join for join in joins for value in _rearranged(join.outputs[0])}
        for node in self._graph:
            if op_name(node) != "Shape":
                continue
            (measured,), given = operands(node, 1), node.attributes
            dims = (g.shape(measured) or ())[given.get_int("start") : given.get_int("end")]
            sums = tuple(self._terms(dim, behind.get(measured)) for dim in dims)
            if sums and not measured.is_graph_input() and all(map(self._is_known, sums)):
                if sums not in self._vectors:
                    self._vectors[sums] = size_vector(g, list(map(self._sum, sums)))
                replacements[node.outputs[0]] = self._vectors[sums]
        return replacements

    def _terms(self, dim: Dim, join: ir.Node | None) -> Dims:
        if join and isinstance(dim, str) and dim == self._g.dim(join.outputs[0], 2):
            return tuple(self._g.dim(each, 2) for each in operands(join, 2))
        return (dim,)

    def _is_known(self, terms: Dims) -> bool:
        return all(isinstance(dim, int) or dim in self._axes for dim in terms)

    def _sum(self, terms: Dims) -> Size:
        if len(terms) == 1 and isinstance(terms[0], int):
            return terms[0]
        if terms not in self._sizes:
            self._sizes[terms] = (
                self._g.size(*self._axes[terms[0]])
                if len(terms) == 1
                else self._g.Add(*(self._sum((dim,)) for dim in terms))
            )
        return self._sizes[terms]


def _rearranged(value: Value) -> Iterator[Value]:
    """The value, and the forms of it that attention was given before it was fused."""
    yield value
    for node, position in value.uses():
        if op_name(node) in _REARRANGING and position == 0:
            yield from _rearranged(node.outputs[0])
