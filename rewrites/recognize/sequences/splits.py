"""SplitToSequence."""

from dataclasses import dataclass

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import integer_in, made_by, operands, same_integer
from opwright.models import dtypes
from opwright.models.graphs import op_name
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences import cuts

# Reading less than this share of the pieces is cheaper with a Slice for each.
_FEW = 1 / 4


@dataclass(frozen=True)
class SplitPieces:
    """The pieces of a SplitToSequence node."""

    x: Value
    axis: int
    sizes: Value
    """One size for all, or one for each."""
    is_uniform: bool
    drops_axis: bool

    @classmethod
    def of(cls, g: Builder, node: ir.Node) -> "SplitPieces":
        (x,), (sizes, *_) = operands(node, 1), (*node.inputs[1:], None)
        sizes = g.const(1) if sizes is None else g.cast(sizes, dtypes.INT64)
        is_uniform, size = g.rank(sizes) == 0, integer_in(sizes)
        may_drop = is_uniform and not node.attributes.get_int("keepdims", 1)
        if may_drop and size is None:
            raise Decline("whether the pieces keep their axis depends on their size, which varies")
        if is_uniform and size is not None and size <= 0:
            raise Decline(f"the size of a piece must be positive, not {size}")
        axis = node.attributes.get_int("axis", 0)
        return cls(x, axis, sizes, is_uniform, may_drop and size == 1)

    def count(self, g: Builder) -> Value:
        if self.is_uniform:
            return cuts.ceil_div(g, g.size(self.x, self.axis), self._size(g))
        sections = sections_in(self.sizes)
        return g.size(self.sizes, 0) if sections is None else g.vector(sections)

    def piece(self, g: Builder, position: Value) -> Value:
        if self.drops_axis:
            return g.Gather(self.x, g.scalar(position), axis=self.axis)
        if self.is_uniform:
            size = self._size(g)
            start = g.Mul(cuts.checked_index(g, position, self.count(g)), size)
            return g.Slice(self.x, start, g.Add(start, size), [self.axis])
        index, stops = g.vector(position), g.CumSum(self.sizes, 0)
        adds_up = g.Equal(g.Gather(stops, [-1]), g.size(self.x, self.axis))
        stop = g.require(adds_up, g.Gather(stops, index), "the sizes must add up to the axis")
        return g.Slice(self.x, g.Sub(stop, g.Gather(self.sizes, index)), stop, [self.axis])

    def all_pieces(self, g: Builder, count: int) -> list[Value]:
        if self.drops_axis:
            return [self.piece(g, g.const(index)) for index in range(count)]
        sizes = self.sizes
        if self.is_uniform:
            size, length = g.known(sizes), g.known(g.size(self.x, self.axis))[0]
            sizes = g.const([min(size, length - start) for start in range(0, length, size)])
        return cuts.split_by_sizes(g, self.x, sizes, self.axis, count)

    def _size(self, g: Builder) -> Value:
        message = "the size of a piece must be positive"
        return g.require(g.Greater(self.sizes, 0), self.sizes, message)


def sections_in(sizes: Value) -> Value | None:
    """n, if these are tensor_split's: L % n sizes of L / n + 1, and then n - L % n of L / n."""

    def parts(value: Value | None, op: str) -> list[Value | None]:
        node = made_by(same_integer(value), op)
        found = node.inputs if node is not None and len(node.inputs) == 2 else (None, None)
        return list(map(same_integer, found))

    def equal(first: Value | None, second: Value | None) -> bool:
        number = integer_in(first)
        return first is not None if first is second else number == integer_in(second) is not None

    longer, shorter = (parts(tile, "Tile") for tile in parts(sizes, "Concat"))
    size, one = parts(longer[0], "Add")
    length, sections = parts(size, "Div")
    pairs = [
        (size, shorter[0]),
        *zip(parts(longer[1], "Mod"), (length, sections), strict=True),
        *zip(parts(shorter[1], "Sub"), (sections, longer[1]), strict=True),
    ]
    return sections if integer_in(one) == 1 and all(equal(*pair) for pair in pairs) else None


@rule(Stage.RECOGNIZE, "SplitToSequence")
def sequence_split(g: Site, node: ir.Node) -> Replacement:
    """Name the pieces of a SplitToSequence whose number of pieces is known."""
    split = SplitPieces.of(g, node)
    if (count := integer_in(split.count(g))) is None:
        cause = "the length of the axis" if split.is_uniform else "the list of sizes"
        raise Decline(f"the number of pieces follows {cause}, which varies")
    if _is_better_sliced(node.outputs[0], count):
        return None
    if sections_in(split.sizes) is not None and g.dtype(split.x) in TENSOR_SPLIT.types["T"]:
        return cuts.tensor_split(g, split.x, g.const(count), split.axis)
    return g.SequenceConstruct(*split.all_pieces(g, cuts.check_count(count)))


def _is_better_sliced(sequence: Value, count: int) -> bool:
    readers = [use.node for use in sequence.uses()]
    is_only_indexed = all(op_name(each) in ("SequenceAt", "SequenceLength") for each in readers)
    is_few = 0 < len(readers) < count * _FEW
    return is_only_indexed and is_few and not sequence.is_graph_output()


@rule(Stage.LOWER, "SplitToSequence")
def sequence_split_as_loop(g: Site, node: ir.Node) -> Replacement:
    """Collect slices in a Loop, for dtypes that have no SplitToSequence."""
    split, dtype = SplitPieces.of(g, node), g.dtype(node.outputs[0])
    if dtype not in (*dtypes.INTEGERS, dtypes.BOOL, dtypes.FLOAT16, dtypes.FLOAT64):
        return None
    if split.is_uniform:
        return cuts.collect(g, split.count(g), dtype, split.piece)
    edges = g.Concat([0], g.CumSum(split.sizes, 0), axis=0)
    adds_up = g.Equal(g.Gather(edges, [-1]), g.size(split.x, split.axis))
    edges = g.require(adds_up, edges, "the sizes must add up to the axis")
    return cuts.slices_between(g, split.x, edges, split.axis)
