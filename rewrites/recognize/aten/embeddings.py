"""Looking up rows of a table."""

import itertools
from typing import Any

import numpy as np

from opwright.graph.builder import Value
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.shapes import require
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.recognize.aten.promotion import to_array, working_type, write
from opwright.rewrites.recognize.aten.table import aten

_SUM, _MEAN, _MAX = range(3)
_NEGATIVE = "an index is negative"
_BAD_OFFSETS = "the offsets must start at 0 and rise to at most the number of indices"


def _embedding(table: Array, indices: Array, *_: Any) -> Array:
    require((indices >= 0).all(), _NEGATIVE)
    return np.asarray(table[indices])


def _rows(g: Site, table: Value, indices: Value) -> Value:
    """Gather would count a negative index from the end, so those are moved out of its range."""
    indices = g.cast(indices, dtypes.INT64)
    return g.Gather(table, g.Where(g.Less(indices, 0), g.scalar(g.size(table, 0)), indices))


@aten("embedding", _embedding)
def embedding(g: Site, weight: Value, indices: Value, padding_idx: int) -> Replacement:
    """`padding_idx` affects only the gradient."""
    return _rows(g, weight, indices)


def _bag_maximum(bag: Array, axis: int) -> Array:
    """PyTorch starts from the first row, so it keeps a NaN there and skips later ones."""
    return np.asarray(np.where(np.isnan(bag[0]), bag[0], np.fmax.reduce(bag, axis)))


def _embedding_bag(table: Array, indices: Array, offsets: Array, *options: Any) -> tuple[Any, ...]:
    mode, weights, include_last_offset, padding = options
    edges = offsets.tolist() + [len(indices)] * (not include_last_offset)
    is_sorted = all(a <= b for a, b in itertools.pairwise([*edges, len(indices)]))
    require(is_sorted and not any(offsets[:1]), _BAD_OFFSETS)
    rows = to_array(_embedding(table, indices), working_type(table.dtype))
    if weights is not None:
        rows = rows * to_array(weights, rows.dtype)[:, None]
    is_kept = indices != (-1 if padding is None else padding % len(table))
    result = np.zeros((len(edges) - 1, table.shape[1]), rows.dtype)
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        if len(bag := rows[start:stop][is_kept[start:stop]]):
            result[index] = (np.sum, np.mean, _bag_maximum)[mode](bag, 0)
    return to_array(result, table.dtype), None, None, None


@aten("embedding_bag", _embedding_bag)
def embedding_bag(
    g: Site,
    weight: Value,
    indices: Value,
    offsets: Value,
    mode: int,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Replacement:
    """Only the first output is given. The others serve the backward pass."""
    require(mode in (_SUM, _MEAN, _MAX), "there is no mode {}", mode)
    require(mode == _SUM or per_sample_weights is None, "only a sum takes weights")
    g.require_opset(18 if mode == _MAX else 16)
    indices, offsets = g.vector(indices), _checked(g, g.vector(offsets))
    bag_count = g.Sub(g.size(offsets, 0), int(include_last_offset))
    # Entries that belong to no bag go to a spare one after the last.
    bags = _bag_of_each_entry(g, offsets, g.size(indices, 0))
    if padding_idx is not None:
        bags = g.Where(g.Equal(indices, g.Mod([padding_idx], g.size(weight, 0))), bag_count, bags)
    slots = g.Add(bag_count, 1)

    def make(rows: Value) -> Value:
        dtype = g.dtype(rows)
        if per_sample_weights is not None:
            rows = g.Mul(rows, g.Unsqueeze(g.cast(per_sample_weights, dtype), [1]))
        start = g.Expand(g.const(0, dtype), g.Concat(slots, g.size(weight, 1), axis=0))
        if mode == _MAX:
            # Each bag starts from its first row, and an empty one from the zeros after the rows.
            start = g.Gather(g.Concat(rows, start, axis=0), _first_entries(g, bags, slots))
            rows = g.Where(g.IsNaN(rows), -np.inf, rows)
        # Not ScatterND, whose threads race on a repeated index in onnxruntime.
        places = g.Expand(g.Unsqueeze(bags, [1]), g.Shape(rows))
        totals = g.ScatterElements(start, places, rows, reduction="max" if mode == _MAX else "add")
        if mode == _MEAN:
            sizes = g.Unsqueeze(_histogram(g, bags, slots), [1])
            totals = g.Div(totals, g.cast(g.Max(sizes, 1), dtype))
        elif mode == _MAX:
            totals = g.Where(g.IsNaN(start), start, totals)
        return g.Slice(totals, [0], [-1], [0])

    return [write(g, make, g.dtype(weight), _rows(g, weight, indices)), None, None, None]


def _checked(g: Site, offsets: Value) -> Value:
    earlier = g.Slice(g.Concat([0], offsets, axis=0), [0], [-1], [0])
    faults = g.Concat(
        g.Slice(offsets, [0], [1], [0]), g.Min(g.Sub(offsets, earlier), 0), [0], axis=0
    )
    return g.require(g.Equal(g.ReduceSum(g.Abs(faults)), 0), offsets, _BAD_OFFSETS)


def _histogram(g: Site, places: Value, length: Value) -> Value:
    ones = g.Expand(g.const(1), g.Shape(places))
    return g.ScatterElements(g.Expand(g.const(0), length), places, ones, reduction="add")


def _first_entries(g: Site, bags: Value, length: Value) -> Value:
    """The position of each bag's first entry, or the number of entries for an empty bag."""
    count = g.scalar(g.size(bags, 0))
    return g.ScatterElements(g.Expand(count, length), bags, g.Range(0, count, 1), reduction="min")


def _bag_of_each_entry(g: Site, offsets: Value, entry_count: Value) -> Value:
    starts_here = _histogram(g, offsets, g.Add(entry_count, 1))
    return g.Sub(g.Slice(g.CumSum(starts_here, 0), [0], [-1], [0]), 1)
