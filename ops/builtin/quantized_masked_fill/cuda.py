"""The QuantizedMaskedFill kernel for CUDA: the host quantizes the value for MaskedFill."""

from opwright.ops.builtin.masked_fill.cuda import masked_fill
from opwright.ops.builtin.quantized_masked_fill.cpu import with_quantized_value
from opwright.ops.cuda import compiled

quantized_masked_fill = compiled(with_quantized_value(masked_fill))
