"""MaskedSoftmax."""
