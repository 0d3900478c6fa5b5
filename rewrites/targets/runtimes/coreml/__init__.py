"""onnxruntime's Core ML provider."""
