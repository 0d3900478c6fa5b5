"""The host's time for one node, against a stand-in driver that launches nothing."""

import functools
from typing import Any

import numpy as np
import onnx

from opwright.graph.sample_models import sample_model
from opwright.models.runners import OnnxRuntimeRunner, quiet_options
from opwright.models.timing import duration, race
from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.bridge.registration import register_for
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.record import Op, Sample
from opwright.tools.benchmarks.results import Table
from opwright.tools.gpu import stand_in

_NODES = 500


def _chain(op: Op, sample: Sample) -> Any:
    """Each node reads the first output of the one before it."""
    model, feeds = sample_model(op, sample, constants=CUDA.host_inputs(op))
    last = onnx.NodeProto.FromString(model.graph.node.pop().SerializeToString())
    for index in range(_NODES):
        (node := model.graph.node.add()).CopyFrom(last)
        node.name = f"node{index}"
        node.input[0] = f"value{index - 1}" if index else last.input[0]
        node.output[0] = f"value{index}" if index + 1 < _NODES else last.output[0]
    options = quiet_options()
    register_for(options, stand_in.CUDA_KERNELS_ON_HOST)
    return OnnxRuntimeRunner(model, options).bound_to(feeds)


def main() -> None:
    stand_in.install()
    x, mask, one = np.ones((1, 2, 32, 32), np.float32), np.eye(32, dtype=bool), np.float32(1)
    samples = {
        MASKED_FILL: Sample(x, mask, one),
        TENSOR_SPLIT: Sample(x, 1, num_outputs=1),
        MASKED_SOFTMAX: Sample(x, one, one, mask),
        MASKED_ATTENTION: Sample(x, x, x, one, one, mask),
    }
    seconds = race({op.name: functools.partial(_chain, op, each) for op, each in samples.items()})
    table = Table("Host time, with onnxruntime's own", ["Op", "For one node"])
    table.rows += [[name, duration(time / _NODES)] for name, time in seconds.items()]
    print(table.markdown())


if __name__ == "__main__":
    main()
