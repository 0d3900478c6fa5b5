"""The ops that only onnxruntime knows, in standard ONNX."""
