"""Gelu and SiLU. Spelled out, they are recognised by the function that their nodes compute."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from opwright.graph.builder import Builder, Value
from opwright.graph.gelu import TANH_CUBIC, TANH_SLOPE
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns.leaves import ROUNDING
from opwright.graph.patterns.nodes import CanonicalNode, CanonicalOp
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name

_X, _ZERO, _ONE = Polynomial([0, 1]), Polynomial([0]), Polynomial([1])
_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
# The longest paths, in nodes, from the result back to the step function and from that back to x.
_AFTER_STEP, _BEFORE_STEP = 4, 6
# For a product of two constants that are each rounded to float16.
_FLOAT16_ROUNDING = 2.0**-10


class _Formula(NamedTuple):
    """`plain(x) + factor(x) * step(inner(x))`, where `step` is Erf, Tanh or Sigmoid."""

    plain: Polynomial
    factor: Polynomial = _ZERO
    step: str = ""
    inner: Polynomial = _ZERO

    def matches(self, other: "_Formula", rounding: float) -> bool:
        return self.step == other.step and all(
            len(ours) == len(theirs) and np.allclose(ours.coef, theirs.coef, rounding, atol=0)
            for ours, theirs in zip(self, other, strict=True)
            if isinstance(ours, Polynomial) and isinstance(theirs, Polynomial)
        )


_GELUS = {
    "none": _Formula(_X / 2, _X / 2, "Erf", _X / math.sqrt(2)),
    "tanh": _Formula(_X / 2, _X / 2, "Tanh", TANH_SLOPE * (_X + TANH_CUBIC * _X**3)),
}
_SILU = _Formula(_ZERO, _X, "Sigmoid", _X)
_MICROSOFT_GELUS = {
    "com.microsoft::Gelu": "none",
    "com.microsoft::BiasGelu": "none",
    "com.microsoft::FastGelu": "tanh",
}
# x * sigmoid(alpha * x), and the default of alpha.
_SWISHES = {"Swish": 1.0, "com.microsoft::QuickGelu": 1.702}


def _read_gelu(g: Builder, node: ir.Node) -> CanonicalNode | None:
    if node.op_type not in _ARITHMETIC:
        x, bias = *operands(node, 1), (*node.inputs, None)[1]
        form = _MICROSOFT_GELUS.get(op_name(node)) or node.attributes.get_string("approximate")
        return CanonicalNode(
            [g.Add(x, bias) if bias else x], {"approximate": form or "none"}, [node]
        )
    for form, formula in _GELUS.items():
        if found := _spelled_out(g, node, formula):
            return found._replace(attributes={"approximate": form})
    return None


def _read_silu(g: Builder, node: ir.Node) -> CanonicalNode | None:
    if node.op_type in _ARITHMETIC:
        return _spelled_out(g, node, _SILU)
    is_silu = node.attributes.get_float("alpha", _SWISHES[op_name(node)]) == 1
    return CanonicalNode(node.inputs, {}, [node]) if is_silu else None


def _spelled_out(g: Builder, last: ir.Node, wanted: _Formula) -> CanonicalNode | None:
    result = last.outputs[0]
    rounding = _FLOAT16_ROUNDING if element_type(result) == dtypes.FLOAT16 else ROUNDING
    for step in filter(None, (made_by(each, wanted.step) for each in _terms(result, _AFTER_STEP))):
        for x in _terms(operands(step, 1)[0], _BEFORE_STEP):
            nodes: dict[ir.Node, None] = {}
            formula = _formula_of(g, result, x, nodes, _AFTER_STEP + 1 + _BEFORE_STEP)
            if formula and formula.matches(wanted, rounding):
                return CanonicalNode([x], {}, list(nodes))
    return None


def _terms(value: Value, depth: int) -> Iterator[Value]:
    """`value` and what it is computed from by arithmetic, nearest first, without constants."""
    level = [value]
    for _ in range(depth + 1):
        yield from level
        nodes = filter(None, (made_by(each, *_ARITHMETIC) for each in level))
        inputs = dict.fromkeys(each for node in nodes for each in node.inputs)
        level = [each for each in inputs if each is not None and each.const_value is None]


def _formula_of(
    g: Builder, value: Value, x: Value, nodes: dict[ir.Node, None], depth: int
) -> _Formula | None:
    """`value` as a function of `x` alone, if it is one. The nodes between are added to `nodes`."""
    if value is x:
        return _Formula(_X)
    if (number := g.constant(value, 1)) is not None:
        is_scalar = number.size and number.ndim <= len(g.shape(x) or ())
        return _Formula(Polynomial([float(number.item())])) if is_scalar else None
    if not depth or (node := made_by(value, *_ARITHMETIC, "Erf", "Tanh", "Sigmoid")) is None:
        return None
    nodes[node], terms = None, []
    for operand in operands(node, len(node.inputs)):
        if (term := _formula_of(g, operand, x, nodes, depth - 1)) is None:
            return None
        terms.append(term)
    return _combined(node.op_type, *terms)


def _combined(op_type: str, left: _Formula, right: _Formula | None = None) -> _Formula | None:
    if right is None:
        return None if left.step else _Formula(_ZERO, _ONE, op_type, left.plain)
    if right.step and op_type in ("Add", "Mul"):
        left, right = right, left
    if right.step:
        return None
    operand = right.plain
    if op_type == "Add":
        return left._replace(plain=left.plain + operand)
    number = operand.coef[0] if len(operand) == 1 else 0
    if op_type == "Pow":
        return _Formula(left.plain ** int(number)) if number in (2, 3) and not left.step else None
    if op_type == "Div":
        if not number:
            return None
        operand = Polynomial([1 / number])
    return left._replace(plain=left.plain * operand, factor=left.factor * operand)


gelu = CanonicalOp("Gelu", ("Mul", "Div", "Gelu", *_MICROSOFT_GELUS), ("approximate",), _read_gelu)
silu = CanonicalOp("SiLU", ("Mul", *_SWISHES), (), _read_silu)
