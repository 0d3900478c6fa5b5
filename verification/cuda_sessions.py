"""Running and timing a model on onnxruntime's CUDA provider."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opwright import session
from opwright.models import ort_values, runners
from opwright.models.dtypes import Data
from opwright.models.errors import RunError
from opwright.models.providers import CUDA_PROVIDER

DEVICE = "cuda"


def open_on_cuda(
    model: ir.Model | onnx.ModelProto, options: Any = None, **settings: int
) -> runners.OnnxRuntimeRunner:
    """With the kernels. `settings` are the provider's, such as `use_tf32`."""
    options = options or runners.quiet_options()
    session.register(options, cuda=True)
    runner = runners.OnnxRuntimeRunner(model, options, provider=(CUDA_PROVIDER, settings))
    if CUDA_PROVIDER not in runner.session.get_providers():
        raise RunError(session.PROVIDER_DID_NOT_START)
    return runner


def bind_on_device(opened: Any, feeds: Mapping[str, Data]) -> Any:
    """An IOBinding with which a run copies nothing to or from the host."""
    binding = opened.io_binding()
    for name, data in feeds.items():
        binding.bind_ortvalue_input(name, ort_values.on_device(np.asarray(data), DEVICE))
    for output in opened.get_outputs():
        binding.bind_output(output.name, DEVICE)
    return binding


def for_timing(model: ir.Model | onnx.ModelProto, feeds: Mapping[str, Data]) -> Callable[[], Any]:
    """One run, which waits for its result."""
    runner = open_on_cuda(model)
    edges = (*runner.session.get_inputs(), *runner.session.get_outputs())
    if not all(each.type.startswith("tensor") and "string" not in each.type for each in edges):
        return runner.bound_to(feeds)
    binding = bind_on_device(runner.session, feeds)
    return functools.partial(runner.session.run_with_iobinding, binding)
