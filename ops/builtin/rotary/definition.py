"""What Rotary means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import END, Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

_FIRST_OPSET_WITH_ROTARY = 23


def check_shapes(x: Any, cos: Any, sin: Any, heads: int, by_pair: int) -> None:
    """Shared with the kernel."""
    require(len(x) == 3 and len(cos) == 3 and len(sin) == 3, "x, cos and sin must have rank 3")
    require(heads > 0 and x[2] % heads == 0, "{} features do not divide into {} heads", x[2], heads)
    for axis in range(2):
        for size in (cos[axis], sin[axis]):
            require(size in (1, x[axis]), "size {} does not broadcast to {}", size, x[axis])
    require(cos[2] == sin[2], "cos has {} columns, but sin has {}", cos[2], sin[2])
    turned, size = cos[2] * 2 if by_pair else cos[2], x[2] // heads
    fits = turned % 2 == 0 and 0 < turned <= size
    require(fits, "cannot turn {} features of a head of {} in pairs", turned, size)


def reference(
    x: Array, cos: Array, sin: Array, *, heads: int = 1, interleaved: int = 0, by_pair: int = 0
) -> Array:
    """Turns each pair (a, b) of features into (a * cos - b * sin, b * cos + a * sin).

    `x` is [batch, tokens, heads * size]. `cos` and `sin` are [batch or 1, tokens or 1, columns],
    with a column for each feature that is turned, or for each pair if `by_pair` is set. A head's
    leading features are turned, and any others are copied. Pairs are neighbours if `interleaved`
    is set. Otherwise the first half of those features is paired with the second.
    """
    check_shapes(x.shape, cos.shape, sin.shape, heads, by_pair)
    pairs = cos.shape[2] if by_pair else cos.shape[2] // 2
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    by_head = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    result = by_head.copy()
    for own, other, sign in ((first, second, -1), (second, first, 1)):
        cosines, sines = (
            table[:, :, None, slice(None) if by_pair else own] for table in (cos, sin)
        )
        result[..., own] = by_head[..., own] * cosines + sign * by_head[..., other] * sines
    return result.reshape(x.shape)


def shapes(x: Spec, cos: Spec, sin: Spec, **layout: int) -> list[Shape]:
    return [x.shape]


def decompose(
    g: Builder, x: Value, cos: Value, sin: Value, *, heads: int, interleaved: int, by_pair: int
) -> Value:
    turned = g.Mul(g.size(cos, 2), 2) if by_pair else g.size(cos, 2)
    size = g.Div(g.size(x, 2), heads)
    if by_pair and g.opset >= _FIRST_OPSET_WITH_ROTARY and g.constant(turned) is not None:
        for_each_token = g.Concat(g.size(x, 0), g.size(x, 1), [1], axis=0)
        return g.RotaryEmbedding(
            x,
            *(g.Expand(table, for_each_token) for table in (cos, sin)),
            interleaved=int(bool(interleaved)),
            num_heads=heads,
            rotary_embedding_dim=g.known(turned)[0],
        )

    def joined(first: Value, second: Value) -> Value:
        if not interleaved:
            return g.Concat(first, second, axis=3)
        return _reshaped_from(g, g.stack([first, second], 4), 3, turned)

    by_head = _reshaped_from(g, x, 2, g.Concat([heads], size, axis=0))
    is_whole = g.constant(size) is not None and g.constant(size) == g.constant(turned)
    leading = by_head if is_whole else g.Slice(by_head, [0], turned, [3])
    if interleaved:
        first, second = (g.Slice(leading, [start], [END], [3], [2]) for start in (0, 1))
    else:
        pairs = g.Div(turned, 2)
        first, second = g.Slice(leading, [0], pairs, [3]), g.Slice(leading, pairs, [END], [3])
    cos, sin = (g.Unsqueeze(table, [2]) for table in (cos, sin))
    if by_pair:
        cos, sin = joined(cos, cos), joined(sin, sin)
    result = g.Add(g.Mul(leading, cos), g.Mul(joined(g.Neg(second), first), sin))
    if not is_whole:
        result = g.Concat(result, g.Slice(by_head, turned, [END], [3]), axis=3)
    return _reshaped_from(g, result, 2, g.size(x, 2))


def _reshaped_from(g: Builder, x: Value, axis: int, sizes: Value) -> Value:
    # onnxruntime turns a lone run-time size into -1, which fails when there are no tokens.
    leading = g.Slice(g.Shape(x), [0], [axis], [0]) if g.constant(sizes) is None else [0] * axis
    return g.Reshape(x, g.Concat(leading, sizes, axis=0))


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def tensors(*shapes: tuple[int, ...]) -> list[Array]:
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    yield Sample(*tensors((1, 2, 4), (1, 2, 4), (1, 2, 4)))
    for interleaved in (0, 1):
        layout: dict[str, Any] = {"heads": 3, "interleaved": interleaved}
        yield Sample(*tensors((3, 67, 210), (1, 67, 70), (3, 67, 70)), **layout)
        yield Sample(*tensors((2, 5, 123), (2, 1, 6), (1, 5, 6)), **layout)
        yield Sample(*tensors((2, 5, 192), (1, 5, 19), (1, 5, 19)), **layout, by_pair=1)
    yield Sample(*tensors((2, 0, 8), (1, 0, 4), (1, 0, 4)), heads=2)
    for shapes_given, message in (
        ([(5, 8), (1, 5, 4), (1, 5, 4)], "must have rank 3"),
        ([(1, 5, 7), (1, 5, 2), (1, 5, 2)], "7 features do not divide into 2 heads"),
        ([(1, 5, 8), (2, 5, 4), (1, 5, 4)], "size 2 does not broadcast to 1"),
        ([(1, 5, 8), (1, 5, 4), (1, 5, 2)], "cos has 4 columns, but sin has 2"),
        ([(1, 5, 8), (1, 5, 6), (1, 5, 6)], "cannot turn 6 features of a head of 4"),
    ):
        yield Sample(*tensors(*shapes_given), heads=2, raises=message)


ROTARY = define_op(
    "Rotary",
    inputs=dict.fromkeys(("x", "cos", "sin"), np.float32),
    outputs={"y": np.float32},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.rotary.cpu:rotary",
    samples=samples,
    row_inputs=("x", "cos", "sin"),
)
