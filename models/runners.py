"""Running a model on onnxruntime, whatever the dtypes of its inputs and outputs."""

import re
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import onnx
import onnx_ir as ir
import onnxruntime

from opwright.models import ort_values, saving
from opwright.models.dtypes import Data
from opwright.models.errors import RunError
from opwright.models.providers import CPU_PROVIDER

# A name, or a name and its settings.
Provider = str | tuple[str, Mapping[str, int]]
_FATAL_ONLY = 4
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class Runner(Protocol):
    def __call__(self, feeds: Mapping[str, Data], /) -> list[Data]:
        """Return the model's outputs, or raise RunError."""


def quiet_options() -> onnxruntime.SessionOptions:
    """Options for a session whose failures we report ourselves and whose threads rest when idle."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


class OnnxRuntimeRunner:
    def __init__(
        self,
        model: ir.Model | onnx.ModelProto | Path,
        options: onnxruntime.SessionOptions | None = None,
        timeout_seconds: float | None = None,
        provider: Provider = CPU_PROVIDER,
    ) -> None:
        self.session = _open(model, options or quiet_options(), provider)
        self._timeout_seconds = timeout_seconds

    def bound_to(self, feeds: Mapping[str, Data]) -> Callable[[], object]:
        """One run on these inputs with nothing around it, for timing."""
        return ort_values.bind(self.session, feeds)

    def __call__(self, feeds: Mapping[str, Data], /) -> list[Data]:
        options = onnxruntime.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        # Generated inputs can keep a Loop going for ever.
        timer = threading.Timer(self._timeout_seconds or 0, setattr, (options, "terminate", True))
        if self._timeout_seconds:
            timer.start()
        try:
            return ort_values.run(self.session, feeds, options)
        except Exception as error:  # onnxruntime's errors share no base class
            raise RunError(_cause(error)) from error
        finally:
            timer.cancel()


def _open(
    model: ir.Model | onnx.ModelProto | Path,
    options: onnxruntime.SessionOptions,
    provider: Provider,
) -> Any:
    if isinstance(model, ir.Model):
        if saving.fits_one_message(model):
            proto, weights = saving.to_proto_and_folder(model)
            if weights:
                options.add_session_config_entry(_WEIGHTS_FOLDER, str(weights))
            return _open(proto, options, provider)
        with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
            saving.save(model, Path(folder, "model.onnx"))
            return _open(Path(folder, "model.onnx"), options, provider)
    source = model if isinstance(model, Path) else model.SerializeToString()
    try:
        return onnxruntime.InferenceSession(source, options, [provider], enable_fallback=False)
    except Exception as error:
        raise RunError(_cause(error)) from error


def _cause(error: Exception) -> str:
    """onnxruntime's message without its status code and its place in the C++ source."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return re.sub(r"/onnxruntime_src/\S+ .*?\)( const)? (?=[A-Z\w])", "", message).strip()
