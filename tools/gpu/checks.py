"""The checks of `make gpu-report`. Each prints a line for every fault, and then its count.

Most of their time is compilation, so a process takes one share of the compiled forms.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opwright.graph.sample_models import sample_model
from opwright.models.dtypes import Array, Data
from opwright.models.runners import quiet_options
from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.machine.cuda_availability import obstacles
from opwright.ops.record import Op, Sample
from opwright.tools.gpu.direct import DirectNode, runner
from opwright.tools.gpu.memories import ExactMemory, TorchMemory
from opwright.tools.gpu.samples import OPS, fault, samples_of
from opwright.verification.cuda_sessions import bind_on_device, open_on_cuda

COUNT_PREFIX = "runs: "
Check = Callable[[Op, Sample], Iterator[str | None]]


def _tf32_settings(op: Op, sample: Sample) -> list[bool]:
    return (
        [False, True]
        if op is MASKED_ATTENTION and np.asarray(sample.inputs[0]).itemsize == 4
        else [False]
    )


def _on_buffers(memories: list[Any], op: Op, sample: Sample) -> Iterator[str | None]:
    for memory in memories:
        for uses_tf32 in _tf32_settings(op, sample):
            yield fault(op, sample, runner(memory, uses_tf32), uses_tf32)


def _open(op: Op, sample: Sample, **settings: int) -> tuple[Any, dict[str, Array]]:
    model, feeds = sample_model(op, sample, dynamic=True, constants=CUDA.host_inputs(op))
    options = quiet_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return open_on_cuda(model, options, **settings), feeds


def _in_session(op: Op, sample: Sample) -> Iterator[str | None]:
    def run(uses_tf32: bool, op: Op, sample: Sample) -> list[Data]:
        session, feeds = _open(op, sample, use_tf32=int(uses_tf32))
        return list(session(feeds))

    for uses_tf32 in _tf32_settings(op, sample):
        yield fault(op, sample, functools.partial(run, uses_tf32), uses_tf32)


def _replay_in_session(op: Op, sample: Sample) -> list[Data]:
    opened, feeds = _open(op, sample, use_tf32=0, enable_cuda_graph=1)
    binding = bind_on_device(opened.session, feeds)
    for _ in range(4):  # onnxruntime warms up, captures and replays
        opened.session.run_with_iobinding(binding)
    for output in binding.get_outputs():
        output.update_inplace(np.zeros_like(output.numpy()))
    opened.session.run_with_iobinding(binding)
    return list(binding.copy_outputs_to_cpu())


def _replay_on_buffers(op: Op, sample: Sample) -> list[Data]:
    import torch

    node, graph = DirectNode(op, sample, TorchMemory()), torch.cuda.CUDAGraph()
    # The outputs are allocated, and so filled with rubbish, inside the graph.
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        node.stream = torch.cuda.current_stream().cuda_stream
        node()
    graph.replay()
    return list(node.results())


def _captured(op: Op, sample: Sample) -> Iterator[str | None]:
    given = [each for each in sample.inputs if each is not None]
    is_plain = all(each.size and each.dtype.kind in "fiub" for each in given)
    if is_plain and not sample.raises and op is not SPARSE_FILL_EMPTY_ROWS:
        yield fault(op, sample, _replay_on_buffers if obstacles() else _replay_in_session)


CHECKS: dict[str, Check] = {
    "buffers": functools.partial(_on_buffers, [TorchMemory, lambda: TorchMemory(shift=8)]),
    "session": _in_session,
    "capture": _captured,
    "sanitizer": functools.partial(_on_buffers, [ExactMemory]),
}


def _share(index: int, count: int) -> Iterator[tuple[Op, Sample]]:
    forms: dict[object, int] = {}
    for op in OPS:
        for sample in samples_of(op):
            widths = [None if each is None else each.itemsize for each in op.padded(sample.inputs)]
            if forms.setdefault((op, *widths), len(forms)) % count == index:
                yield op, sample


def main(check: str, index: int, count: int) -> None:
    runs = 0
    for op, sample in _share(index, count):
        for found in CHECKS[check](op, sample):
            runs += 1
            if found:
                print(f"{op.name} on {sample}: {found}", flush=True)
    print(f"{COUNT_PREFIX}{runs}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
