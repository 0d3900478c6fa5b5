"""The ops of onnxruntime-extensions."""

import importlib.util

import onnxruntime

EXTENSIONS_DOMAIN = "ai.onnx.contrib"


def register_extensions(options: onnxruntime.SessionOptions) -> bool:
    """Add the ops of onnxruntime-extensions, if that is installed."""
    if importlib.util.find_spec("onnxruntime_extensions") is None:
        return False
    import onnxruntime_extensions

    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    return True
