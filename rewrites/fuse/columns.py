"""Work on the columns of a product with constant weights, done once on the weights instead."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.constants import is_constant
from opwright.graph.inference import constant_integers
from opwright.graph.matching import made_by, operands, pieces_of
from opwright.graph.patterns import Match, constant, is_no_op, is_private, op, steps_back
from opwright.graph.sizes import Size, size_of, size_vector
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.graphs import element_type, to_array
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.products import SMALLEST_SIDE
from opwright.rewrites.fuse.linear.weights import is_replaceable

_FLOATS = (dtypes.FLOAT32, dtypes.FLOAT16)
_CUTS = ("Gather", "Slice", "Split")
_LONGEST_REARRANGEMENT = 6

_WEIGHTS = constant("weights", SMALLEST_SIDE**2)
_PLAIN = op.MatMul("x", _WEIGHTS | op.Transpose(_WEIGHTS, perm=[1, 0]).named("transposed"))
_PRODUCT = op.Add(_PLAIN, constant("bias")) | _PLAIN


def _own_product(g: Site, value: Value) -> Match | None:
    """A product, with its bias if it has one, whose weights nothing else reads."""
    if element_type(value) not in _FLOATS or (m := _PRODUCT.match(g, value)) is None:
        return None
    weights, columns = m["weights"], g.dim(value, -1)
    is_matrix = len(weights.const_value.shape) == 2 and not is_constant(value, g.facts)
    has_plain_bias = "bias" not in m or g.shape(m["bias"]) == (columns,)
    return m if is_matrix and has_plain_bias and is_replaceable(weights) else None


def _with_columns(g: Site, m: Match, count: int, change: Callable[[Array], Array]) -> Value:
    """The product, with its last axis changed to `count` columns. Weights are made on demand."""
    stored, is_transposed = m["weights"].const_value, "transposed" in m

    def changed() -> ir.TensorProtocol:
        weights = to_array(stored)
        return ir.Tensor(np.ascontiguousarray(change(weights.T if is_transposed else weights)))

    shape = ir.Shape([stored.shape[int(is_transposed)], count])
    name = g.facts.fresh_name(f"{m['weights'].name}#columns")
    weights = g.initializer(ir.LazyTensor(changed, stored.dtype, shape, name=name))
    product = g.MatMul(m["x"], weights)
    return g.Add(product, change(to_array(m["bias"].const_value))) if "bias" in m else product


@rule(Stage.FUSE, "Mul")
def scale_weights(g: Site, node: ir.Node) -> Replacement:
    """Multiply the weights of a product by a constant, such as LayerScale, and not its result."""
    for result, scale in (inputs := operands(node, 2)), inputs[::-1]:
        # In float16, the new weights would be rounded.
        if scale.const_value is None or scale.dtype != ir.DataType.FLOAT:
            continue
        if not (m := _own_product(g, result)):
            continue
        factors, columns = to_array(scale.const_value), g.dim(result, -1)
        is_by_column = math.prod(factors.shape[:-1]) == 1 and factors.size in (1, columns)
        if not (is_by_column and factors.ndim <= g.rank(result) and is_private(result)):
            continue
        # A moderate factor cannot take an ordinary weight out of float32's range.
        if isinstance(columns, int) and np.all(abs(factors) < 2**20):
            return _with_columns(g, m, columns, lambda array: array * factors.ravel())  # noqa: B023
    return None


class _Columns(NamedTuple):
    """A tensor that only rearranges a product of [batch, tokens, columns]."""

    product: Value
    numbers: Array
    """Which column each element comes from. The batch and the tokens have size 1."""
    axes: tuple[int, int]
    """Where the batch and the tokens are."""

    def written(self, g: Site, rows: Value) -> Value:
        """From `rows`, which has just these columns, in this order."""
        others = [axis for axis in range(self.numbers.ndim) if axis not in self.axes]
        sizes = [self.numbers.shape[axis] for axis in others]
        split = rows if len(sizes) == 1 else g.Reshape(rows, [0, 0, *sizes])
        order = np.argsort([*self.axes, *others]).tolist()
        return split if order == sorted(order) else g.Transpose(split, perm=order)

    def taken(self, axis: int, places: range | int) -> "_Columns":
        numbers = self.numbers.take(places, axis)
        is_dropped = numbers.ndim < self.numbers.ndim
        batch, tokens = (each - (is_dropped and each > axis) for each in self.axes)
        return _Columns(self.product, numbers, (batch, tokens))


def _columns_of(g: Site, value: Value) -> _Columns | None:
    """Follows Transposes back to a Reshape that splits the last axis, or to a tensor of rank 3."""
    order = list(range(len(g.shape(value) or ())))
    for count, (node, source) in enumerate(steps_back(value, "Transpose", is_no_op)):
        if count > _LONGEST_REARRANGEMENT or not is_private(source):
            return None
        if node.op_type == "Transpose":
            permutation = node.attributes.get_ints("perm") or range(len(order))[::-1]
            order = [permutation[axis] for axis in order]
        value = source
    shape = g.shape(value) or ()
    reshape = made_by(value, "Reshape") if len(shape) > 3 else None
    if reshape and not is_private(value := operands(reshape, 1)[0]):
        return None
    sizes = [size for size in shape[2:] if isinstance(size, int)]
    is_known = None not in shape and len(sizes) == len(order) - 2 > 0
    if not is_known or g.shape(value) != (*shape[:2], math.prod(sizes)):
        return None
    numbers = np.arange(math.prod(sizes)).reshape(1, 1, *sizes).transpose(order)
    return _Columns(value, numbers, (order.index(0), order.index(1)))


def _cut_by(g: Site, node: ir.Node) -> tuple[int, list[range] | list[int]] | None:
    if node.op_type != "Gather":
        return pieces_of(node)
    data, index = operands(node, 2)
    axis, place = node.attributes.get_int("axis", 0) % g.rank(data), g.constant(index)
    size = g.dim(data, axis)
    is_in_range = place is not None and isinstance(size, int) and np.all(abs(place) < size)
    return (axis, [int(place)]) if is_in_range and place is not None and not place.ndim else None


@rule(Stage.FUSE, *_CUTS)
def cut_weights(g: Site, node: ir.Node) -> Replacement:
    """Cut up a product's weights, such as a packed query, key and value, and not its result."""
    (whole,) = operands(node, 1)
    if element_type(whole) not in _FLOATS or not (columns := _columns_of(g, whole)):
        return None
    # Linear splits its own weights, and keeps their bytes.
    is_plain_split = node.op_type == "Split" and columns.product is whole
    if is_plain_split or whole.is_graph_output() or not (m := _own_product(g, columns.product)):
        return None
    # Unless every reader takes a piece of its own, some columns would be computed twice.
    pieces: dict[ir.Node, list[_Columns]] = {}
    for reader, index in whole.uses():
        is_cut = (
            reader.op_type in _CUTS and not (reader.domain or index) and reader.graph is node.graph
        )
        if not is_cut or not (cut := _cut_by(g, reader)) or cut[0] in columns.axes:
            return None
        pieces[reader] = [columns.taken(cut[0], places) for places in cut[1]]
    if not all(_is_whole_heads(piece, columns) for each in pieces.values() for piece in each):
        return None
    taken = np.concatenate([piece.numbers.ravel() for each in pieces.values() for piece in each])
    if len(np.unique(taken)) < len(taken):
        return None
    return [piece.written(g, _product_of(g, m, piece.numbers.ravel())) for piece in pieces[node]]


def _is_whole_heads(piece: _Columns, whole: _Columns) -> bool:
    """Not the halves of each head, which rotary positions take, but perhaps its thirds."""
    before, after = whole.numbers.shape[-1], piece.numbers.shape[-1]
    is_split = whole.numbers.ndim > 3
    return piece.numbers.ndim > 2 and after > 0 and (not is_split or before in (after, 3 * after))


def _product_of(g: Site, m: Match, numbers: Array) -> Value:
    return _with_columns(g, m, len(numbers), lambda array: array[..., numbers])


@rule(Stage.FUSE, "Shape")
def shape_without_product(g: Site, node: ir.Node) -> Replacement:
    """Take the sizes of a product that is cut up from its input, so that the pieces replace it."""
    (whole,) = operands(node, 1)
    if element_type(whole) not in _FLOATS or not _is_cut(whole):
        return None
    if not (columns := _columns_of(g, whole)) or not (m := _own_product(g, columns.product)):
        return None
    sizes: list[Size] = list(columns.numbers.shape)
    for axis, place in enumerate(columns.axes):
        sizes[place] = size_of(g, m["x"], axis)
    return size_vector(g, sizes[node.attributes.get_int("start") : node.attributes.get_int("end")])


def _is_cut(value: Value, depth: int = _LONGEST_REARRANGEMENT) -> bool:
    return depth > 0 and any(
        node.op_type in _CUTS
        or (node.op_type in ("Reshape", "Transpose") and _is_cut(node.outputs[0], depth - 1))
        for node, _ in value.uses()
    )


@rule(Stage.FUSE, "Squeeze")
def squeeze_by_reshaping(g: Site, node: ir.Node) -> Replacement:
    """Leave an axis of size 1 out of the Reshape that splits the heads, instead of squeezing it."""
    (source,) = operands(node, 1)
    axes = constant_integers(node, 1, "axes")
    if len(axes or ()) != 1 or len(g.shape(source) or ()) != 5 or not is_private(source):
        return None
    if not (columns := _columns_of(g, source)):
        return None
    axis = axes[0] % columns.numbers.ndim
    if axis in columns.axes or (np.diff(columns.numbers.ravel()) != 1).any():
        return None
    return columns.taken(axis, 0).written(g, columns.product)
