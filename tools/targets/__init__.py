"""Measuring runtimes: ONNX's node tests through `rewrite`, and the tables of what each can run."""
