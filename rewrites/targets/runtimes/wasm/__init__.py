"""onnxruntime-web on WebAssembly, as in a browser."""
