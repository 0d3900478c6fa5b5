"""What MaskedFill means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.define import define_op
from opwright.ops.record import Sample, Scalar
from opwright.ops.shapes import Shape, Spec, broadcast

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value


def reference(x: Array, mask: Array, value: Array, *, invert: int = 0) -> Array:
    """`value` where `mask` is true, or where it is false if `invert` is set, and `x` elsewhere.

    `x` and `mask` broadcast against each other. Every element keeps its bits.
    """
    broadcast(x.shape, mask.shape)
    return np.where(mask != bool(invert), value, x)


def shapes(x: Spec, mask: Spec, value: Spec, *, invert: int) -> list[Shape]:
    return [broadcast(x.shape, mask.shape)]


def decompose(g: Builder, x: Value, mask: Value, value: Value, *, invert: int) -> Value:
    if invert:
        mask = _negate(g, mask)
    if may_hold_negative_zero(g, value):
        return select_exactly(g, mask, value, x)
    return g.Where(mask, value, x)


def _negate(g: Builder, mask: Value) -> Value:
    # onnxruntime folds a Not by swapping Where's sides, which would undo `select_exactly`.
    return g.Xor(mask, True)


def may_hold_negative_zero(g: Builder, value: Value) -> bool:
    if not dtypes.is_float(g.dtype(value)):
        return False
    known = g.constant(value)
    return known is None or dtypes.has_negative_zero(known)


def select_exactly(g: Builder, condition: Value, chosen: Value, other: Value) -> Value:
    """Where, with the sign of a chosen zero intact.

    onnxruntime keeps that sign only in Where's last input. So each side passes through a last
    input, with ones in the places that it does not fill, and the product joins them.
    """
    dtype = g.dtype(chosen)
    if dtype.itemsize < 4:  # whose Mul is missing on many targets
        wide = [g.cast(side, dtypes.FLOAT32) for side in (chosen, other)]
        return g.cast(select_exactly(g, condition, *wide), dtype)
    return g.Mul(g.Where(_negate(g, condition), 1, chosen), g.Where(condition, 1, other))


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    def sample(x_shape: tuple[int, ...], mask_shape: tuple[int, ...]) -> tuple[Array, ...]:
        layout = ((x_shape, dtype), (mask_shape, dtypes.BOOL), ((), dtype))
        return tuple(random_array(random, *each) for each in layout)

    yield Sample(*sample((3, 4), (3, 4)))
    yield Sample(*sample((2, 3, 67, 131), (2, 1, 1, 131)), invert=1)
    yield Sample(*sample((2,), (3, 1)))
    yield Sample(*sample((5, 1, 3), (4, 1)))
    yield Sample(*sample((), ()))
    yield Sample(*sample((0, 3), (1, 3)))
    if dtypes.is_float(dtype):
        special = np.array([np.nan, np.inf, -np.inf, -0.0], dtype)
        for value in special:
            yield Sample(special, np.array([[True], [False]]), np.array(value, dtype))
    yield Sample(*sample((2, 3), (4,)), raises="sizes 3 and 4 do not broadcast")
    yield Sample(*sample((2,), (2,))[:2], np.zeros(2, dtype), raises="value must be a scalar")


MASKED_FILL = define_op(
    "MaskedFill",
    inputs={"x": "T", "mask": bool, "value": Scalar("T")},
    outputs={"y": "T"},
    types={"T": dtypes.NUMBERS_AND_BOOL},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.masked_fill.cpu:masked_fill",
    cuda="opwright.ops.builtin.masked_fill.cuda:masked_fill",
    samples=samples,
    moves_bits=True,
    in_place=True,
    row_inputs=("x", "mask"),
)
