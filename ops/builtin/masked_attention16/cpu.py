"""The MaskedAttention16 kernel."""

from opwright.ops.builtin.masked_attention.cpu import kernel

masked_attention16 = kernel(may_round=True)
