"""TensorSplit."""
