"""Lowerings of ONNX's own ops, by family."""
