"""The QuantizedMaskedFill kernel: one value is quantized, and the rest is MaskedFill."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.ops.builtin.masked_fill.cpu import masked_fill
from opwright.ops.builtin.quantized_masked_fill.definition import level_of_nan, quantize_scalar
from opwright.ops.kernel import Context, Tensor, jit

jit(level_of_nan)
jit(quantize_scalar)


def with_quantized_value(fill: Callable[..., None]) -> Callable[..., None]:
    """The kernel, given MaskedFill's for the CPU or for CUDA."""

    def kernel(
        ctx: Context,
        x: Tensor,
        mask: Tensor,
        value: Any,
        scale: Any,
        zero_point: Any,
        invert: int,
        torch_rounding: int,
    ) -> None:
        level = quantize_scalar(value, scale, zero_point, np.iinfo(x.data.dtype), torch_rounding)
        fill(ctx, x, mask, x.data.dtype.type(level), invert)

    return kernel


quantized_masked_fill = jit(with_quantized_value(masked_fill))
