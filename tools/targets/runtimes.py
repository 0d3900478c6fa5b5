"""Each runtime behind one call, for tensors of every type. Errors are the runtime's own."""

import ctypes
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from opwright.models.dtypes import Array
from opwright.models.runners import quiet_options

# Takes the inputs in the graph's order, and returns the outputs.
Run = Callable[[Sequence[Any]], list[Any]]


class Runtime(NamedTuple):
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


def _packed(array: Array) -> bytes:
    return bytes(numpy_helper.from_array(array).raw_data)


def _unpacked(data: bytes, code: int, shape: Sequence[int]) -> Array:
    return numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=shape, raw_data=data))


def _to_ort_value(array: Array) -> Any:
    code, data = helper.np_dtype_to_tensor_dtype(array.dtype), _packed(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _from_ort_value(value: Any) -> Array:
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return _unpacked(data, value.element_type(), value.shape())


def _onnxruntime_run(model: onnx.ModelProto, session: Any) -> Run:
    codes = {each.type.tensor_type.elem_type for each in (*model.graph.input, *model.graph.output)}
    is_exotic = any(_is_exotic(helper.tensor_dtype_to_np_dtype(code)) for code in codes - {0})
    options = onnxruntime.RunOptions()
    options.log_severity_level = session.get_session_options().log_severity_level

    def run(inputs: Sequence[Any]) -> list[Any]:
        feeds = dict(zip(input_names(model), inputs, strict=True))
        if not is_exotic:
            return list(session.run(None, feeds, options))
        values = {name: _to_ort_value(array) for name, array in feeds.items()}
        return list(map(_from_ort_value, session.run_with_ort_values(None, values, options)))

    return run


def _load_on_cpu(model: onnx.ModelProto) -> Run:
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), quiet_options(), ["CPUExecutionProvider"], enable_fallback=False
    )
    return _onnxruntime_run(model, session)


@functools.cache
def _webgpu_devices() -> list[Any]:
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
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(_packed(array), np.uint8)
        return tensor

    def from_tensor(tensor: Any, code: int) -> Array:
        if code == onnx.TensorProto.STRING:
            return np.array(tensor.str_data, object)
        if _is_exotic(helper.tensor_dtype_to_np_dtype(code)):
            return _unpacked(tensor.data.tobytes(), code, list(tensor.shape))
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
    "cpu": Runtime("onnxruntime", _load_on_cpu),
    "openvino": Runtime("openvino", _load_on_openvino),
    "webgpu": Runtime("onnxruntime-ep-webgpu", _load_on_webgpu),
}
