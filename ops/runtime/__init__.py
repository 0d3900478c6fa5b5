"""The bridge that makes kernels custom ops of onnxruntime."""
