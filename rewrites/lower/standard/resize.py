"""Resize as sums of gathered neighbours, one axis after another."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import count_to, if_it_runs, optional_inputs, settings, widened

_DEFAULTS = {
    "antialias": 0,
    "coordinate_transformation_mode": "half_pixel",
    "cubic_coeff_a": -0.75,
    "exclude_outside": 0,
    "extrapolation_value": 0.0,
    "keep_aspect_ratio_policy": "stretch",
    "mode": "nearest",
    "nearest_mode": "round_prefer_floor",
}
_TRANSFORMATIONS = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


@rule(Stage.LOWER, "Resize", order=Order.LAST)
def resize_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write a Resize with Gather and arithmetic."""
    if g.opset < 11:
        return None
    (x,) = operands(node, 1)
    _, scales, sizes = optional_inputs(node, 1, 4)
    given = settings(node, **_DEFAULTS)
    if given["antialias"] or given["keep_aspect_ratio_policy"] != "stretch":
        raise Decline("it antialiases or keeps the aspect ratio")
    if (transformation := given["coordinate_transformation_mode"]) not in _TRANSFORMATIONS:
        raise Decline(f"its coordinates are {transformation}")
    if given["mode"] != "nearest" and not dtypes.is_float(g.dtype(x)):
        raise Decline("it interpolates integers")
    result = x if given["mode"] == "nearest" else widened(g, x)
    for axis in range(g.rank(x)):
        old = g.size(x, axis)
        if sizes is not None and g.dim(sizes, 0) != 0:
            followed: Sequence[Any] = g.facts.elements_of(sizes) or [None] * g.rank(x)
            if followed[axis] is not None and str(followed[axis]) == str(g.dim(x, axis)):
                continue
            new = (
                g.const([followed[axis]])
                if isinstance(followed[axis], int)
                else g.Gather(sizes, [axis])
            )
            scale = g.Div(_real(g, new), _real(g, old))
        elif (factor := g.known(scales or operands(node, 3)[2])[axis]) == 1:
            continue
        else:
            scale = g.const([factor])
            new = _scaled(g, old, factor)
        sources = _sources(g, old, new, scale, transformation)
        result = _sampled(g, result, axis, sources, g.Sub(old, 1), given)
    return if_it_runs(g, g.cast(result, g.dtype(x)), "Gather", "Range")


def _real(g: Site, value: Value) -> Value:
    return g.cast(value, dtypes.FLOAT32)


def _scaled(g: Site, size: Value, factor: float) -> Value:
    """In integers where the product in float32 is exact."""
    numerator, denominator = factor.as_integer_ratio()
    if max(numerator, denominator) <= 64:
        return g.Div(g.Mul(size, numerator), denominator)
    return g.cast(g.Mul(_real(g, size), factor), dtypes.INT64)


def _sources(g: Site, old: Value, new: Value, scale: Value, transformation: str) -> Value:
    """Where on the input's axis each element of the result lies."""
    places = _real(g, count_to(g, new))
    if transformation == "asymmetric":
        return g.Div(places, scale)
    last = g.Sub(_real(g, new), 1)
    if transformation == "align_corners":
        if g.constant(old) == 1:  # tract loses the length of a product with a constant 0
            return g.Min(places, 0)
        return g.Div(g.Mul(places, g.Sub(_real(g, old), 1)), g.Max(last, 1))
    sources = g.Sub(g.Div(g.Add(places, 0.5), scale), 0.5)
    return sources if transformation == "half_pixel" else g.Mul(sources, g.Min(last, 1))


def _sampled(
    g: Site, x: Value, axis: int, sources: Value, last: Value, given: dict[str, Any]
) -> Value:
    def taken(places: Value) -> Value:
        return g.Gather(x, g.Min(g.Max(g.cast(places, dtypes.INT64), 0), last), axis=axis)

    if given["mode"] == "nearest":
        match given["nearest_mode"]:
            case "floor":
                return taken(g.Floor(sources))
            case "ceil":
                return taken(g.Ceil(sources))
            case "round_prefer_ceil":
                return taken(g.Floor(g.Add(sources, 0.5)))
        return taken(g.Ceil(g.Sub(sources, 0.5)))
    below, offsets = g.Floor(sources), (0, 1) if given["mode"] == "linear" else (-1, 0, 1, 2)
    neighbours = [g.Add(below, offset) for offset in offsets]
    weights = [
        _weight(g, g.Abs(g.Sub(sources, each)), offset, given)
        for each, offset in zip(neighbours, offsets, strict=True)
    ]
    if given["exclude_outside"]:
        is_outside = (g.Or(g.Less(each, 0), g.Greater(each, _real(g, last))) for each in neighbours)
        weights = [g.Where(flags, 0, each) for flags, each in zip(is_outside, weights, strict=True)]
        total = functools.reduce(g.Add, weights)
        weights = [g.Div(each, total) for each in weights]
    column = np.array([-1, *[1] * (g.rank(x) - axis - 1)])
    terms = (
        g.Mul(taken(places), g.cast(g.Reshape(weight, column), g.dtype(x)))
        for places, weight in zip(neighbours, weights, strict=True)
    )
    return functools.reduce(g.Add, terms)


def _weight(g: Site, distance: Value, offset: int, given: dict[str, Any]) -> Value:
    if given["mode"] == "linear":
        return g.Sub(1, distance)
    a = given["cubic_coeff_a"]
    first, *others = (a + 2, -a - 3, 0, 1) if offset in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
    return functools.reduce(
        lambda total, each: g.Add(g.Mul(total, distance), each), others, g.const(first)
    )
