"""The QuantizedMaskedFill kernel for CUDA: the host quantizes the value for MaskedFill."""

from typing import Any

import numpy as np

from opwright.ops.builtin.masked_fill.cuda import masked_fill
from opwright.ops.builtin.quantized_masked_fill.definition import quantize_scalar
from opwright.ops.cuda import Buffer, Context


def quantized_masked_fill(
    ctx: Context,
    x: Buffer,
    mask: Buffer,
    value: Any,
    scale: Any,
    zero_point: Any,
    invert: int,
    torch_rounding: int,
) -> None:
    level = quantize_scalar(value, scale, zero_point, np.iinfo(x.dtype), torch_rounding)
    masked_fill(ctx, x, mask, x.dtype.type(level), invert)
