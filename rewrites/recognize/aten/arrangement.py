"""Operators that put a tensor's elements in another order, repeat them or pad them."""

import numpy as np

from opwright.graph.builder import Decline, Value
from opwright.models.dtypes import Array
from opwright.ops.shapes import END, require
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.recognize.aten.layout import axis_of, length_of, swap_axes
from opwright.rewrites.recognize.aten.promotion import to_array, to_value
from opwright.rewrites.recognize.aten.table import aten


@aten("mT", np.matrix_transpose)
def matrix_transpose(g: Site, x: Value) -> Replacement:
    return swap_axes(g, x, -2, -1)


@aten("movedim", np.moveaxis, "moveaxis")
def movedim(g: Site, x: Value, source: list[int], destination: list[int]) -> Replacement:
    # Axis i of this empty array has size i, so its shape after the move is the permutation.
    order = np.moveaxis(np.empty(range(g.rank(x))), source, destination).shape
    return g.Transpose(x, perm=list(order))


@aten("flip", np.flip)
def flip(g: Site, x: Value, dims: list[int]) -> Replacement:
    if not dims:
        return x
    axes, backwards = [axis_of(g, x, dim) for dim in dims], [-1] * len(dims)
    return g.Slice(x, backwards, [-END] * len(dims), axes, backwards)


def _roll(x: Array, shifts: Array, dims: list[int]) -> Array:
    return np.roll(x, shifts.tolist(), dims or None)


@aten("roll", _roll)
def roll(g: Site, x: Value, shifts: Value, dims: list[int]) -> Replacement:
    result = x if dims else g.Reshape(x, [-1])
    for position, dim in enumerate(dims or [0]):
        axis = axis_of(g, result, dim)
        length = g.Max(g.size(result, axis), 1)
        cut = g.Mod(g.Neg(g.Gather(g.vector(shifts), [position])), length)
        halves = g.Slice(result, cut, [END], [axis]), g.Slice(result, [0], cut, [axis])
        result = g.Concat(*halves, axis=axis)
    return result if dims else g.reshape(result, g.Shape(x))


@aten("repeat_interleave", np.repeat)
def repeat_interleave(g: Site, x: Value, repeats: Value, dim: int | None) -> Replacement:
    if g.rank(repeats):
        raise Decline("each element has its own number of repeats")
    x, axis = (g.Reshape(x, [-1]), 0) if dim is None else (x, axis_of(g, x, dim))
    repeats = g.require(g.Greater(repeats, -1), repeats, "the repeats cannot be negative")
    places = g.Range(0, g.Mul(g.scalar(g.size(x, axis)), repeats), 1)
    return g.Gather(x, g.Div(places, g.Max(repeats, 1)), axis=axis)


_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _pad(x: Array, widths: Array, mode: str, value: float | None) -> Array:
    pairs = np.pad(widths, (0, 2 * x.ndim - len(widths))).reshape(-1, 2)[::-1]
    options = {"constant_values": to_array(value or 0, x.dtype)} if mode == "constant" else {}
    padded = np.pad(x, np.maximum(pairs, 0), _PADDING_MODES[mode], **options)  # type: ignore[call-overload]
    cuts = np.maximum(-pairs, 0)
    kept = (slice(a, size - b) for (a, b), size in zip(cuts, padded.shape, strict=True))
    return np.asarray(padded[tuple(kept)])


@aten("pad", _pad)
def pad(g: Site, x: Value, widths: Value, mode: str, value: float | None) -> Replacement:
    if mode not in _PADDING_MODES:
        raise Decline(f"its mode is {mode}")
    count, rank = length_of(g, widths), g.rank(x)
    require(count % 2 == 0 and count <= 2 * rank, "{} widths do not fit rank {}", count, rank)
    # PyTorch lists pairs from the last axis back, and ONNX all starts and then all ends.
    order = np.minimum(np.arange(2 * rank).reshape(-1, 2)[::-1].T.ravel(), count)
    pads = g.Gather(g.Concat(g.vector(widths), [0], axis=0), order)
    g.require_opset(11)
    return g.Pad(x, pads, to_value(g, value or 0, g.dtype(x)), mode=_PADDING_MODES[mode])
