"""QuantizedMaskedFill against DequantizeLinear, Where and QuantizeLinear, on uint8."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx.parser

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.models.timing import Contender, race
from opwright.tools.benchmarks import masks
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright, on_torch
from opwright.tools.benchmarks.results import OURS, Table, speedups
from opwright.tools.benchmarks.suites.masked_fill import SIZES

SCALE, ZERO_POINT, VALUE = 0.05, 128, -1e9


def _model(mask: Array) -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        fill (uint8[b, h, q, k] x, bool[{", ".join("?" * mask.ndim)}] mask) => (uint8[b, h, q, k] y)
        <float scale = {{{SCALE}}}, uint8 zero_point = {{{ZERO_POINT}}}, float value = {{{VALUE}}}>
        {{
            real = DequantizeLinear(x, scale, zero_point)
            filled = Where(mask, value, real)
            y = QuantizeLinear(filled, scale, zero_point)
        }}""")


def _on_quantized_torch(x: Array, mask: Array) -> Callable[[], Any]:
    """PyTorch's own integer kernel, on a tensor that is already quantized."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # that quantized tensors are deprecated
        quantized = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), SCALE, ZERO_POINT)
    return on_torch(lambda mask: quantized.masked_fill(mask, VALUE), mask)


def _contenders(x: Array, mask: Array) -> dict[str, Contender]:
    model, feeds = _model(mask), {"x": x, "mask": mask}
    fused = pipeline.rewrite(model, fuse=True, verify=False).to_proto()
    np.testing.assert_array_equal(on_opwright(fused, feeds)()[0], on_onnxruntime(model, feeds)()[0])
    return {
        OURS: partial(on_opwright, fused, feeds),
        "onnxruntime": partial(on_onnxruntime, model, feeds),
        "OpenVINO": partial(on_openvino, model, feeds),
        "PyTorch": partial(_on_quantized_torch, x, mask),
    }


def tables() -> Iterator[Table]:
    random, seconds = np.random.default_rng(0), {}
    for batch, heads, length in SIZES:
        x = random.integers(0, 256, (batch, heads, length, length), np.uint8)
        for kind in ("causal", "padding", "random"):
            case = f"{batch}x{heads}x{length}x{length}, {kind}"
            seconds[case] = race(_contenders(x, masks.mask(kind, batch, length)))
    yield speedups("QuantizedMaskedFill", seconds, best_of=("onnxruntime", "OpenVINO", "PyTorch"))
