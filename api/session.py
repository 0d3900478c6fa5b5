"""Sessions that have the kernels."""

import os
from collections.abc import Sequence
from typing import Any

import onnxruntime

from opwright.models.errors import RunError
from opwright.models.extensions import EXTENSIONS_DOMAIN, register_extensions
from opwright.models.providers import CUDA_PROVIDER
from opwright.ops.bridge.registration import register, why_no_kernels

__all__ = [
    "EXTENSIONS_DOMAIN",
    "PROVIDER_DID_NOT_START",
    "InferenceSession",
    "register",
    "register_extensions",
    "why_no_kernels",
]

PROVIDER_DID_NOT_START = (
    "cannot run on CUDA: onnxruntime could not start its CUDA provider; "
    "its log names the library that is missing"
)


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
        self._opened_with: tuple[Any, Any, Any] = path_or_bytes, sess_options, dict(kwargs)
        options = sess_options or onnxruntime.SessionOptions()
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        wants_cuda = CUDA_PROVIDER in names
        register(options, cuda=wants_cuda)
        if wants_cuda:  # or onnxruntime would answer a failure by moving to the CPU
            kwargs["enable_fallback"] = False
        try:
            super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        except Exception as error:
            # The extensions are slow to import, so only a model that asks for them gets them.
            if EXTENSIONS_DOMAIN not in str(error) or not register_extensions(options):
                raise
            super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)
        if wants_cuda and CUDA_PROVIDER not in self.get_providers():
            raise RunError(PROVIDER_DID_NOT_START)

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        """Kernels are registered for one set of providers, so this opens the model again."""
        source, options, keywords = self._opened_with
        InferenceSession.__init__(self, source, options, providers, provider_options, **keywords)
