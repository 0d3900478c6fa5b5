"""What CachedAttention means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.cached_attention import checks
from opwright.ops.builtin.masked_attention import definition as attention
from opwright.ops.builtin.masked_softmax import definition as softmax
from opwright.ops.builtin.rotary import definition as rotary
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value


def check_form(
    has_key: bool, has_value: bool, has_last: bool, has_mask: bool, needs_positions: bool
) -> None:
    """Shared with the kernel."""
    require(has_key == has_value, "key and value must be given together")
    require(not (has_last and has_mask), "mask cannot be given with last")
    require(has_last or not needs_positions, "total, cos, sin, window and softcap need last")


def reference(
    query: Array,
    past_key: Array,
    past_value: Array,
    key: Array | None = None,
    value: Array | None = None,
    last: Array | None = None,
    total: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    *,
    heads: int = 1,
    kv_heads: int = 1,
    scale: float = 1.0,
    window: int = 0,
    softcap: float = 0.0,
    interleaved: int = 0,
    fill: float = 0.0,
    invert: int = 0,
    fills: softmax.Fills = "sum",
    zeroes: softmax.Zeroes = "nothing",
) -> tuple[Array, Array, Array]:
    """Adds the new tokens' keys and values to a cache, and attends to all that it then holds.

    `query`, `key`, `value` and `y` are [batch, tokens, heads * size]. Without `key` and `value`,
    `query` holds all three side by side. The cache is [batch, kv_heads, rows, size], and
    consecutive query heads share one of its heads. `mask` and `bias` broadcast to
    [batch, heads, tokens, keys].

    Without `last`, the new rows follow all the old ones, and the rest is MaskedAttention.

    With `last`, it is onnxruntime's GroupQueryAttention. Sequence b has `last[b] + 1` tokens, of
    which the new ones are the last, and there are `total` keys. If `total` is the number of new
    tokens, they are prompts, which start at row 0 and may be padded on the right. A query sees its
    own key and the earlier ones, or the latest `window` of those if that is positive; it gives
    zeros if it sees none. A positive `softcap` turns a score s into `softcap * tanh(s / softcap)`,
    and gives padding the window of its sequence's last token, as onnxruntime does. `cos` and `sin`
    are [positions, pairs], and turn queries and new keys as Rotary does.

    The new cache has a row for each key, or as many as the old one if that is more, with zeros
    after the new tokens. Where a past and its present are one buffer, only new rows are written.
    """
    is_placed = any(each is not None for each in (total, cos, sin)) or window > 0 or softcap > 0
    check_form(key is not None, value is not None, last is not None, mask is not None, is_placed)
    checks.check_tokens(query.shape, past_key.shape, heads, kv_heads, key is None)
    (batch, tokens, width), past_rows = query.shape, past_key.shape[2]
    size = width // (heads + 2 * kv_heads if key is None else heads)
    if key is None or value is None:
        query, key, value = np.split(query, [heads * size, (heads + kv_heads) * size], axis=2)
    for new, past in ((key, past_key), (value, past_value)):
        checks.check_new(new.shape, batch, tokens, kv_heads * size)
        checks.check_past(past.shape, batch, kv_heads, past_rows, size)
    keys, lengths, firsts = _places(last, total, batch, tokens, past_rows)
    positions = firsts[:, None] + np.arange(tokens)
    if cos is not None or sin is not None:
        tables = [np.zeros(()) if each is None else each for each in (cos, sin)]
        checks.check_tables(tables[0].shape, tables[1].shape, size, positions.max(initial=-1) + 1)
        angles = [table[positions] for table in tables]
        query, key = (
            rotary.reference(x, *angles, heads=count, interleaved=interleaved, by_pair=1)
            for x, count in ((query, heads), (key, kv_heads))
        )
    for each in (mask, bias):
        checks.check_masking(() if each is None else each.shape, (batch, heads, tokens, keys))
    present_key = _extended(past_key, key, firsts, max(keys, past_rows))
    present_value = _extended(past_value, value, firsts, max(keys, past_rows))
    seen_keys, seen_values = (
        np.repeat(each[:, :, :keys], heads // kv_heads, axis=1)
        for each in (present_key, present_value)
    )
    queries = query.reshape(batch, tokens, heads, size).swapaxes(1, 2)
    scores = queries @ seen_keys.swapaxes(2, 3) * np.float32(scale)
    if softcap > 0:
        scores = np.tanh(scores / np.float32(softcap)) * np.float32(softcap)
    if last is not None:
        seen_from = np.minimum(positions, lengths[:, None] - 1) if softcap > 0 else positions
        age = seen_from[:, None, :, None] - np.arange(keys)
        is_padding = np.arange(keys) >= lengths.reshape(-1, 1, 1, 1)
        mask = (age < 0) | (age >= (window if window > 0 else keys)) | is_padding
        fill, invert, fills, zeroes = -np.inf, 0, "sum", "masked_rows"
    numbers = np.ones((), np.float32), np.array(fill, np.float32)
    modes: dict[str, Any] = {"invert": invert, "fills": fills, "zeroes": zeroes}
    result = softmax.reference(scores, *numbers, mask, bias, **modes) @ seen_values
    return result.swapaxes(1, 2).reshape(query.shape), present_key, present_value


def _places(
    last: Array | None, total: Array | None, batch: int, tokens: int, past_rows: int
) -> tuple[int, Array, Array]:
    """The number of keys, and each sequence's length and first new position."""
    if last is None:
        return past_rows + tokens, np.full(batch, past_rows + tokens), np.full(batch, past_rows)
    checks.check_counts(last.size, 0 if total is None else total.size, batch)
    assert total is not None
    keys, lengths = total.item(), last.reshape(-1).astype(np.int64) + 1
    firsts = [checks.first_position(int(length), keys, tokens, past_rows) for length in lengths]
    return keys, lengths, np.array(firsts, np.int64)


def _extended(past: Array, new: Array, firsts: Array, rows: int) -> Array:
    (batch, heads, _, size), tokens = past.shape, new.shape[1]
    present = np.zeros((batch, heads, rows, size), past.dtype)
    for entry, first in enumerate(firsts):
        by_head = new[entry].reshape(tokens, heads, size).swapaxes(0, 1)
        present[entry, :, : first + tokens] = np.concatenate([past[entry, :, :first], by_head], 1)
    return present


def shapes(
    query: Spec,
    past_key: Spec,
    past_value: Spec,
    key: Spec | None,
    *others: Spec | None,
    heads: int,
    kv_heads: int,
    **modes: Any,
) -> list[Shape]:
    require(len(query.shape) == 3, "query must have rank 3, not {}", len(query.shape))
    batch, tokens, width = query.shape
    count = heads + 2 * kv_heads if key is None else heads
    size = width // count if isinstance(width, int) and count > 0 else None
    cache = batch, kv_heads, None, size
    return [(batch, tokens, size and size * heads), cache, cache]


def decompose(
    g: Builder,
    query: Value,
    past_key: Value,
    past_value: Value,
    key: Value | None,
    value: Value | None,
    last: Value | None,
    total: Value | None,
    cos: Value | None,
    sin: Value | None,
    mask: Value | None,
    bias: Value | None,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    softcap: float,
    interleaved: int,
    fill: float,
    **modes: Any,
) -> list[Value]:
    import onnx_ir as ir

    is_placed = any((total, cos, sin)) or window > 0 or softcap > 0
    check_form(key is not None, value is not None, last is not None, mask is not None, is_placed)
    if last is not None:
        # Only this op appends in place without our kernel. Its lowering serves other runtimes.
        require(scale != 0, "GroupQueryAttention cannot take a scale of 0")
        given = {
            "num_heads": heads,
            "kv_num_heads": kv_heads,
            "scale": float(scale),
            "local_window_size": window if window > 0 else None,
            "softcap": float(softcap) if softcap > 0 else None,
            "do_rotary": 1 if cos else None,
            "rotary_interleaved": 1 if interleaved else None,
        }
        bias = bias and _for_each_score(g, bias, query, total)
        inputs = query, key, value, past_key, past_value, last, total, cos, sin, None, bias
        attributes = ir.convenience.convert_attributes(given)
        return g.emit("com.microsoft", "GroupQueryAttention", inputs, attributes, 3)
    if key is None or value is None:
        counts = [heads, kv_heads, kv_heads]
        query, key, value = g.split(attention.split_heads(g, query, sum(counts)), counts, 1, 3)
    present = [
        g.Concat(past, attention.split_heads(g, new, kv_heads), axis=2)
        for past, new in ((past_key, key), (past_value, value))
    ]
    modes |= {"first_query": 0, "heads": heads, "kv_heads": kv_heads, "merge_heads": 1}
    masking = g.const(float(scale)), g.const(float(fill)), mask, bias
    y = attention.decompose(g, query, present[0], present[1], *masking, None, **modes)
    return [y, *present]


def _for_each_score(g: Builder, bias: Value, query: Value, total: Value | None) -> Value:
    """GroupQueryAttention broadcasts its bias only over the batch and the heads."""
    assert total is not None
    shape = g.shape(bias) or ()
    if len(shape) == 4 and shape[2] == g.dim(query, 1) and shape[2] is not None and shape[3] != 1:
        return bias
    return g.Expand(bias, g.Concat([1, 1], g.size(query, 1), g.vector(total), axis=0))


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def tensors(*shapes: tuple[int, ...]) -> list[Array]:
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    def step(tokens: int, rows: int, lengths: list[int], pairs: int = 16) -> list[Any]:
        batch, total = len(lengths), max(*lengths, tokens)
        given = tensors((batch, tokens, 10 * 32), *[(batch, 2, rows, 32)] * 2)
        (angles,) = tensors((total, pairs))
        places = np.array(lengths, np.int32) - 1, np.int32(total)
        return [*given, None, None, *places, np.cos(angles), np.sin(angles)]

    small = tensors((1, 2, 4), *[(1, 1, 3, 4)] * 2, *[(1, 2, 4)] * 2)
    yield Sample(*small, *[None] * 4, np.tri(2, 5, 3, dtype=bool), invert=1, fill=-np.inf)
    layout: dict[str, Any] = {"heads": 6, "kv_heads": 2, "scale": 0.2}
    yield Sample(*step(1, 3, [4]), **layout)
    yield Sample(*step(1, 900, [900, 70, 1]), **layout, window=500, softcap=2.0)
    yield Sample(*step(5, 0, [5, 2], pairs=8), **layout, window=2, interleaved=1)
    yield Sample(*step(5, 0, [5, 2]), **layout, window=2, softcap=2.0)
    yield Sample(*step(70, 80, [70, 33]), **layout, window=21, softcap=2.0)
    yield Sample(*step(45, 150, [195]), **layout)
    for tokens, rows in ((3, 18), (40, 43)):
        operands = tensors((2, tokens, 60), *[(2, 1, rows, 20)] * 2, *[(2, tokens, 20)] * 2)
        for masking, modes in softmax.masking_samples(random, tokens, rows + tokens):
            if len(masking) == 3 and masking[1] is not None:
                inputs = *operands, None, None, None, None, *masking[1:]
                yield Sample(*inputs, heads=3, scale=0.3, fill=float(masking[0]), **modes)
    for position, wrong, message in (
        (0, tensors((1, 1, 321))[0], "321 features do not divide into 10 heads"),
        (2, tensors((1, 2, 4, 32))[0], "the cache must have the shape [1, 2, 3, 32]"),
        (5, np.array([4], np.int32), "a sequence has 5 tokens, but the total is 4"),
        (5, np.array([3, 3], np.int32), "last has 2 elements for a batch of 1"),
        (7, tensors((3, 16))[0], "cos and sin must have one shape"),
    ):
        given = step(1, 3, [4])
        given[position] = wrong
        yield Sample(*given, **layout, raises=message)
    yield Sample(*step(1, 3, [9]), **layout, raises="8 earlier tokens, but the cache has 3 rows")
    yield Sample(*step(1, 3, [4], 17), **layout, raises="cannot turn 17 pairs of a head of 32")


CACHED_ATTENTION = define_op(
    "CachedAttention",
    inputs={
        **dict.fromkeys(("query", "past_key", "past_value", "key", "value"), np.float32),
        **dict.fromkeys(("last", "total"), np.int32),
        **dict.fromkeys(("cos", "sin"), np.float32),
        "mask": bool,
        "bias": np.float32,
    },
    outputs=dict.fromkeys(("y", "present_key", "present_value"), np.float32),
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.cached_attention.cpu:cached_attention",
    samples=samples,
)
