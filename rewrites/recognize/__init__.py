"""Rules that turn an exporter's spelling into standard ONNX or one of our ops."""
