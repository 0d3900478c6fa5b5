"""A scale, a masked fill and a softmax, on the scores of attention."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx.parser

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.models.timing import race
from opwright.tools.benchmarks import masks
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright, on_torch
from opwright.tools.benchmarks.results import OURS, Table, speedups


def _race(x: Array, mask: Array) -> dict[str, float]:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        softmax (float[b, h, q, k] x, bool{list(mask.shape)} mask) => (float[b, h, q, k] y)
        <float scale = {{0.125}}, float fill = {{-1e9}}> {{
            scaled = Mul(x, scale)  filled = Where(mask, fill, scaled)  y = Softmax(filled) }}""")
    fused, feeds = (
        pipeline.rewrite(model, fuse=True, verify=False).to_proto(),
        {"x": x, "mask": mask},
    )
    ours, stock = on_opwright(fused, feeds)(), on_onnxruntime(model, feeds)()
    np.testing.assert_allclose(ours[0][:, 0], stock[0][:, 0], atol=1e-6)
    return race(
        {
            OURS: partial(on_opwright, fused, feeds),
            "onnxruntime": partial(on_onnxruntime, model, feeds),
            "OpenVINO": partial(on_openvino, model, feeds),
            "PyTorch": partial(
                on_torch, lambda x, mask: (x * 0.125).masked_fill_(mask, -1e9).softmax(-1), x, mask
            ),
        }
    )


def tables() -> Iterator[Table]:
    random, seconds = np.random.default_rng(0), {}
    for batch, length in masks.BATCHES_AND_LENGTHS:
        x = random.standard_normal((batch, 12, length, length), np.float32)
        for kind in masks.STRUCTURED:
            seconds[f"{batch}x{length}, {kind}"] = _race(x, masks.mask(kind, batch, length))
    yield speedups("MaskedSoftmax", seconds, best_of=("onnxruntime", "OpenVINO", "PyTorch"))
