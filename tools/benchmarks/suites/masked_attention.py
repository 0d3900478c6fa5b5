"""Attention with 12 heads of size 64. Peers that have a flag for a causal mask get the flag."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.models.timing import Contender, race
from opwright.tools.benchmarks import masks
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright, on_torch
from opwright.tools.benchmarks.results import OURS, Table, speedups

HEADS, SIZE = 12, 64
PEERS = ("onnxruntime", "its Attention", "its MultiHeadAttention", "OpenVINO", "PyTorch")


def _model(feeds: dict[str, Array], body: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    inputs = ", ".join(
        f"{'float' if data.dtype.kind == 'f' else data.dtype}{list(data.shape)} {name}"
        for name, data in feeds.items()
    )
    opset = 23 if " Attention" in body else 20
    text = f"""<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>
        attention ({inputs}) => (float[] y) <float scale = {{0.125}}, float fill = {{-1e9}}>
        {{ {body} }}"""
    return onnx.parser.parse_model(text), feeds


def _primitives(operands: dict[str, Array], mask: Array | None) -> tuple[Any, dict[str, Array]]:
    masking = "Identity(scaled)" if mask is None else "Where(mask, fill, scaled)"
    body = f"""keys = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, keys)
        scaled = Mul(scores, scale)  logits = {masking}  weights = Softmax(logits)
        y = MatMul(weights, v)"""
    return _model(operands | ({} if mask is None else {"mask": mask}), body)


def _standard_op(operands: dict[str, Array], kind: str, mask: Array | None) -> tuple[Any, Any]:
    if mask is None or kind == "causal":
        return _model(operands, f"y = Attention<is_causal = {int(kind == 'causal')}>(q, k, v)")
    length = mask.shape[-1]
    visible = np.broadcast_to(~mask, (*mask.shape[:-2], length, length)).copy()
    return _model(operands | {"mask": visible}, "y = Attention(q, k, v, mask)")


def _microsoft_op(operands: dict[str, Array], kind: str, mask: Array | None) -> tuple[Any, Any]:
    """What onnxruntime's transformer optimiser writes, in the layout that it prefers."""
    batch, _, length, _ = operands["q"].shape
    feeds = operands | {"q": operands["q"].swapaxes(1, 2).reshape(batch, length, -1)}
    extra = ""
    if mask is not None and kind == "padding":
        feeds["mask"], extra = (~mask).reshape(batch, length).astype(np.int32), ', "", mask'
    elif mask is not None and kind != "causal":
        feeds["mask"], extra = mask[None, None] * np.float32(-1e9), ', "", "", mask'
    attributes = f"num_heads = {HEADS}, unidirectional = {int(kind == 'causal')}"
    return _model(feeds, f"y = com.microsoft.MultiHeadAttention<{attributes}>(q, k, v{extra})")


def _pytorch(operands: dict[str, Array], kind: str, mask: Array | None) -> Contender:
    from torch.nn.functional import scaled_dot_product_attention

    if mask is None or kind == "causal":
        attention = partial(scaled_dot_product_attention, is_causal=kind == "causal")
        return partial(on_torch, attention, *operands.values())
    return partial(on_torch, scaled_dot_product_attention, *operands.values(), ~mask)


def _problem(kind: str, batch: int, length: int) -> tuple[dict[str, Array], Array | None]:
    tensors = np.random.default_rng(0).standard_normal((3, batch, HEADS, length, SIZE), np.float32)
    mask = None if kind == "none" else masks.mask(kind, batch, length)
    return dict(zip("qkv", tensors, strict=True)), mask


def contenders(kind: str, batch: int, length: int) -> dict[str, Contender]:
    operands, mask = _problem(kind, batch, length)
    model, feeds = _primitives(operands, mask)
    fused = pipeline.rewrite(model, fuse=True, verify=False).to_proto()
    ours, stock = on_opwright(fused, feeds)(), on_onnxruntime(model, feeds)()
    np.testing.assert_allclose(ours[0], stock[0], atol=1e-5)
    peers = (
        partial(on_onnxruntime, model, feeds),
        partial(on_onnxruntime, *_standard_op(operands, kind, mask)),
        partial(on_onnxruntime, *_microsoft_op(operands, kind, mask)),
        partial(on_openvino, model, feeds),
        _pytorch(operands, kind, mask),
    )
    return {OURS: partial(on_opwright, fused, feeds), **dict(zip(PEERS, peers, strict=True))}


_RUN_ONCE = """import sys, numpy, onnxruntime, opwright
session = getattr(sys.modules[sys.argv[1]], "InferenceSession")(sys.argv[2])
session.run(None, dict(numpy.load(sys.argv[3])))
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))"""


def _peak_memory() -> Table:
    model, feeds = _primitives(*_problem("causal", 1, 4096))
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.onnx") for name in (OURS, "onnxruntime")}
        onnx.save(model, paths["onnxruntime"])
        pipeline.rewrite(model, fuse=True, verify=False).save(paths[OURS])
        np.savez(Path(folder, "inputs.npz"), allow_pickle=False, **feeds)
        commands = [
            [sys.executable, "-c", _RUN_ONCE, name, os.fspath(path), f"{folder}/inputs.npz"]
            for name, path in paths.items()
        ]
        peaks = [int(subprocess.check_output(command, timeout=600)) >> 10 for command in commands]
    title = "Peak memory of a process that runs attention on 4,096 tokens"
    return Table(title, list(paths), [[f"{peak} MB" for peak in peaks]])


def tables() -> Iterator[Table]:
    for title, kinds in (
        ("MaskedAttention", masks.STRUCTURED),
        ("MaskedAttention with nothing to skip", ("none", "random")),
    ):
        seconds = {
            f"{batch}x{length}, {kind}": race(contenders(kind, batch, length), rounds=2)
            for batch, length in masks.BATCHES_AND_LENGTHS
            for kind in kinds
        }
        yield speedups(title, seconds, best_of=PEERS)
    yield _peak_memory()
