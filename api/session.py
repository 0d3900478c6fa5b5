"""Sessions that have the kernels."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import onnxruntime

from opwright.ops.runtime.registration import register

__all__ = ["EXTENSIONS_DOMAIN", "InferenceSession", "register", "register_extensions"]

EXTENSIONS_DOMAIN = "ai.onnx.contrib"


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """onnxruntime's own session, with the kernels of every op defined so far."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        register(options)
        try:
            super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        except Exception as error:
            # The extensions are slow to import, so only a model that asks for them gets them.
            if EXTENSIONS_DOMAIN not in str(error) or not register_extensions(options):
                raise
            super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)


def register_extensions(options: onnxruntime.SessionOptions) -> bool:
    """Add the ops of onnxruntime-extensions, if that is installed."""
    if importlib.util.find_spec("onnxruntime_extensions") is None:
        return False
    import onnxruntime_extensions

    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    return True
