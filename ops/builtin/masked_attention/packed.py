"""MaskedAttention on a packed batch: its checks, its meaning and its decomposition."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.shapes import require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value


def check_packing(ranks: tuple[int, ...], batches: tuple[int, ...], merge_heads: int) -> None:
    is_packed = ranks == (3, 3, 3) and batches == (1, 1, 1) and merge_heads != 0
    require(is_packed, "with spans, the inputs and the result must be [1, tokens, features]")


def check_spans(spans: Array, shape: Any, queries: int, keys: int, first_query: bool) -> None:
    """`spans` is flat, and `shape` is its shape."""
    require(len(shape) == 2 and shape[1] == 2, "spans must be [batch, 2]")
    covered = 0
    for index in range(0, spans.size, 2):
        start, stop = spans[index], spans[index + 1]
        require(0 <= start < stop <= start + keys, "{} to {} is not a span", start, stop)
        covered += stop - start
    require(covered == keys, "the spans cover {} tokens, not {}", covered, keys)
    expected = shape[0] if first_query else keys
    require(queries == expected, "there are {} queries, expected {}", queries, expected)


def check_masking(sizes: tuple[int, ...], spans: Array, heads: int) -> None:
    """`sizes` is the shape of the mask or the bias, at rank 4."""
    for size, wanted in ((sizes[0], spans.size // 2), (sizes[1], heads)):
        require(size in (1, wanted), "sizes {} and {} do not broadcast", size, wanted)
    for index in range(1, spans.size, 2):
        for size in sizes[2:]:
            fits = size == 1 or spans[index] <= size
            require(fits, "a span ends at {}, past the {} tokens of the mask", spans[index], size)


def sequences(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
    spans: Array,
    first_query: int,
    heads: int,
    merge_heads: int,
) -> Iterator[list[Any]]:
    """The query, key, value, mask and bias of each sequence."""
    operands = (query, key, value)
    check_packing(tuple(x.ndim for x in operands), tuple(len(x) for x in operands), merge_heads)
    check_spans(spans.ravel(), spans.shape, query.shape[1], key.shape[1], bool(first_query))
    maskings = [
        None if x is None else x.reshape((1,) * (4 - x.ndim) + x.shape) for x in (mask, bias)
    ]
    for masking in maskings:
        check_masking((1,) * 4 if masking is None else masking.shape, spans.ravel(), heads)
    if not len(spans):
        yield [query, key, value, None, None]
    offset = 0
    for batch, (start, stop) in enumerate(spans):
        rows = slice(offset, offset + stop - start)
        offset = rows.stop
        window = [
            (batch, batch + 1),
            (0, heads),
            (start, start + 1 if first_query else stop),
            (start, stop),
        ]
        yield [
            query[:, batch : batch + 1] if first_query else query[:, rows],
            key[:, rows],
            value[:, rows],
            *(None if masking is None else _cropped(masking, window) for masking in maskings),
        ]


def _cropped(array: Array, window: list[tuple[int, int]]) -> Array:
    pairs = zip(window, array.shape, strict=True)
    return array[tuple(slice(*bounds) if size > 1 else slice(None) for bounds, size in pairs)]


def never_empty(g: Builder, value: Value, axis: int, neutral: int = 0) -> Value:
    """With one more element on an axis, since onnxruntime 1.20 cannot reduce an empty one."""
    rank = g.rank(value)
    return g.Pad(value, [int(place == rank + axis) for place in range(2 * rank)], neutral)


def count_by_sequence(g: Builder, flags: Value) -> Value:
    """From [batch, tokens] to [batch, 1]."""
    return g.ReduceSum(never_empty(g, g.cast(flags, dtypes.INT64), 1), [1])


def places_of(g: Builder, inside: Value) -> Value:
    """For each [batch, token], where it lies among the packed rows, counted from 1."""
    flags = g.cast(inside, dtypes.INT64)
    earlier = g.CumSum(count_by_sequence(g, flags), np.array(0), exclusive=1)
    return g.Add(earlier, g.CumSum(flags, np.array(1)))


def unpack(g: Builder, rows: Value, places: Value, is_kept: Value) -> Value:
    """From [1, packed tokens, features] to [batch, tokens, features], with zeros elsewhere."""
    table = g.Squeeze(rows, [0])
    zeros = g.Expand(np.zeros(1, g.dtype(rows)), g.Concat([1], g.size(table, 1), axis=0))
    return g.Gather(g.Concat(zeros, table, axis=0), g.Mul(places, g.cast(is_kept, dtypes.INT64)))


def rows_of(g: Builder, inside: Value) -> Value:
    """For each packed row, its position in the flattened batch: [1, packed tokens]."""
    return g.NonZero(g.Reshape(inside, [-1]))


def pack(g: Builder, tokens: Value, rows: Value) -> Value:
    return g.Gather(g.Flatten(tokens, axis=2), rows)


class Unpacking:
    """Pads the sequences again, to where the last span ends."""

    def __init__(self, g: Builder, spans: Value, first_query: int) -> None:
        g.require_opset(11)
        self._g, self._first_query = g, first_query
        self._starts, stops = (g.Gather(spans, [column], axis=1) for column in (0, 1))
        every_stop = never_empty(g, g.cast(g.Reshape(stops, [-1]), dtypes.INT32), 0)
        length = g.cast(g.ReduceMax(every_stop, keepdims=0), dtypes.INT64)
        self._length, positions = g.Reshape(length, [1]), g.Range(0, length, 1)
        self._inside = g.And(g.Not(g.Less(positions, self._starts)), g.Less(positions, stops))
        self._places = places_of(g, self._inside)

    def rows(self, packed: Value) -> Value:
        return unpack(self._g, packed, self._places, self._inside)

    def query(self, packed: Value) -> Value:
        return self._g.Transpose(packed, perm=[1, 0, 2]) if self._first_query else self.rows(packed)

    def masking(self, value: Value | None) -> Value | None:
        g = self._g
        if value is None:
            return None
        value = g.with_rank(value, 4)
        value = g.Slice(value, [0, 0], g.Concat(self._length, self._length, axis=0), [2, 3])
        if not self._first_query:
            return value
        batch, sizes = g.size(self._starts, 0), g.Shape(value)
        rows = g.Where(g.Equal(g.size(value, 2), 1), 0, g.Unsqueeze(self._starts, [2, 3]))
        one_row = g.Concat(batch, g.Gather(sizes, [1]), [1], g.Gather(sizes, [3]), axis=0)
        by_sequence = g.Expand(value, g.Concat(batch, [1, 1, 1], axis=0))
        return g.GatherElements(by_sequence, g.Expand(rows, one_row), axis=2)

    def excluded_keys(self) -> Value:
        return self._g.Unsqueeze(self._g.Not(self._inside), [1, 2])

    def pack(self, result: Value) -> Value:
        g = self._g
        if self._first_query:
            return g.Transpose(result, perm=[1, 0, 2])
        return pack(g, result, rows_of(g, self._inside))
