"""MaskedAttention16."""
