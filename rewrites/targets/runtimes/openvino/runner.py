"""OpenVINO's CPU back end, at the model's own precision."""

import importlib.metadata
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from opwright.rewrites.targets.running.messages import DTYPES, STRING, Model, Packed, Run

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

_CORE = openvino.Core()
# Without the hint, a CPU that has bfloat16 computes float32 models in it.
_SETTINGS = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}


def version() -> str:
    return f"openvino {importlib.metadata.version('openvino')}"


def load(model: Model) -> Run:
    compiled = _CORE.compile_model(_CORE.read_model(model.path), "CPU", _SETTINGS)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        request = compiled.create_infer_request()
        # OpenVINO drops the inputs that nothing reads, and may give the others further names.
        for position, port in enumerate(compiled.inputs):
            names = port.get_names() & feeds.keys()
            data = feeds[min(names) if names else model.inputs[position].name]
            request.set_input_tensor(position, _to_tensor(data, port))
        request.infer()
        return [
            _from_tensor(request.get_output_tensor(position), port.code)
            for position, port in enumerate(model.outputs)
        ]

    return run


def _to_tensor(data: Any, port: Any) -> Any:
    if not isinstance(data, Packed):
        return openvino.Tensor(data.astype(str) if data.dtype == object else data)
    tensor = openvino.Tensor(port.get_element_type(), data.shape)
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(data.data, np.uint8)
    return tensor


def _from_tensor(tensor: Any, code: int) -> Any:
    if code == STRING:
        return np.array(tensor.str_data, object)
    if code and code not in DTYPES:
        return Packed(code, list(tensor.shape), tensor.data.tobytes())
    return np.array(tensor.data)
