"""What QuantizedMaskedFill means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.masked_fill import definition as masked_fill
from opwright.ops.define import define_op
from opwright.ops.record import Sample, Scalar
from opwright.ops.shapes import Shape, Spec, broadcast

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

STORAGE_TYPES = (dtypes.INT8, dtypes.UINT8, dtypes.INT32)


def level_of_nan(limits: Any, torch_rounding: int) -> int:
    """PyTorch converts NaN to the least int32, and keeps as many low bits as the type has."""
    return 0 if torch_rounding and limits.bits == 8 else int(limits.min)


def quantize_scalar(
    value: Any, scale: Any, zero_point: Any, limits: Any, torch_rounding: int
) -> int:
    """In float32, with no fused multiply-add. Shared with the kernel."""
    if torch_rounding:
        level = np.rint(value * (np.float32(1) / scale) + np.float32(zero_point))
    else:
        level = np.rint(value / scale) + np.float32(zero_point)
    if np.isnan(level):
        return level_of_nan(limits, torch_rounding)
    return int(min(max(np.float64(level), limits.min), limits.max))


def _stored(value: Array, scale: Array, zero_point: Array, torch_rounding: int) -> Array:
    dtype = zero_point.dtype
    with np.errstate(all="ignore"):
        level = quantize_scalar(value, scale, zero_point, np.iinfo(dtype), torch_rounding)
    return np.array(level, dtype)


def reference(
    x: Array,
    mask: Array,
    value: Array,
    scale: Array,
    zero_point: Array,
    *,
    invert: int = 0,
    torch_rounding: int = 0,
) -> Array:
    """MaskedFill on the integers of a quantized tensor, with a real `value`.

    `value` is quantized with the tensor's `scale` and `zero_point`, and saturates. Other elements
    keep their integers. Ties go to even before the zero point is added, as in QuantizeLinear, or
    with `torch_rounding` after it, as in PyTorch on x86.
    """
    stored = _stored(value, scale, zero_point, torch_rounding)
    return masked_fill.reference(x, mask, stored, invert=invert)


def shapes(x: Spec, mask: Spec, *scalars: Spec, invert: int, torch_rounding: int) -> list[Shape]:
    return [broadcast(x.shape, mask.shape)]


def reciprocal(g: Builder, scale: Value) -> Value:
    # onnxruntime would merge Div(1, scale) and the Mul after it into a Div, which rounds otherwise.
    if (known := g.constant(scale)) is None:
        return g.Reciprocal(scale)
    with np.errstate(all="ignore"):
        return g.const(np.float32(1) / known)


def saturate(g: Builder, levels: Value, dtype: DType, nan_level: int) -> Value:
    """Whole float32 numbers as the nearest integers of `dtype`."""
    limits = np.iinfo(dtype)
    levels = g.Where(g.IsNaN(levels), nan_level, levels)
    if dtype != dtypes.INT32:
        return g.cast(g.Clip(levels, limits.min, limits.max), dtype)
    # float32 cannot hold the greatest int32.
    highest = float(np.nextafter(np.float32(limits.max), np.float32(0)))
    clipped = g.cast(g.Clip(levels, limits.min, highest), dtype)
    return g.Where(g.Greater(levels, highest), limits.max, clipped)


def decompose(
    g: Builder,
    x: Value,
    mask: Value,
    value: Value,
    scale: Value,
    zero_point: Value,
    *,
    invert: int,
    torch_rounding: int,
) -> Value:
    known = [data for each in (value, scale, zero_point) if (data := g.constant(each)) is not None]
    if len(known) == 3:
        stored = g.const(_stored(known[0], known[1], known[2], torch_rounding))
    else:
        offset, dtype = g.cast(zero_point, dtypes.FLOAT32), g.dtype(x)
        if torch_rounding:
            level = g.Round(g.Add(g.Mul(value, reciprocal(g, scale)), offset))
        else:
            level = g.Add(g.Round(g.Div(value, scale)), offset)
        stored = saturate(g, level, dtype, level_of_nan(np.iinfo(dtype), torch_rounding))
    return masked_fill.decompose(g, x, mask, stored, invert=invert)


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    def sample(value: float, mask_shape: tuple[int, ...] = (3, 1)) -> list[Any]:
        x, mask = random_array(random, (2, 1, 67), dtype), np.ones(mask_shape, bool)
        mask.flat[0] = False
        return [x, mask, np.float32(value), np.float32(0.5), dtype.type(3)]

    for value in (0.25, -1e9, np.inf, np.nan):
        yield Sample(*sample(value))
        yield Sample(*sample(value), torch_rounding=1, invert=1)
    yield Sample(*sample(1, (4,)), raises="sizes 67 and 4 do not broadcast")
    x, mask, value, scale, zero_point = sample(1)
    yield Sample(x, mask, value, [scale, scale], zero_point, raises="scale must be a scalar")


QUANTIZED_MASKED_FILL = define_op(
    "QuantizedMaskedFill",
    inputs={
        "x": "T",
        "mask": bool,
        "value": Scalar(np.float32),
        "scale": Scalar(np.float32),
        "zero_point": Scalar("T"),
    },
    outputs={"y": "T"},
    types={"T": STORAGE_TYPES},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.quantized_masked_fill.cpu:quantized_masked_fill",
    cuda="opwright.ops.builtin.quantized_masked_fill.cuda:quantized_masked_fill",
    samples=samples,
    in_place=True,
)
