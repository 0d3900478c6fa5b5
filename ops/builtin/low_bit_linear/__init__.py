"""LowBitLinear."""
