"""Capture for paddle2onnx. Importing a module here imports paddle."""
