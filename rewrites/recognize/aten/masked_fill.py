"""aten::masked_fill."""

import ml_dtypes
import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.graph.builder import Decline, Value
from opwright.ops.masked_fill.definition import MASKED_FILL
from opwright.rewrites.recognize.aten.table import aten
from opwright.rewrites.rule import Replacement, Site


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
    return np.where(mask.astype(bool), convert_scalar(value, x.dtype), x)


@aten("masked_fill", _reference)
def masked_fill(g: Site, x: Value, mask: Value, value: Value) -> Replacement:
    dtype = g.dtype(x)
    if (known := g.constant(value)) is not None:
        try:
            value = g.const(convert_scalar(known, dtype))
        except ValueError as error:
            raise Decline(f"{error}, which PyTorch refuses too") from error
    elif g.shape(value) != ():
        value = g.Reshape(value, np.zeros(0, np.int64))
    if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) and g.dtype(value) != dtype:
        value = g.cast(value, dtypes.FLOAT32)
    # Older PyTorch took uint8 masks.
    result: Value = g.call(MASKED_FILL, x, g.cast(mask, dtypes.BOOL), g.cast(value, dtype))
    return result
