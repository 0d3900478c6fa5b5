"""The op record, the built-in ops and their way into onnxruntime."""
