"""Registering ops with onnxruntime, in this process or from a library that needs no Python."""
