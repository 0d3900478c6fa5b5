"""Attention in primitive ops, for every op that holds one.

Queries, keys and values are [batch, heads, tokens, head size] here.
"""

import math
from typing import NamedTuple

import numpy as np

from opwright.graph.builder import Builder, Value
from opwright.models.dtypes import DType
from opwright.rewrites.lower.reading import count_to

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


class Attended(NamedTuple):
    output: Value
    scores: Value
    """Before the softmax, with the bias."""


def split_heads(g: Builder, tokens: Value, heads: int) -> Value:
    """From [batch, tokens, heads * head size]."""
    width = g.dim(tokens, 2)
    size = width // heads if isinstance(width, int) else -1
    return heads_first(g, g.Reshape(tokens, [0, 0, heads, size]))


def heads_first(g: Builder, tokens: Value) -> Value:
    """From [batch, tokens, heads, head size]."""
    return g.Transpose(tokens, perm=_SWAP_HEADS_AND_TOKENS)


def merge_heads(g: Builder, heads: Value) -> Value:
    """To [batch, tokens, heads * head size]."""
    count, size = g.dim(heads, 1), g.dim(heads, 3)
    width = count * size if isinstance(count, int) and isinstance(size, int) else -1
    return g.Reshape(g.Transpose(heads, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, width])


def appended(g: Builder, past: Value | None, new: Value) -> Value:
    return new if past is None else g.Concat(past, new, axis=2)


def query_positions(g: Builder, query: Value, first: Value | None) -> Value:
    """[batch or 1, 1, queries, 1]. `first` has one element, or one for each batch entry."""
    positions = g.Reshape(count_to(g, g.size(query, 2)), [1, 1, -1, 1])
    return positions if first is None else g.Add(positions, per_entry(g, first))


def key_positions(g: Builder, key: Value) -> Value:
    return count_to(g, g.size(key, 2))


def per_entry(g: Builder, vector: Value) -> Value:
    """A number for each batch entry, shaped to broadcast against the scores."""
    return g.Reshape(vector, [-1, 1, 1, 1])


def penalty(g: Builder, hidden: Value, dtype: DType, amount: float = -math.inf) -> Value:
    """What to add to the scores so that the keys where `hidden` holds get no weight."""
    return g.Where(hidden, np.array(amount, dtype), np.array(0, dtype))


def attend(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    *,
    scale: float | None,
    softcap: float = 0,
    sinks: Value | None = None,
    may_hide_all_keys: bool = False,
    softmax_type: DType | None = None,
    shares_heads: bool = True,
) -> Attended:
    """`sinks` holds one more logit for each head. A query that sees no key gives zeros.

    Without `shares_heads` and `sinks`, the operands may have any rank, and broadcast as in MatMul.
    """
    dtype = g.dtype(query)
    if shares_heads:
        key, value = (_for_each_query_head(g, each, query) for each in (key, value))
    scores = _scaled_products(g, query, key, scale)
    if softcap > 0:
        scores = g.Mul(g.Tanh(g.Div(scores, softcap)), softcap)
    is_blind = None
    if bias is not None:
        if may_hide_all_keys:
            # OpenVINO's ReduceMax never gives -inf, so the hidden keys are marked first.
            marks = g.cast(g.Equal(bias, -math.inf), dtype)
            is_blind = g.Greater(g.ReduceMin(marks, [-1]), 0)
            bias = g.Where(is_blind, 0, bias)
        scores = g.Add(scores, bias)
    logits = g.cast(scores, softmax_type or dtype)
    if sinks is None:
        weights = g.Softmax(logits, axis=3 if shares_heads else -1)
    else:
        column = g.Concat(g.Slice(g.Shape(logits), [0], [3], [0]), [1], axis=0)
        logits = g.Concat(logits, g.Expand(g.Reshape(sinks, [-1, 1, 1]), column), axis=3)
        weights = g.Slice(g.Softmax(logits, axis=3), [0], [-1], [3])
    output = g.MatMul(g.cast(weights, dtype), value)
    return Attended(output if is_blind is None else g.Where(is_blind, 0, output), scores)


def _scaled_products(g: Builder, query: Value, key: Value, scale: float | None) -> Value:
    dtype, size = g.dtype(query), g.dim(query, -1)
    if scale is not None:
        factor = g.const(scale, dtype)
    elif isinstance(size, int):
        factor = g.const(1 / math.sqrt(size), dtype)
    else:
        factor = g.Div(1, g.Sqrt(g.cast(g.size(query, -1), dtype)))
    *leading, tokens, features = range(4 if g.shape(key) is None else g.rank(key))
    return g.MatMul(g.Mul(query, factor), g.Transpose(key, perm=[*leading, features, tokens]))


def _for_each_query_head(g: Builder, shared: Value, query: Value) -> Value:
    """Neighbouring query heads may share one head of keys and values."""
    if g.dim(shared, 1) in {1, g.dim(query, 1)} - {None}:
        return shared
    heads = g.size(query, 1)
    copies = g.Concat(g.Div(heads, g.size(shared, 1)), [1, 1], axis=0)
    shape = g.Concat([0], heads, g.size(shared, 2), g.size(shared, 3), axis=0)
    return g.Reshape(g.Expand(g.Unsqueeze(shared, [2]), copies), shape)
