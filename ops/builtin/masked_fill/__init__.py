"""MaskedFill."""
