"""`make bench-cuda`: the CUDA kernels beside a plain copy, the unfused graph and PyTorch."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from opwright import pipeline, session
from opwright.graph.sample_models import sample_model
from opwright.models.dtypes import Array
from opwright.models.errors import RunError
from opwright.models.providers import CUDA_PROVIDER
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.machine.cuda_availability import require_cuda
from opwright.ops.cuda.context import host_inputs
from opwright.ops.record import Op, Sample
from opwright.tools.benchmarks import masks
from opwright.tools.benchmarks.results import OURS, Table, speedups
from opwright.tools.benchmarks.timing import Contender, race

DEVICE = "cuda"
BATCH, HEADS, LENGTH, HEAD_SIZE = 4, 16, 2048, 64
_SCALE, _FILL = np.float32(HEAD_SIZE**-0.5), np.float32(-np.inf)
_UNFUSED, _TORCH = "unfused graph", "PyTorch"


def _in_session(op: Op, sample: Sample, is_fused: bool) -> Callable[[], Any]:
    """Inputs and outputs stay on the device, and each run waits for its result."""
    model, feeds = sample_model(op, sample, constants=host_inputs(op))
    if not is_fused:
        model = ir.serde.serialize_model(pipeline.rewrite(model, target="cuda", verify=False).model)
    opened = session.InferenceSession(model.SerializeToString(), providers=[CUDA_PROVIDER])
    binding = opened.io_binding()
    for name, data in feeds.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(data, DEVICE))
    for output in opened.get_outputs():
        binding.bind_output(output.name, DEVICE)
    return functools.partial(opened.run_with_iobinding, binding)


def _on_torch(function: Callable[..., Any], *arrays: Array) -> Callable[[], Any]:
    import torch

    tensors = [torch.from_numpy(array).to(DEVICE) for array in arrays]
    return lambda: (function(*tensors), torch.get_device_module(DEVICE).synchronize())


def _race(op: Op, sample: Sample, **peers: Contender) -> dict[str, float]:
    ours, unfused = (functools.partial(_in_session, op, sample, each) for each in (True, False))
    return race({OURS: ours, _UNFUSED: unfused, **peers})


def tables() -> Iterator[Table]:
    import torch

    random = np.random.default_rng(0)
    scores = random.standard_normal((BATCH, HEADS, LENGTH, LENGTH), np.float32)
    causal = masks.mask("causal", BATCH, LENGTH)
    seconds = {}
    for x in (scores, scores.astype(np.float16)):
        copy = functools.partial(_on_torch, torch.clone, x)
        for op, sample in (
            (MASKED_FILL, Sample(x, causal, x.dtype.type(-1))),
            (TENSOR_SPLIT, Sample(x, 4, axis=-1, num_outputs=4)),
            (MASKED_SOFTMAX, Sample(x, _SCALE, _FILL, causal)),
        ):
            seconds[f"{op.name}, {x.dtype}"] = _race(op, sample, copy=copy)
    yield speedups(f"Dense kernels on {list(scores.shape)}", seconds)

    shape = (BATCH, HEADS, LENGTH, HEAD_SIZE)
    operands = [random.standard_normal(shape).astype(np.float16) for _ in range(3)]
    attend, seconds = torch.nn.functional.scaled_dot_product_attention, {}
    for kind in masks.STRUCTURED:
        mask = masks.mask(kind, BATCH, LENGTH)
        peer = {_TORCH: functools.partial(_on_torch, attend, *operands, ~mask)}
        seconds[kind] = _race(MASKED_ATTENTION, Sample(*operands, _SCALE, _FILL, mask), **peer)
    yield speedups(f"MaskedAttention on float16 {list(shape)}", seconds, [_UNFUSED, _TORCH])


def main() -> None:
    try:
        require_cuda()
    except RunError as error:
        sys.exit(str(error))
    try:
        import torch

        card = torch.cuda.get_device_name()
    except (ImportError, AssertionError):
        sys.exit("this needs a build of PyTorch for CUDA")
    print(f"{card}, onnxruntime {onnxruntime.__version__}, PyTorch {torch.__version__}\n")
    for table in tables():
        print(table.markdown(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
