"""What each kernel replaces: the nodes that an exporter writes, and the same steps in PyTorch."""

from typing import Any

import numpy as np
import onnx
import onnx.parser

from opwright.graph.sample_models import sample_model
from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.record import Op, Sample

PIECES = 4
_SOFTMAX = """
    factor = CastLike(scale, x)
    low = CastLike(fill, x)
    scaled = Mul(x, factor)
    logits = Where(mask, low, scaled)
    {} = Softmax<axis = -1>(logits)
"""
_NODES = {
    "MaskedFill": "output_0 = Where(mask, value, x)",
    "TensorSplit": f"""{", ".join(f"output_{index}" for index in range(PIECES))} =
        Split<axis = -1, num_outputs = {PIECES}>(x)""",
    "MaskedSoftmax": _SOFTMAX.format("output_0"),
    "MaskedAttention": f"""
        keys = Transpose<perm = [0, 1, 3, 2]>(key)
        x = MatMul(query, keys)
        {_SOFTMAX.format("weights")}
        output_0 = MatMul(weights, value)""",
}


def as_model(op: Op, sample: Sample) -> onnx.ModelProto:
    """The sample's model, with standard nodes in the place of the op."""
    model, _ = sample_model(op, sample, constants=CUDA.host_inputs(op))
    del model.graph.node[:]
    model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{{_NODES[op.name]}}}").node)
    return model


def in_torch(op: Op, sample: Sample, tensors: list[Any]) -> Any:
    """`tensors` are the sample's inputs on the device."""
    if op.name == "MaskedFill":
        return tensors[0].masked_fill(tensors[1], np.asarray(sample.inputs[2]).item())
    if op.name == "TensorSplit":
        return [piece.contiguous() for piece in tensors[0].tensor_split(PIECES, -1)]
    is_attention = op.name == "MaskedAttention"
    scale, fill = (np.asarray(each).item() for each in sample.inputs[-3:-1])
    scores = tensors[0] @ tensors[1].mT if is_attention else tensors[0]
    weights = (scores * scale).masked_fill(tensors[-1], fill).softmax(-1)
    return weights @ tensors[2] if is_attention else weights
