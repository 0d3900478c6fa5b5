"""Each runtime behind one call, for tensors of every type. Errors are the runtime's own."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from opwright.models import ort_values
from opwright.models.dtypes import Array
from opwright.models.providers import CPU_PROVIDER
from opwright.models.runners import quiet_options

# Takes the inputs in the graph's order, and returns the outputs.
Run = Callable[[Sequence[Any]], list[Any]]


class Loader(NamedTuple):
    package: str
    load: Callable[[onnx.ModelProto], Run]

    @property
    def version(self) -> str:
        return f"{self.package} {importlib.metadata.version(self.package)}"


def input_names(model: onnx.ModelProto) -> list[str]:
    stored = {tensor.name for tensor in model.graph.initializer}
    return [value.name for value in model.graph.input if value.name not in stored]


def _is_exotic(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _onnxruntime_run(model: onnx.ModelProto, session: Any) -> Run:
    options = onnxruntime.RunOptions()
    options.log_severity_level = session.get_session_options().log_severity_level
    names = input_names(model)
    return lambda inputs: ort_values.run(session, dict(zip(names, inputs, strict=True)), options)


def _load_on_cpu(model: onnx.ModelProto) -> Run:
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), quiet_options(), [CPU_PROVIDER], enable_fallback=False
    )
    return _onnxruntime_run(model, session)


@functools.cache
def _webgpu_devices() -> list[Any]:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")  # for a machine with no GPU
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [
        each for each in onnxruntime.get_ep_devices() if each.ep_name in plugin.get_ep_names()
    ]
    return devices[:1]


def _load_on_webgpu(model: onnx.ModelProto) -> Run:
    options = quiet_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(_webgpu_devices(), {})
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, enable_fallback=False
    )
    return _onnxruntime_run(model, session)


@functools.cache
def _openvino() -> tuple[Any, Any]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino, openvino.Core()


def _load_on_openvino(model: onnx.ModelProto) -> Run:
    openvino, core = _openvino()
    # Without the hint, a CPU that has bfloat16 computes float32 models in it.
    settings = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)

    def to_tensor(array: Array, port: Any) -> Any:
        if not _is_exotic(array.dtype):
            return openvino.Tensor(array.astype(str) if array.dtype == object else array.copy())
        tensor = openvino.Tensor(port.get_element_type(), array.shape)
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(
            ort_values.packed(array), np.uint8
        )
        return tensor

    def from_tensor(tensor: Any, code: int) -> Array:
        if code == onnx.TensorProto.STRING:
            return np.array(tensor.str_data, object)
        if _is_exotic(helper.tensor_dtype_to_np_dtype(code)):
            return ort_values.unpacked(tensor.data.tobytes(), code, list(tensor.shape))
        return np.array(tensor.data)

    def run(inputs: Sequence[Any]) -> list[Any]:
        feeds = dict(zip(input_names(model), inputs, strict=True))
        request = compiled.create_infer_request()
        # OpenVINO drops the inputs that nothing reads, and may give the others further names.
        for position, port in enumerate(compiled.inputs):
            names = port.get_names() & feeds.keys()
            array = feeds[min(names)] if names else inputs[position]
            request.set_input_tensor(position, to_tensor(array, port))
        request.infer()
        return [
            from_tensor(request.get_output_tensor(position), value.type.tensor_type.elem_type)
            for position, value in enumerate(model.graph.output)
        ]

    return run


# By the name of the target.
RUNTIMES = {
    "cpu": Loader("onnxruntime", _load_on_cpu),
    "openvino": Loader("openvino", _load_on_openvino),
    "webgpu": Loader("onnxruntime-ep-webgpu", _load_on_webgpu),
}
