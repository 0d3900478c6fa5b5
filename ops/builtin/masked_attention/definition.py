"""What MaskedAttention means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.masked_attention import packed
from opwright.ops.builtin.masked_softmax import definition as softmax
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Dims, Shape, Spec, broadcast, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def check_layout(rank: int, width: int, heads: int) -> None:
    """Shared with the kernel. `width` is the size of the last axis."""
    require(rank in (3, 4), "query, key and value must have rank 3 or 4, not {}", rank)
    fits = rank == 4 or (heads > 0 and width % heads == 0)
    require(fits, "{} features do not divide into {} heads", width, heads)


def check_groups(heads: int, shared_heads: int) -> None:
    fits = shared_heads == heads or (shared_heads > 0 and heads % shared_heads == 0)
    require(fits, "{} heads cannot share {} key or value heads", heads, shared_heads)


def _by_head(tensor: Array, heads: int) -> Array:
    check_layout(tensor.ndim, tensor.shape[-1] if tensor.ndim else 0, heads)
    if tensor.ndim == 3:
        batch, tokens, width = tensor.shape
        tensor = tensor.reshape(batch, tokens, heads, width // heads).swapaxes(1, 2)
    return tensor.astype(np.float32)


def _repeated(tensor: Array, heads: int) -> Array:
    if heads == 1 or tensor.shape[1] in (1, heads):
        return tensor
    check_groups(heads, tensor.shape[1])
    return np.repeat(tensor, heads // tensor.shape[1], axis=1)


def reference(
    query: Array,
    key: Array,
    value: Array,
    scale: Array,
    fill: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    spans: Array | None = None,
    *,
    first_query: int = 0,
    heads: int = 1,
    kv_heads: int = 1,
    merge_heads: int = 0,
    invert: int = 0,
    fills: softmax.Fills = "sum",
    zeroes: softmax.Zeroes = "nothing",
) -> Array:
    """`MaskedSoftmax(query @ key^T, scale, fill, mask, bias) @ value`, computed in float32.

    Each of `query`, `key` and `value` is either [batch, heads, tokens, size], or
    [batch, tokens, heads * size] with the count in `heads` or `kv_heads`. The result takes the
    first form, or the second if `merge_heads` is set. Consecutive query heads may share a key and
    value head, and axes of size 1 broadcast.

    With `spans`, the batch is packed: the three inputs and the result are [1, tokens, features],
    and hold only the tokens from `spans[b, 0]` up to `spans[b, 1]` of each sequence, one sequence
    after another. `mask` and `bias` keep their unpacked positions. If `first_query` is set too,
    `query` and the result hold only the first token of each span.
    """
    modes: dict[str, Any] = {"invert": invert, "fills": fills, "zeroes": zeroes}
    if spans is not None:
        modes |= {"heads": heads, "kv_heads": kv_heads, "merge_heads": merge_heads}
        parts = packed.sequences(
            query, key, value, mask, bias, spans, first_query, heads, merge_heads
        )
        results = [reference(q, k, v, scale, fill, m, b, **modes) for q, k, v, m, b in parts]
        return np.concatenate(results, axis=1)
    queries = _by_head(query, heads)
    keys, values = (_repeated(_by_head(each, kv_heads), queries.shape[1]) for each in (key, value))
    sizes = queries.shape[3], keys.shape[3]
    require(sizes[0] == sizes[1], "query heads have size {}, but key heads have size {}", *sizes)
    broadcast(queries.shape[:2], keys.shape[:2], values.shape[:2])
    scores = queries @ keys.swapaxes(2, 3)
    weights = softmax.reference(scores, scale, fill, mask, bias, **modes)
    require(weights.ndim == 4, "mask and bias may have rank 4 at most, not {}", weights.ndim)
    counts = weights.shape[3], values.shape[2]
    require(counts[0] == counts[1], "there are {} keys, but {} values", *counts)
    result = weights @ values
    if merge_heads:
        batch, head_count, tokens, size = result.shape
        result = result.swapaxes(1, 2).reshape(batch, tokens, head_count * size)
    return np.asarray(result, query.dtype)


def dims_by_head(shape: Dims, heads: int) -> Dims:
    width = shape[-1] if shape else 0
    check_layout(len(shape), width if isinstance(width, int) else 0, heads)
    if len(shape) == 4:
        return shape
    return shape[0], heads, shape[1], width // heads if isinstance(width, int) else None


def shapes(
    query: Spec,
    key: Spec,
    value: Spec,
    scale: Spec,
    fill: Spec,
    mask: Spec | None,
    bias: Spec | None,
    spans: Spec | None,
    *,
    heads: int,
    kv_heads: int,
    merge_heads: int,
    **modes: Any,
) -> list[Shape]:
    queries = dims_by_head(query.shape, heads)
    keys, values = dims_by_head(key.shape, kv_heads), dims_by_head(value.shape, kv_heads)
    is_grouped = isinstance(queries[1], int) and queries[1] != 1
    shared = [(each[0], 1 if is_grouped else each[1], 1, 1) for each in (keys, values)]
    extras = [each.shape for each in (mask, bias) if each is not None and spans is None]
    scores = broadcast((*queries[:3], 1), *shared, *extras)
    require(len(scores) == 4, "mask and bias may have rank 4 at most, not {}", len(scores))
    (batch, head_count, tokens, _), size = scores, values[3]
    if not merge_heads:
        return [(batch, head_count, tokens, size)]
    width = head_count * size if isinstance(head_count, int) and isinstance(size, int) else None
    return [(batch, tokens, width)]


def decompose(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    scale: Value,
    fill: Value,
    mask: Value | None,
    bias: Value | None,
    spans: Value | None,
    *,
    first_query: int,
    heads: int,
    kv_heads: int,
    merge_heads: int,
    **modes: Any,
) -> Value:
    unpacking = spans and packed.Unpacking(g, spans, first_query)
    if unpacking:
        query, key, value = unpacking.query(query), unpacking.rows(key), unpacking.rows(value)
        mask, bias = unpacking.masking(mask), unpacking.masking(bias)
        modes["excluded"] = unpacking.excluded_keys()
    queries = split_heads(g, query, heads)
    keys, values = (_repeat(g, split_heads(g, each, kv_heads), queries) for each in (key, value))
    scores = g.MatMul(queries, g.Transpose(keys, perm=[0, 1, 3, 2]))
    result = g.MatMul(softmax.decompose(g, scores, scale, fill, mask, bias, **modes), values)
    if merge_heads:
        width = g.Mul(g.size(result, 1), g.size(result, 3))
        by_token = g.Transpose(result, perm=SWAP_HEADS_AND_TOKENS)
        result = g.Reshape(by_token, g.Concat([0, 0], width, axis=0))
    result = g.cast(result, g.dtype(query))
    return unpacking.pack(result) if unpacking else result


def split_heads(g: Builder, tensor: Value, heads: int) -> Value:
    tensor = g.cast(tensor, dtypes.FLOAT32)
    if g.rank(tensor) == 4:
        return tensor
    if heads == 1:
        return g.Unsqueeze(tensor, [1])
    shape = g.Concat([0, 0, heads], g.Div(g.size(tensor, 2), heads), axis=0)
    return g.Transpose(g.Reshape(tensor, shape), perm=SWAP_HEADS_AND_TOKENS)


def _repeat(g: Builder, shared: Value, queries: Value) -> Value:
    """One head for each query head, unless MatMul's broadcasting sees to that."""
    have, want = g.dim(shared, 1), g.dim(queries, 1)
    if 1 in (have, want) or (have is not None and have == want):
        return shared
    if isinstance(have, int) and isinstance(want, int):
        return g.Gather(shared, np.arange(want) * have // want, axis=1)
    count = g.size(shared, 1)
    wanted = g.Where(g.Equal(g.size(queries, 1), 1), count, g.size(queries, 1))
    every_head = g.Range(0, g.Squeeze(wanted, [0]), 1)
    return g.Gather(shared, g.Div(g.Mul(every_head, count), wanted), axis=1)


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    def tensors(*shapes: tuple[int, ...]) -> list[Array]:
        return [random_array(random, shape, dtype) for shape in shapes]

    scale, zero = np.float32(0.3), np.float32(0)
    causal = np.float32(-np.inf), np.tri(5, dtype=bool)
    yield Sample(*tensors(*[(1, 1, 5, 4)] * 3), scale, *causal, invert=1)
    for queries, keys in ((3, 21), (70, 83)):
        operands = tensors((2, 3, queries, 20), (2, 3, keys, 20), (2, 3, keys, 11))
        for inputs, attributes in softmax.masking_samples(random, queries, keys):
            yield Sample(*operands, scale, *inputs, **attributes)
    for queries in (1, 40):
        grouped = tensors((2, queries, 6 * 8), (2, 33, 2 * 8), (1, 2, 33, 72))
        yield Sample(*grouped, scale, zero, heads=6, kv_heads=2, merge_heads=1)
    yield Sample(*tensors((1, 1, 1, 4), (2, 3, 9, 4), (2, 3, 9, 4)), scale, zero, np.eye(9) > 0)
    yield Sample(*tensors((0, 2, 9, 4), (0, 2, 9, 4), (0, 2, 9, 4)), scale, zero)
    spans = np.array([[0, 41], [3, 4], [9, 30]])
    layout: dict[str, Any] = {"heads": 2, "kv_heads": 2, "merge_heads": 1}
    masking = (
        scale,
        np.float32(-9),
        random.random((3, 1, 50, 50)) < 0.5,
        random.random(50, np.float32),
    )
    rows = tensors((1, 63, 16), (1, 63, 16), (1, 63, 10))
    yield Sample(*rows, *masking, spans, **layout)
    yield Sample(rows[0][:, :3], *rows[1:], *masking, spans, first_query=1, **layout)
    yield Sample(*rows, *masking, spans[:2], **layout, raises="the spans cover 42 tokens, not 63")
    yield Sample(*rows, *masking, spans + 10, **layout, raises="a span ends at 51")
    for shapes_given, message in (
        ([(1, 2, 9, 4), (1, 2, 9, 5), (1, 2, 9, 4)], "but key heads have size 5"),
        ([(1, 2, 9, 4), (1, 2, 9, 4), (1, 2, 8, 4)], "9 keys, but 8 values"),
        ([(1, 3, 9, 4), (1, 2, 9, 4), (1, 2, 9, 4)], "3 heads cannot share 2"),
        ([(3, 2, 9, 4), (2, 2, 9, 4), (2, 2, 9, 4)], "sizes 3 and 2 do not broadcast"),
        ([(9, 4), (9, 4), (9, 4)], "rank 3 or 4"),
    ):
        yield Sample(*tensors(*shapes_given), scale, zero, raises=message)


MASKED_ATTENTION = define_op(
    "MaskedAttention",
    inputs={"query": "T", "key": "T", "value": "T", **softmax.MASKING_INPUTS, "spans": np.int64},
    outputs={"y": "T"},
    types={"T": (dtypes.FLOAT32, dtypes.FLOAT16)},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.masked_attention.cpu:masked_attention",
    cuda="opwright.ops.builtin.masked_attention.cuda:masked_attention",
    samples=samples,
)
