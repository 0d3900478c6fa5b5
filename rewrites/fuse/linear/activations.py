"""An activation after Linear, matched by the function that its nodes compute."""

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from opwright.graph.builder import Value
from opwright.graph.matching import made_by, operands
from opwright.models.graphs import op_name
from opwright.ops.builtin.linear.activations import TANH_CUBIC, TANH_SLOPE
from opwright.ops.builtin.linear.definition import LINEAR
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.products import LINEAR_OP

_X, _ZERO, _ONE = Polynomial([0, 1]), Polynomial([0]), Polynomial([1])
_STEPS = ("Erf", "Tanh", "Sigmoid")
_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
_MOST_NODES = 12
# Exporters round these constants to float32, some of them twice.
_ROUNDING = 3e-7


class _Formula(NamedTuple):
    """`plain(x) + factor(x) * step(inner(x))`."""

    plain: Polynomial
    factor: Polynomial = _ZERO
    step: str = ""
    inner: Polynomial = _ZERO

    def matches(self, other: "_Formula") -> bool:
        return self.step == other.step and all(
            len(ours) == len(theirs) and np.allclose(ours.coef, theirs.coef, _ROUNDING, atol=0)
            for ours, theirs in zip(self, other, strict=True)
            if isinstance(ours, Polynomial) and isinstance(theirs, Polynomial)
        )


_FORMULAS = {
    "gelu": _Formula(_X / 2, _X / 2, "Erf", _X / math.sqrt(2)),
    "gelu_tanh": _Formula(_X / 2, _X / 2, "Tanh", TANH_SLOPE * (_X + TANH_CUBIC * _X**3)),
    "silu": _Formula(_ZERO, _X, "Sigmoid", _X),
}
_NAMED = {"Relu": "relu", "Gelu": "gelu", "com.microsoft::Gelu": "gelu"}


@rule(Stage.FUSE_LATE, *_NAMED, "Mul")
def fuse_linear_activation(g: Site, node: ir.Node) -> Replacement:
    """Let Linear apply Relu, Gelu or SiLU as it writes its result."""
    if (found := _nodes_after_linear(node)) is None:
        return None
    linear, nodes = found
    x, panels, bias, residual = LINEAR.padded(linear.inputs)
    if residual is not None or "activation" in linear.attributes:
        return None
    if (name := _activation(g, linear.outputs[0], nodes)) is None:
        return None
    result: Value = g.call(LINEAR, x, panels, bias, activation=name)
    return result


def _nodes_after_linear(last: ir.Node) -> tuple[ir.Node, list[ir.Node]] | None:
    """The one Linear from which `last` is computed, and the nodes between, if only they read it."""
    nodes, products = [last], set()
    for node in nodes:
        for value in node.inputs:
            if linear := made_by(value, LINEAR_OP):
                products.add(linear)
            elif value is not None and value.const_value is None:
                if not (earlier := made_by(value, *_STEPS, *_ARITHMETIC)):
                    return None
                nodes += [earlier] * (earlier not in nodes)
        if len(nodes) > _MOST_NODES:
            return None
    inside = [node.outputs[0] for node in (*products, *nodes[1:])]
    is_private = all(
        not value.is_graph_output() and all(use.node in nodes for use in value.uses())
        for value in inside
    )
    return (products.pop(), nodes) if is_private and len(products) == 1 else None


def _activation(g: Site, product: Value, nodes: list[ir.Node]) -> str | None:
    last = nodes[0]
    if name := _NAMED.get(op_name(last)):
        form = last.attributes.get_string("approximate", "none")
        return {"none": name, "tanh": "gelu_tanh"}.get(form) if len(nodes) == 1 else None

    @functools.cache
    def formula_of(value: Value) -> _Formula | None:
        if value is product:
            return _Formula(_X)
        if (node := value.producer()) in nodes:
            terms = [formula_of(each) for each in operands(node, len(node.inputs))]
            known = [term for term in terms if term is not None]
            return _combined(node.op_type, *known) if len(known) == len(terms) else None
        number = g.constant(value, 1)
        if number is None or not number.size or number.ndim > g.rank(product):
            return None
        return _Formula(Polynomial([number.item()]))

    formula = formula_of(last.outputs[0])
    return next((name for name in _FORMULAS if formula and formula.matches(_FORMULAS[name])), None)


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
