"""Einsum as transposes, sums and matrix products."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.graph.sizes import Size, product, reshaped, size_of, size_vector
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import widened

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Operand(NamedTuple):
    value: Value
    labels: list[str]
    """One for each axis. Those of an ellipsis are numbers, counted from its end."""


@rule(Stage.LOWER, "Einsum")
def einsum_as_products(g: Site, node: ir.Node) -> Replacement:
    """Write Einsum with Transpose, Reshape, MatMul and ReduceSum."""
    values = operands(node, len(node.inputs))
    equation = node.attributes.get_string("equation", "")
    terms, wanted = _parse(equation, [g.rank(value) for value in values])
    counts = Counter(label for term in terms for label in set(term))
    has_own_sum = any(count == 1 and label not in wanted for label, count in counts.items())
    # A partial result may not fit 16 bits, although the whole does.
    inputs = [widened(g, each) if len(values) + has_own_sum > 2 else each for each in values]
    pending = [_diagonal(g, _Operand(*pair)) for pair in zip(inputs, terms, strict=True)]
    pending = _without_broadcast_axes(g, pending)
    result = pending.pop(0)
    while pending:
        # The operand with most in common comes next, which puts off outer products.
        shared = [len({*each.labels} & {*result.labels}) for each in pending]
        other = pending.pop(shared.index(max(shared)))
        needed = {*wanted, *(label for each in pending for label in each.labels)}
        left = _summed(g, result, needed | {*other.labels})
        result = _multiplied(g, left, _summed(g, other, needed | {*left.labels}), needed)
    return g.cast(_arranged(g, _summed(g, result, wanted), wanted), g.dtype(values[0]))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and those of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise Decline(f"its equation has {len(texts)} terms for {len(ranks)} inputs")
    terms = [_labels(text, rank) for text, rank in zip(texts, ranks, strict=True)]
    counts = Counter(label for term in terms for label in term)
    ellipsis_rank = sum(label.isdecimal() for label in counts)
    if not arrow:
        once = [label for label, count in counts.items() if count == 1 and label.isalpha()]
        right = "..." + "".join(sorted(once))
    wanted = _labels(right, len(right.replace(".", "")) + ellipsis_rank * ("..." in right))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise Decline(f"the result {right!r} repeats a label, or has one that no input has")
    return terms, wanted


def _labels(text: str, rank: int) -> list[str]:
    if (term := _TERM.fullmatch(text)) is None:
        raise Decline(f"{text!r} is not a term of an equation")
    before, ellipsis, after = term.groups()
    unnamed = rank - len(before) - len(after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise Decline(f"the term {text!r} does not fit a tensor of rank {rank}")
    return [*before, *map(str, range(unnamed, 0, -1)), *after]


def _diagonal(g: Site, operand: _Operand) -> _Operand:
    """With one axis for each label."""
    value, labels = operand
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(len(labels)) if axis not in pair]
        side = size_of(g, value, pair[0])
        sizes = [*(size_of(g, value, axis) for axis in others), product(g, [side, side])]
        flat = reshaped(g, _transposed(g, value, others + pair), sizes)
        # In a flattened square, the diagonal is every (side + 1)th element.
        value = g.Slice(flat, [0], [END], [len(others)], g.Add(size_vector(g, [side]), 1))
        labels = [*(labels[axis] for axis in others), repeated[0]]
    return _Operand(value, labels)


def _without_broadcast_axes(g: Site, given: Sequence[_Operand]) -> list[_Operand]:
    """An axis of size 1 goes if another operand has more, since MatMul would not stretch it."""
    longer = {
        label for x, labels in given for axis, label in enumerate(labels) if g.dim(x, axis) != 1
    }
    results = []
    for x, labels in given:
        axes = [axis for axis, each in enumerate(labels) if each in longer and g.dim(x, axis) == 1]
        kept = [label for axis, label in enumerate(labels) if axis not in axes]
        results.append(_Operand(g.Squeeze(x, axes) if axes else x, kept))
    return results


def _summed(g: Site, operand: _Operand, kept: Collection[str]) -> _Operand:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in kept]
    value = g.ReduceSum(operand.value, axes, keepdims=0) if axes else operand.value
    return _Operand(value, [label for label in operand.labels if label in kept])


def _multiplied(g: Site, left: _Operand, right: _Operand, needed: Collection[str]) -> _Operand:
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([each for each in x.labels if each not in shared] for x in (left, right))
    if not inner:
        labels = left.labels + columns
        return _Operand(g.Mul(_arranged(g, left, labels), _arranged(g, right, labels)), labels)
    matrices = _matrices(g, left, batch, rows, inner), _matrices(g, right, batch, inner, columns)
    result = g.MatMul(*matrices)
    if len(rows) != 1 or len(columns) != 1:
        leading = [size_of(g, result, axis) for axis in range(len(batch))]
        result = reshaped(g, result, leading + _sizes(g, left, rows) + _sizes(g, right, columns))
    return _Operand(result, batch + rows + columns)


def _matrices(
    g: Site, operand: _Operand, batch: list[str], rows: list[str], columns: list[str]
) -> Value:
    """The batch keeps its axes, so that MatMul broadcasts them."""
    value = _arranged(g, operand, batch + rows + columns)
    if len(rows) == len(columns) == 1:
        return value
    sizes = functools.partial(_sizes, g, operand)
    return reshaped(g, value, [*sizes(batch), product(g, sizes(rows)), product(g, sizes(columns))])


def _sizes(g: Site, operand: _Operand, labels: Sequence[str]) -> list[Size]:
    return [size_of(g, operand.value, operand.labels.index(label)) for label in labels]


def _arranged(g: Site, operand: _Operand, labels: Sequence[str]) -> Value:
    """With its axes in this order, and one of size 1 for each label that it lacks."""
    order = [operand.labels.index(label) for label in labels if label in operand.labels]
    missing = [axis for axis, label in enumerate(labels) if label not in operand.labels]
    value = _transposed(g, operand.value, order)
    return g.Unsqueeze(value, missing) if missing else value


def _transposed(g: Site, value: Value, order: list[int]) -> Value:
    return value if order == sorted(order) else g.Transpose(value, perm=order)
