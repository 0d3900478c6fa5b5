"""What MaskedAttention16 means."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.masked_attention import definition as exact
from opwright.ops.builtin.masked_softmax.definition import MASKING_INPUTS
from opwright.ops.define import define_op
from opwright.ops.record import Sample


@functools.wraps(exact.reference, assigned=("__annotations__",))
def reference(*inputs: Array | None, **attributes: Any) -> Array:
    """[MaskedAttention](masked_attention.md), whose kernel may multiply in 16 bits.

    The kernel rounds each query, key and value to integers with a scale of its own, and the
    weights too. The softmax and the decomposition are in float32.
    """
    return exact.reference(*inputs, **attributes)  # type: ignore[arg-type]


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    yield from exact.samples(random, dtype)
    scale, low, causal = np.float32(0.2), np.float32(-np.inf), ~np.tri(70, 150, 80, dtype=bool)
    for size in (5, 64):
        query, key, value = (
            random.standard_normal((1, 2, rows, size), np.float32) for rows in (70, 150, 150)
        )
        yield Sample(query, key, value, scale, low, causal)
    query, key, value = query.copy(), key.copy(), value.copy()
    value[..., 149, :], key[..., 3, :], query[..., 0, :] = 1e9, 0, 0
    yield Sample(query, key, value, scale, low, np.arange(150) == 149)
    for odd in (np.nan, np.inf):
        query, value = query.copy(), value.copy()
        query[0, 0, 40, 1], value[0, 1, 7, 2] = odd, odd
        yield Sample(query, key, value, scale, low, np.arange(150) == 149)


MASKED_ATTENTION16 = define_op(
    "MaskedAttention16",
    inputs={"query": "T", "key": "T", "value": "T", **MASKING_INPUTS, "spans": np.int64},
    outputs={"y": "T"},
    types={"T": (dtypes.FLOAT32,)},
    reference=reference,
    shapes=exact.shapes,
    decompose=exact.decompose,
    cpu="opwright.ops.builtin.masked_attention16.cpu:masked_attention16",
    samples=samples,
    rounds_to_16_bits=True,
)
