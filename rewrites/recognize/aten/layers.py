"""Matrix products, normalisation and attention."""

import math
from typing import Any

import numpy as np

from opwright.graph.builder import Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.shapes import require
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.attention_core import attend, penalty
from opwright.rewrites.lower.reading import add_if_present
from opwright.rewrites.lower.standard.norms import standardize
from opwright.rewrites.recognize.aten.layout import length_of, swap_axes, triangle_mask
from opwright.rewrites.recognize.aten.promotion import (
    evaluate,
    to_array,
    to_value,
    working_type,
    write,
)
from opwright.rewrites.recognize.aten.reductions import softmax_of
from opwright.rewrites.recognize.aten.table import aten
from opwright.rewrites.recognize.sequences.lists import named_pieces


def _product(g: Site, a: Value, b: Value) -> Value:
    require(g.dtype(a) == g.dtype(b), "the matrices differ in dtype")
    return g.MatMul(a, b)


@aten("matmul", lambda a, b: evaluate(np.matmul, a.dtype, a, b), "mm", "bmm", "mv", "dot")
def matmul(g: Site, a: Value, b: Value) -> Replacement:
    return _product(g, a, b)


def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return evaluate(lambda v, w, b: v @ w.T + b, x.dtype, x, weight, 0 if bias is None else bias)


@aten("linear", _linear)
def linear(g: Site, x: Value, weight: Value, bias: Value | None) -> Replacement:
    product = _product(g, x, swap_axes(g, weight, 0, -1))
    return product if bias is None else g.Add(product, bias)


def _addmm(x: Array, a: Array, b: Array, beta: float, alpha: float) -> Array:
    start = x if beta else np.zeros_like(x)
    return evaluate(lambda v, p, q, k, m: k * v + m * (p @ q), x.dtype, start, a, b, beta, alpha)


@aten("addmm", _addmm, "baddbmm")
def addmm(g: Site, x: Value, a: Value, b: Value, beta: float, alpha: float) -> Replacement:
    def make(start: Value, left: Value, right: Value) -> Value:
        product = _scaled(g, _product(g, left, right), alpha)
        # With a beta of 0, even a NaN in `x` is ignored.
        return g.Add(product, _scaled(g, start, beta)) if beta else product

    return write(g, make, g.dtype(a), x, a, b)


def _scaled(g: Site, x: Value, factor: float) -> Value:
    return x if factor == 1 else g.Mul(x, to_value(g, factor, g.dtype(x)))


def _sums_within_one_operand(equation: str) -> bool:
    left, arrow, output = equation.partition("->")
    summed = {each for each in left if (each not in output if arrow else left.count(each) > 1)}
    return any(sum(each in term for term in left.split(",")) == 1 for each in summed)


def _einsum(equation: str, tensors: list[Array]) -> Array:
    return evaluate(lambda *wide: np.einsum(equation, *wide), tensors[0].dtype, *tensors)


@aten("einsum", _einsum)
def einsum(g: Site, equation: str, tensors: Value) -> Replacement:
    if not (pieces := named_pieces(tensors)):
        raise Decline("the number of operands varies")
    text = equation.replace(" ", "")
    if not dtypes.is_float(g.dtype(pieces[0])) and _sums_within_one_operand(text):
        raise Decline("it sums integers within one operand, which Einsum does not do exactly")
    return write(g, lambda *wide: g.Einsum(*wide, equation=text), g.dtype(pieces[0]), *pieces)


def _affine(x: Array, weight: Array | None, bias: Array | None, dtype: DType) -> Array:
    scale, shift = (1 if weight is None else weight), (0 if bias is None else bias)
    return evaluate(lambda v, w, b: v * w + b, dtype, x, scale, shift)


def _write_affine(g: Site, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else g.Mul(x, g.cast(weight, g.dtype(x)))
    return x if bias is None else g.Add(x, g.cast(bias, g.dtype(x)))


def _by_root_mean_square(x: Array, count: int, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(tuple(range(-count, 0)), keepdims=True) + eps))


def _write_norm(
    g: Site, x: Value, count: int, weight: Value | None, bias: Value | None, **options: Any
) -> Value:
    def make(wide: Value) -> Value:
        plain = standardize(g, wide, list(range(-count, 0)), **options).output
        return _write_affine(g, plain, weight, bias)

    return write(g, make, g.dtype(x), x)


def _layer_norm(x: Array, shape: Array, weight: Any, bias: Any, eps: float) -> Array:
    wide = to_array(x, working_type(x.dtype))
    centred = wide - wide.mean(tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(_by_root_mean_square(centred, len(shape), eps), weight, bias, x.dtype)


@aten("layer_norm", _layer_norm)
def layer_norm(
    g: Site, x: Value, normalized_shape: Value, weight: Value | None, bias: Value | None, eps: float
) -> Replacement:
    count, dtype = length_of(g, normalized_shape), g.dtype(x)
    if g.opset >= 17 and dtype == dtypes.FLOAT32 and weight is not None:
        return g.LayerNormalization(x, weight, bias, axis=-count, epsilon=eps)
    return _write_norm(g, x, count, weight, bias, epsilon=eps, centres=True)


def _rms_epsilon(eps: float | None, dtype: DType) -> float:
    return float(np.finfo(working_type(dtype)).eps) if eps is None else eps


def _rms_norm(x: Array, shape: Array, weight: Array | None, eps: float | None) -> Array:
    wide = to_array(x, working_type(x.dtype))
    return _affine(
        _by_root_mean_square(wide, len(shape), _rms_epsilon(eps, x.dtype)), weight, None, x.dtype
    )


@aten("rms_norm", _rms_norm)
def rms_norm(
    g: Site, x: Value, normalized_shape: Value, weight: Value | None, eps: float | None
) -> Replacement:
    count, eps = length_of(g, normalized_shape), _rms_epsilon(eps, g.dtype(x))
    return _write_norm(g, x, count, weight, None, epsilon=eps, centres=False)


def _batch_norm(x: Array, *arguments: Any) -> Array:
    *statistics, _training, eps = arguments
    shaped: Any = [
        each if each is None else each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics
    ]
    weight, bias, mean, variance = shaped
    normal = evaluate(
        lambda v, m, s: (v - m) / np.sqrt(s + eps), working_type(x.dtype), x, mean, variance
    )
    return _affine(normal, weight, bias, x.dtype)


@aten("batch_norm", _batch_norm)
def batch_norm(
    g: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    eps: float,
) -> Replacement:
    if training or mean is None or variance is None:
        raise Decline("it uses the statistics of the batch")

    def by_channel(value: Value) -> Value:
        return g.Reshape(value, [-1] + [1] * (g.rank(x) - 2))

    def make(wide: Value, centre: Value, spread: Value) -> Value:
        normal = g.Div(g.Sub(wide, centre), g.Sqrt(g.Add(spread, eps)))
        return _write_affine(g, normal, weight and by_channel(weight), bias and by_channel(bias))

    return write(g, make, g.dtype(x), x, by_channel(mean), by_channel(variance))


def _attention(query: Array, key: Array, value: Array, mask: Array | None, *options: Any) -> Array:
    _dropout, is_causal, scale, is_grouped = options

    def function(q: Array, k: Array, v: Array) -> Any:
        if is_grouped:
            k, v = (np.repeat(each, q.shape[-3] // each.shape[-3], -3) for each in (k, v))
        scores = q @ k.swapaxes(-1, -2) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
        if is_causal:
            scores = scores + np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), 0, -np.inf)
        if mask is not None:
            is_bool = mask.dtype == dtypes.BOOL
            scores = scores + (np.where(mask, 0, -np.inf) if is_bool else mask.astype(q.dtype))
        return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, softmax_of(scores, -1)) @ v

    return evaluate(function, query.dtype, query, key, value)


@aten("scaled_dot_product_attention", _attention)
def scaled_dot_product_attention(
    g: Site,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Replacement:
    if dropout_p:
        raise Decline("it drops weights at random")
    g.require_opset(11)

    def shared_heads(x: Value) -> Value:
        heads = g.scalar(g.size(query, -3))
        group = g.Div(heads, g.scalar(g.size(x, -3)))
        return g.Gather(x, g.Div(g.Range(0, heads, 1), group), axis=-3)

    def make(q: Value, k: Value, v: Value) -> Value:
        k, v = (shared_heads(k), shared_heads(v)) if enable_gqa else (k, v)
        dtype, bias = g.dtype(q), None
        require(min(g.rank(q), g.rank(k)) >= 2, "the query and the key need two axes")
        if is_causal:
            is_past = triangle_mask(g, g.size(q, -2), g.size(k, -2), None, is_upper=False)
            bias = penalty(g, g.Not(is_past), dtype)
        if attn_mask is not None and g.dtype(attn_mask) == dtypes.BOOL:
            bias = add_if_present(g, penalty(g, g.Not(attn_mask), dtype), bias)
        elif attn_mask is not None:
            bias = add_if_present(g, g.cast(attn_mask, dtype), bias)
        has_mask = attn_mask is not None
        return attend(
            g, q, k, v, bias, scale=scale, may_hide_all_keys=has_mask, shares_heads=False
        ).output

    return write(g, make, g.dtype(query), query, key, value)
