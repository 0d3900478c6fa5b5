"""MaskedFill against Where, from 0.1 to 50 million elements, and on a tiny tensor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx.parser

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.models.timing import Contender, duration, race
from opwright.tools.benchmarks import masks
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright, on_torch
from opwright.tools.benchmarks.results import OURS, Table, speedups

# Batch, heads and length.
SIZES = ((1, 6, 131), (2, 12, 203), (4, 12, 383), (4, 12, 1021))


def _model(mask: Array, node: str = "Where(mask, value, x)") -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        fill (float[b, h, q, k] x, bool[{", ".join("?" * mask.ndim)}] mask) => (float[b, h, q, k] y)
        <float value = {{-1e9}}> {{ y = {node} }}""")


def plain_copy(x: Array) -> Callable[[], Any]:
    """On both threads, into memory that is already mapped."""
    return on_torch(lambda target, source: target.copy_(source), np.ones_like(x), x)


def _contenders(x: Array, mask: Array) -> dict[str, Contender]:
    model, feeds = _model(mask), {"x": x, "mask": mask}
    fused = pipeline.rewrite(model, fuse=True, verify=False).to_proto()
    np.testing.assert_array_equal(
        on_opwright(fused, feeds)()[0], np.where(mask, np.float32(-1e9), x)
    )
    return {
        OURS: partial(on_opwright, fused, feeds),
        "onnxruntime": partial(on_onnxruntime, model, feeds),
        "OpenVINO": partial(on_openvino, model, feeds),
        "PyTorch": partial(on_torch, lambda x, mask: x.masked_fill(mask, -1e9), x, mask),
        "plain copy": partial(plain_copy, x),
    }


def tables() -> Iterator[Table]:
    random, seconds = np.random.default_rng(0), {}
    for batch, heads, length in SIZES:
        x = random.standard_normal((batch, heads, length, length), np.float32)
        for kind in (*masks.STRUCTURED, "random"):
            case = f"{batch}x{heads}x{length}x{length}, {kind}"
            seconds[case] = race(_contenders(x, masks.mask(kind, batch, length)))
    yield speedups("MaskedFill", seconds, best_of=("onnxruntime", "OpenVINO", "PyTorch"))

    x, mask = np.ones((1, 1, 4, 4), np.float32), masks.mask("causal", 1, 4)
    tiny = {name: _contenders(x, mask)[name] for name in (OURS, "onnxruntime")}
    tiny["onnxruntime's Neg"] = partial(
        on_onnxruntime, _model(mask, "Neg(x)"), {"x": x, "mask": mask}
    )
    times = race(tiny, rounds=5)
    yield Table("MaskedFill on 16 elements", list(times), [list(map(duration, times.values()))])
