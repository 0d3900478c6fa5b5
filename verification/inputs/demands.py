"""What a graph demands of its inputs' sizes, read from its symbolic shapes."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
import sympy

from opwright.graph.facts import Facts, shape_of
from opwright.models.graphs import op_name
from opwright.ops.shapes import Dim
from opwright.verification.inputs.roles import GROUP_QUERY_ATTENTION

# The dynamic axes of the inputs are called axis0, axis1 and so on. A size is a formula in those.
Formula: TypeAlias = str
Sizes: TypeAlias = Mapping[str, Any]

_BROADCASTING = frozenset(
    "Add And Div Equal Greater Less Max Min Mul Or Pow PRelu Sub Sum Where".split()
)
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_WINDOWED = frozenset((*_CONVOLUTIONS, "AveragePool", "MaxPool"))
_PRODUCTS = frozenset(("DynamicQuantizeMatMul", "MatMul", "MatMulInteger"))
# Which input holds a row for each position, in ops that count the positions themselves.
_POSITION_TABLES = {
    GROUP_QUERY_ATTENTION: 7,
    "com.microsoft::EmbedLayerNormalization": 4,
    "com.microsoft::RotaryEmbedding": 2,
    "RotaryEmbedding": 1,
}
_SMALLEST_TABLE = 8
# sympy writes x/49 as (1/49)*x, which may fall just short of a whole number.
_ROUNDING = {"floor": lambda x: np.floor(x + 1e-7), "ceiling": lambda x: np.ceil(x - 1e-7)}


class Table(NamedTuple):
    """A constant that is read up to a length which the inputs' sizes decide."""

    rows: int
    axes: frozenset[str]
    """Those that the length is known to depend on."""


@dataclass
class Demands:
    equalities: dict[tuple[Formula, Formula], None] = field(default_factory=dict)
    """Pairs of sizes that must be equal, in the graph's order."""
    feature_maps: dict[str, set[Formula]] = field(default_factory=dict)
    """For an axis that windows slide along, the sizes that they bring it to."""
    tables: dict[Table, None] = field(default_factory=dict)
    value_sizes: Counter[Formula] = field(default_factory=Counter)
    """How many elements the computed values hold, as far as that is known."""

    def work(self, sizes: Sizes) -> float:
        return sum(count * float(evaluate(size, sizes)) for size, count in self.value_sizes.items())


def axes_in(formula: Formula) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\baxis\d+", formula)))


def evaluate(formula: Formula, sizes: Sizes) -> Any:
    """Any of the sizes may be an array."""
    return _compiled(formula)(*(sizes[axis] for axis in axes_in(formula)))


@functools.lru_cache(maxsize=4096)
def _compiled(formula: Formula) -> Callable[..., Any]:
    function: Callable[..., Any] = sympy.lambdify(
        sympy.symbols(axes_in(formula)), sympy.sympify(formula), [_ROUNDING, "numpy"]
    )
    return function


def _product(dims: Sequence[Dim]) -> Formula | None:
    """None if some size is unknown, or is one that inference had to make up a name for."""
    symbols = sorted(f"({dim})" for dim in dims if not isinstance(dim, int))
    number = math.prod(dim for dim in dims if isinstance(dim, int))
    formula = "*".join([str(number), *symbols])
    names = set(re.findall(r"[A-Za-z_]\w*", formula)) - {"floor", "ceiling", "Max", "Min", "Mod"}
    return formula if names == set(axes_in(formula)) else None


def read_demands(facts: Facts, vocabularies: set[ir.Node]) -> Demands:
    """`vocabularies` are the look-ups whose indices are an input's own values."""
    demands = Demands()
    for node in facts.model.graph:
        for sides in _equal_sizes(node):
            left, right = map(_product, sides)
            if left and right and left != right and axes_in(left + right):
                demands.equalities[left, right] = None
        shapes = [shape_of(value) or () for value in node.outputs]
        demands.value_sizes.update(filter(None, map(_product, shapes)))
        for dim in shapes[0][2:] if node.op_type in _WINDOWED else ():
            if (size := _product([dim])) and len(axes := axes_in(size)) == 1:
                demands.feature_maps.setdefault(axes[0], set()).add(size)
        if node not in vocabularies:
            demands.tables.update(dict.fromkeys(_tables(node, facts)))
    return demands


def _shape(node: ir.Node, position: int) -> tuple[Dim, ...]:
    value = node.inputs[position] if position < len(node.inputs) else None
    return (shape_of(value) if value else None) or ()


def _equal_sizes(node: ir.Node) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
    """Each pair is two lists of sizes with equal products."""
    shapes = [_shape(node, position) for position in range(len(node.inputs))]
    if not shapes or not any(shapes):
        return
    x, number = shapes[0], node.attributes.get_int
    if node.op_type in _BROADCASTING:
        for first, second in itertools.combinations(shapes, 2):
            yield from _broadcast(first, second)
    elif node.op_type == "Concat":
        for shape in shapes[1:]:
            for axis, dims in enumerate(zip(x, shape, strict=False)):
                if axis != (number("axis") or 0) % len(x):
                    yield dims[:1], dims[1:]
    elif not x:
        return
    elif node.op_type == "Reshape" and (result := shape_of(node.outputs[0])):
        yield x, result
    elif node.op_type in _CONVOLUTIONS and (weights := _shape(node, _CONVOLUTIONS[node.op_type])):
        yield x[1:2], (weights[1], number("group", 1))
    elif node.op_type == "ConvTranspose" and _shape(node, 1):
        yield x[1:2], shapes[1][:1]
    elif node.op_type in _PRODUCTS and _shape(node, 1):
        yield x[-1:], shapes[1][-2:][:1]
        yield from _broadcast(x[:-2], shapes[1][:-2])
    elif node.op_type == "Gemm" and len(x) == len(_shape(node, 1)) == 2:
        yield [x[not number("transA")]], [shapes[1][bool(number("transB"))]]
    elif node.op_type == "MatMulNBits":
        yield x[-1:], [number("K")]
    elif node.op_type in ("GRU", "LSTM", "RNN") and _shape(node, 1):
        yield x[-1:], shapes[1][-1:]
    elif node.op_type in ("BatchNormalization", "InstanceNormalization") and _shape(node, 1):
        yield x[1:2], shapes[1]
    elif node.op_type.endswith("Normalization"):
        yield from _broadcast(x, _shape(node, 1))
    elif op_name(node) == GROUP_QUERY_ATTENTION:
        packed_heads = 0 if _shape(node, 1) else 2 * (number("kv_num_heads") or 0)
        for past in filter(None, (_shape(node, 3), _shape(node, 4))):
            yield x[-1:], (past[-1], (number("num_heads") or 0) + packed_heads)
            yield past[1:2], [number("kv_num_heads")]


def _broadcast(
    first: Sequence[Dim], second: Sequence[Dim]
) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
    for dims in zip(reversed(first), reversed(second), strict=False):
        if 1 not in dims:
            yield dims[:1], dims[1:]


def _tables(node: ir.Node, facts: Facts) -> Iterator[Table]:
    rows: Sequence[Dim] = ()
    length: Sequence[object] = ()
    if op_name(node) in _POSITION_TABLES:
        rows = _shape(node, _POSITION_TABLES[op_name(node)])[:1]
    elif node.op_type in ("Gather", "GatherBlockQuantized") and (table := _shape(node, 0)):
        length = [dim for dim in _shape(node, 1) if not isinstance(dim, int)][-1:]
        axis = node.attributes.get_int("axis", 0)
        rows = table[axis:][:1] if length else ()
    elif node.op_type == "Slice" and len(node.inputs) > 2 and (ends := node.inputs[2]):
        sizes = zip(_shape(node, 0), shape_of(node.outputs[0]) or (), strict=False)
        rows = [before for before, after in sizes if not isinstance(after, int)]
        length = facts.elements_of(ends) or ()
    for count in rows:
        if isinstance(count, int) and count >= _SMALLEST_TABLE:
            yield Table(count, frozenset(axes_in(" ".join(map(str, length)))))
