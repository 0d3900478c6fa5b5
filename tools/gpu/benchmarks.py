"""The CUDA kernels beside a plain copy, the unfused graph and PyTorch.

Inputs and outputs stay on the device, and each timed call waits for its result.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from opwright.graph.sample_models import sample_model
from opwright.models.dtypes import Array
from opwright.models.timing import Contender, race
from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.machine.cuda_availability import obstacles
from opwright.ops.record import Op, Sample
from opwright.tools.benchmarks import masks
from opwright.tools.benchmarks.results import OURS, Table, speedups
from opwright.tools.gpu import unfused
from opwright.tools.gpu.direct import DirectNode
from opwright.tools.gpu.memories import UnguardedMemory
from opwright.verification.cuda_sessions import for_timing

# Batch, heads and length.
_SCORES = (4, 16, 2048), (8, 16, 1283), (256, 12, 197)
# The same, and the size of a head.
_OPERANDS = (4, 16, 2048, 64), (2, 16, 4096, 128), (32, 12, 512, 64), (8, 16, 1283, 64)
_FILL = np.float32(-np.inf)
_UNFUSED, _TORCH = "unfused graph", "PyTorch's attention"


def _on_torch(function: Callable[..., Any], *arrays: Array | None) -> Callable[[], Any]:
    tensors = [torch.tensor(array, device="cuda") for array in arrays]
    return lambda: (function(*tensors), torch.cuda.synchronize())


def captured(op: Op, sample: Sample) -> Callable[[], Any]:
    """In a CUDA graph, which leaves out the Python that stands in for onnxruntime."""
    node, graph = DirectNode(op, sample, UnguardedMemory(), uses_tf32=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        node.stream = torch.cuda.current_stream().cuda_stream
        node()
    return lambda: (graph.replay(), torch.cuda.synchronize(), node)


def _race(op: Op, sample: Sample, **peers: Contender) -> dict[str, float]:
    if obstacles():
        ours = functools.partial(captured, op, sample)
        steps = functools.partial(unfused.in_torch, op, sample)
        theirs = functools.partial(_on_torch, lambda *tensors: steps([*tensors]), *sample.inputs)
    else:
        model, feeds = sample_model(op, sample, constants=CUDA.host_inputs(op))
        ours = functools.partial(for_timing, model, feeds)
        theirs = functools.partial(for_timing, unfused.as_model(op, sample), feeds)
    return race({OURS: ours, _UNFUSED: theirs, **peers}, rounds=1)


def _normal(shape: tuple[int, ...], dtype: Any) -> Array:
    return np.asarray(torch.randn(shape, dtype=dtype, device="cuda").cpu())


def _dense() -> Iterator[Table]:
    seconds: dict[Op, dict[str, dict[str, float]]] = {}
    for batch, heads, length in _SCORES:
        causal = masks.mask("causal", batch, length)
        for dtype in (torch.float32, torch.float16):
            x = _normal((batch, heads, length, length), dtype)
            for op, sample in (
                (MASKED_FILL, Sample(x, causal, x.dtype.type(-1))),
                (TENSOR_SPLIT, Sample(x, unfused.PIECES, axis=-1, num_outputs=unfused.PIECES)),
                (MASKED_SOFTMAX, Sample(x, np.float32(0.125), _FILL, causal)),
            ):
                times = _race(op, sample, copy=functools.partial(_on_torch, torch.clone, x))
                seconds.setdefault(op, {})[f"{x.dtype} {list(x.shape)}"] = times
    for op, cases in seconds.items():
        yield speedups(op.name, cases)


def _attention() -> Table:
    attend, seconds = torch.nn.functional.scaled_dot_product_attention, {}
    for shape in _OPERANDS:
        operands, scale = [_normal(shape, torch.float16) for _ in range(3)], shape[3] ** -0.5
        for kind in masks.STRUCTURED:
            mask = masks.mask(kind, shape[0], shape[2])
            peer = {_TORCH: functools.partial(_on_torch, attend, *operands, ~mask)}
            sample = Sample(*operands, np.float32(scale), _FILL, mask)
            seconds[f"{kind} {list(shape)}"] = _race(MASKED_ATTENTION, sample, **peer)
    return speedups("MaskedAttention in float16", seconds)


def main() -> None:
    if obstacles():
        print("There is no CUDA session here, so the unfused graph is its steps in PyTorch.\n")
    for table in (*_dense(), _attention()):
        print(table.markdown(), end="\n\n")


if __name__ == "__main__":
    main()
