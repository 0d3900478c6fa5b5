"""onnxruntime's CPU provider."""
