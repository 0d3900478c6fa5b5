"""Registering ops with onnxruntime, and giving each node of a session its kernel."""
