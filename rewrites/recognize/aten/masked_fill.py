"""aten::masked_fill."""

import ml_dtypes
import numpy as np

from opwright.graph.builder import Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.quantized_masked_fill.definition import QUANTIZED_MASKED_FILL
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.recognize.aten.quantized import as_scalar, parameters_of
from opwright.rewrites.recognize.aten.table import aten


def convert_scalar(value: Array, dtype: DType) -> Array:
    """A fill value in the tensor's type, as PyTorch converts it. An overflow is an error."""
    number = value.astype(np.float64).item() if dtypes.is_float(value.dtype) else value.item()
    if dtype == dtypes.BOOL:
        return np.array(number != 0)
    if dtypes.is_float(dtype):
        fits = not np.isfinite(number) or abs(number) <= float(ml_dtypes.finfo(dtype).max)
        # PyTorch reaches 16-bit floats through float32, so it rounds twice.
        if fits:
            return (
                np.array(number).astype(np.float32 if dtype.itemsize < 4 else dtype).astype(dtype)
            )
    else:
        limits = np.iinfo(dtype)
        if isinstance(number, int) and limits.min == 0 and -limits.max <= number < 0:
            number += limits.max + 1
        if limits.min <= number <= limits.max:
            return np.array(int(number), dtype)
    raise ValueError(f"the value {number} does not fit in {dtype}")


def _reference(x: Array, mask: Array, value: Array) -> Array:
    if (parameters := parameters_of(x)) is None:
        return np.where(mask.astype(bool), convert_scalar(value, x.dtype), x)
    inputs = x, mask.astype(bool), convert_scalar(value, dtypes.FLOAT32), *parameters
    return QUANTIZED_MASKED_FILL.evaluate(inputs, {"torch_rounding": 1})[0].view(x.dtype)


@aten("masked_fill", _reference)
def masked_fill(
    g: Site,
    x: Value,
    mask: Value,
    value: Value,
    *,
    scale: Value | None = None,
    zero_point: Value | None = None,
) -> Replacement:
    """A quantized `x` comes with its scale and zero point; see `quantized.py`."""
    mask = g.cast(mask, dtypes.BOOL)  # older PyTorch took uint8 masks
    if scale is None or zero_point is None:
        result: Value = g.call(MASKED_FILL, x, mask, _fill_value(g, value, g.dtype(x)))
    else:
        value = _fill_value(g, value, dtypes.FLOAT32)
        scale, zero_point = (
            as_scalar(g, scale, dtypes.FLOAT32),
            as_scalar(g, zero_point, g.dtype(x)),
        )
        result = g.call(QUANTIZED_MASKED_FILL, x, mask, value, scale, zero_point, torch_rounding=1)
    return result


def _fill_value(g: Site, value: Value, dtype: DType) -> Value:
    if (known := g.constant(value)) is not None:
        return g.const(convert_scalar(known, dtype))
    if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) and g.dtype(value) != dtype:
        value = g.cast(value, dtypes.FLOAT32)
    return as_scalar(g, value, dtype)
