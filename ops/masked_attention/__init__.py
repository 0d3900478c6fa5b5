"""MaskedAttention."""
