"""The runtimes that benchmarks compare, each set up as its own documentation advises."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from opwright import session
from opwright.models.dtypes import Data
from opwright.models.runners import OnnxRuntimeRunner

THREADS = 2
Model = onnx.ModelProto | Path


def in_turn(calls: Sequence[Callable[[], Any]]) -> Callable[[], Any]:
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


def session_options(with_kernels: bool, threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if with_kernels:
        session.register(options)
    return options


def on_onnxruntime(
    model: Model,
    feeds: Mapping[str, Data],
    with_kernels: bool = False,
    threads: int = THREADS,
    later: Sequence[Mapping[str, Data]] = (),
) -> Callable[[], Any]:
    """`later` holds further inputs, for the same session to run after `feeds`."""
    runner = OnnxRuntimeRunner(model, session_options(with_kernels, threads))
    return in_turn([runner.bound_to(each) for each in (feeds, *later)])


def on_opwright(model: Model, feeds: Mapping[str, Data]) -> Callable[[], Any]:
    return on_onnxruntime(model, feeds, with_kernels=True)


def on_openvino(
    model: Model,
    feeds: Mapping[str, Any],
    later: Sequence[Mapping[str, Any]] = (),
    as_installed: bool = False,
) -> Callable[[], Any]:
    """Without copies, and for exact shapes if they never vary.

    It is held to float32 unless `as_installed`, when it uses bfloat16 on a CPU that has that.
    """
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    graph = core.read_model(model if isinstance(model, Path) else model.SerializeToString())
    if not later:
        graph.reshape({name: list(data.shape) for name, data in feeds.items()})
    precision = {} if as_installed else {"INFERENCE_PRECISION_HINT": "f32"}
    settings = {"INFERENCE_NUM_THREADS": THREADS, **precision}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    infer = functools.partial(request.infer, share_inputs=True, share_outputs=True)
    return in_turn([functools.partial(infer, dict(each)) for each in (feeds, *later)])


def on_torch(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    import torch

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    return functools.partial(function, *map(torch.from_numpy, arrays))
