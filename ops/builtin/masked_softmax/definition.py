"""What MaskedSoftmax means."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.define import define_op
from opwright.ops.record import Sample, Scalar
from opwright.ops.shapes import Shape, Spec, broadcast, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

Fills = Literal["sum", "scores", "bias"]
Zeroes = Literal["nothing", "masked_rows", "nan_rows"]
FILLS, ZEROES = get_args(Fills), get_args(Zeroes)
# The inputs that MaskedAttention shares.
MASKING_INPUTS = {
    "scale": Scalar(np.float32),
    "fill": Scalar(np.float32),
    "mask": bool,
    "bias": np.float32,
}


def reference(
    x: Array,
    scale: Array,
    fill: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    *,
    invert: int = 0,
    fills: Fills = "sum",
    zeroes: Zeroes = "nothing",
) -> Array:
    """The softmax over the last axis of `x * scale + bias`, computed in float32.

    Where `mask` is true, or false if `invert` is set, `fill` takes the place of what `fills` names:
    the whole `sum`, the `scores` before the bias is added, or the `bias`. `x`, `mask` and `bias`
    broadcast against each other.

    A row that is all -inf, or that holds NaN or +inf, gives NaN. With `zeroes` set to
    `masked_rows` the first kind gives zeros, and with `nan_rows` both kinds do.
    """
    shape = broadcast(*(each.shape for each in (x, mask, bias) if each is not None))
    require(len(shape) > 0, "a softmax needs at least one axis")
    is_masked = np.array(False) if mask is None else mask != bool(invert)
    scores = x.astype(np.float32) * scale
    offsets = np.float32(0) if bias is None else bias
    if fills == "sum":
        logits = np.where(is_masked, fill, scores + offsets)
    elif fills == "scores":
        logits = np.where(is_masked, fill, scores) + offsets
    else:
        logits = scores + np.where(is_masked, fill, offsets)
    peak = logits.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(logits - peak)
    result = weights / weights.sum(-1, keepdims=True)
    if zeroes != "nothing":
        result = np.where(np.isnan(result) if zeroes == "nan_rows" else peak == -np.inf, 0, result)
    return np.asarray(result, x.dtype)


def shapes(
    x: Spec, scale: Spec, fill: Spec, mask: Spec | None, bias: Spec | None, **modes: Any
) -> list[Shape]:
    return [broadcast(*(each.shape for each in (x, mask, bias) if each is not None))]


def decompose(
    g: Builder,
    x: Value,
    scale: Value,
    fill: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    invert: int,
    fills: str,
    zeroes: str,
    excluded: Value | None = None,
) -> Value:
    """`excluded` is for MaskedAttention: places that take no part, whatever the fill is."""

    def filled(kept: Value | float) -> Value:
        return g.Where(mask, kept, fill) if invert else g.Where(mask, fill, kept)

    logits = g.cast(x, dtypes.FLOAT32)
    if g.constant(scale) != 1:
        logits = g.Mul(logits, scale)
    if mask is not None and fills == "scores":
        logits = filled(logits)
    if mask is not None and fills == "bias":
        bias = filled(0.0 if bias is None else bias)
    if excluded is not None and bias is not None and (mask is None or fills == "bias"):
        bias, excluded = g.Where(excluded, -np.inf, bias), None  # smaller than the scores
    if bias is not None:
        logits = g.Add(logits, bias)
    if mask is not None and fills == "sum":
        logits = filled(logits)
    if excluded is not None:
        logits = g.Where(excluded, -np.inf, logits)
    # Before opset 13, Softmax also takes in the axes after the given one: there are none.
    result = g.Softmax(logits, axis=-1 if g.opset >= 11 else g.rank(logits) - 1)
    if zeroes == "nan_rows":
        result = g.Where(g.IsNaN(result), 0.0, result)
    elif zeroes == "masked_rows":
        is_masked = g.cast(g.Equal(logits, -np.inf), dtypes.FLOAT32)
        result = g.Where(g.cast(g.ReduceMin(is_masked, [-1]), dtypes.BOOL), 0.0, result)
    return g.cast(result, g.dtype(x))


def masking_samples(
    random: np.random.Generator, rows: int, columns: int
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """(fill, mask, bias) and attributes, for scores of shape [2, 3, rows, columns]."""
    causal = np.arange(columns) > np.arange(rows)[:, None] - 2  # its first rows are wholly masked
    padding = np.arange(columns) < np.array([columns, columns // 3]).reshape(2, 1, 1, 1)
    bias = random.standard_normal((3, rows, columns), np.float32)
    lowest = float(np.finfo(np.float32).min)
    yield (np.float32(0),), {}
    yield (np.float32(0), None, np.where(causal, np.float32(lowest), bias)), {}
    yield (np.float32(-1e9), padding), {"invert": 1}
    yield (np.float32(-3), random.random((rows, 1)) < 0.5, bias[:, :1]), {"fills": "scores"}
    for fills, (fill, zeroes) in itertools.product(
        FILLS, [(-np.inf, "nothing"), (-np.inf, "masked_rows"), (lowest, "nan_rows")]
    ):
        yield (np.float32(fill), causal, bias), {"fills": fills, "zeroes": zeroes}


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    half, zero = np.float32(0.5), np.float32(0)
    x = random_array(random, (2, 3, 21, 83), dtype)
    yield Sample(x[0, 0, :5, :5], half, np.float32(-np.inf), np.tri(5, dtype=bool), invert=1)
    for inputs, attributes in masking_samples(random, 21, 83):
        yield Sample(x, half, *inputs, **attributes)
    yield Sample(x[0, 0, 0, :1], half, zero, np.eye(5, dtype=bool))
    yield Sample(x[:0], half, zero)
    yield Sample(x, half, zero, np.ones(4, bool), raises="sizes 83 and 4 do not broadcast")
    yield Sample(x[0, 0, 0, 0], half, zero, raises="at least one axis")


MASKED_SOFTMAX = define_op(
    "MaskedSoftmax",
    inputs={"x": "T", **MASKING_INPUTS},
    outputs={"y": "T"},
    types={"T": (dtypes.FLOAT32, dtypes.FLOAT16)},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.masked_softmax.cpu:masked_softmax",
    cuda="opwright.ops.builtin.masked_softmax.cuda:masked_softmax",
    samples=samples,
)
