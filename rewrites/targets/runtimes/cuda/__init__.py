"""onnxruntime's CUDA provider."""
