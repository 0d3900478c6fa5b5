"""The runtimes that benchmarks compare, each set up as its own documentation advises."""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from opwright import session
from opwright.models.dtypes import Data
from opwright.models.runners import OnnxRuntimeRunner

THREADS = 2
Model = onnx.ModelProto | Path


def on_onnxruntime(
    model: Model, feeds: Mapping[str, Data], with_kernels: bool = False, threads: int = THREADS
) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if with_kernels:
        session.register(options)
    return OnnxRuntimeRunner(model, options).bound_to(feeds)


def on_opwright(model: Model, feeds: Mapping[str, Data]) -> Callable[[], Any]:
    return on_onnxruntime(model, feeds, with_kernels=True)


def on_openvino(model: Model, feeds: Mapping[str, Any]) -> Callable[[], Any]:
    """Compiled for these exact shapes, without copies, and in float32 rather than bfloat16."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    graph = core.read_model(model if isinstance(model, Path) else model.SerializeToString())
    graph.reshape({name: list(data.shape) for name, data in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, dict(feeds), share_inputs=True, share_outputs=True)


def on_torch(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    return functools.partial(function, *map(torch.from_numpy, arrays))
