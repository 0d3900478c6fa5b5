"""Layers with rotary positions, as PyTorch exports them. The oracle is eager PyTorch."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch

import opwright
from tests.support import assert_same, op_types, run_stock, run_with_kernels
from tests.verification.models import model, normal

HEADS, SIZE, LENGTH = 4, 32, 45
WIDTH, LOWEST = HEADS * SIZE, torch.finfo(torch.float32).min
TYPES = {"float": np.float32, "float16": np.float16}
MASKS = {
    "right": np.array([[45], [9], [1], [33]]) > np.arange(LENGTH),
    "left": np.array([[0], [9], [44], [33]]) <= np.arange(LENGTH),
    "holes": np.random.default_rng(0).random((4, LENGTH)) < 0.2,
    "one wholly padded": np.array([[20], [0], [45], [3]]) > np.arange(LENGTH),
}


def halves(x, angles):
    angles, (first, second) = torch.cat((angles, angles), -1), x.chunk(2, -1)
    return x * angles.cos() + torch.cat((-second, first), -1) * angles.sin()


def neighbours(x, angles):
    angles = torch.stack((angles, angles), -1).flatten(-2)
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * angles.cos() + turned * angles.sin()


def by_pair(x, angles):
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def neighbours_by_pair(x, angles):
    first, second, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack((first * cos - second * sin, first * sin + second * cos), -1).flatten(-2)


# Each gives the query, the key and the value as [batch, heads, tokens, size].
PACKINGS = {
    "unbind": lambda x: [
        part.transpose(1, 2) for part in x.view(*x.shape[:2], 3, HEADS, SIZE).unbind(2)
    ],
    "index": lambda x: [
        (y := x.view(*x.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4))[0],
        y[1],
        y[2],
    ],
    "by head": lambda x: x.view(*x.shape[:2], HEADS, 3 * SIZE).transpose(1, 2).chunk(3, -1),
    "chunk": lambda x: [
        part.view(*part.shape[:2], HEADS, SIZE).transpose(1, 2) for part in x.chunk(3, -1)
    ],
}


class Encoder(torch.nn.Module):
    """Each token sees only its neighbours, so that most padded ones see no key at all."""

    def __init__(self, turn, turned, packing, fill):
        super().__init__()
        self.turn, self.turned, self.unpack, self.fill = turn, turned, PACKINGS[packing], fill
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))

    def rotated(self, x, angles):
        if self.turned == SIZE:
            return self.turn(x, angles)
        return torch.cat((self.turn(x[..., : self.turned], angles), x[..., self.turned :]), -1)

    def forward(self, x, mask):
        batch, tokens, _ = x.shape
        places = torch.arange(tokens)
        angles = places[:, None] * torch.linspace(0.01, 1, self.turned // 2)
        hidden = ~mask[:, None, None] | ((places[:, None] - places).abs() > 3)
        for project in self.projections:
            query, key, value = self.unpack(project(x))
            scores = self.rotated(query, angles) @ self.rotated(key, angles).transpose(2, 3)
            mixed = scores.masked_fill(hidden, self.fill).softmax(-1) @ value
            x = mixed.transpose(1, 2).reshape(batch, tokens, WIDTH)
        return x[:, 0]


def fused(folder, turn=halves, turned=SIZE, packing="unbind", fill=LOWEST, opset=17):
    torch.manual_seed(0)
    module, path = Encoder(turn, turned, packing, fill).eval(), folder / "model.onnx"
    example = (torch.randn(2, 7, WIDTH), torch.ones(2, 7, dtype=torch.bool))
    axes = {name: {0: "batch", 1: "tokens"} for name in ("x", "mask")}
    options = {"dynamic_axes": axes, "dynamo": False, "opset_version": opset}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, input_names=list(axes), **options)
    return module, opwright.rewrite(path, fuse=True, verify=False)


@pytest.mark.parametrize(
    ("turn", "turned", "packing", "fill", "opset"),
    [
        (halves, SIZE, "unbind", LOWEST, 17),
        (halves, 8, "by head", -np.inf, 14),
        (neighbours, 12, "index", LOWEST, 17),
        (by_pair, 12, "chunk", LOWEST, 11),
        (neighbours_by_pair, SIZE, "unbind", LOWEST, 20),
    ],
)
def test_a_layer_is_a_few_kernels_and_is_packed(turn, turned, packing, fill, opset, tmp_path):
    module, result = fused(tmp_path, turn, turned, packing, fill, opset)
    ops = Counter(op_types(result))
    assert [ops[name] for name in ("LinearLayer", "Rotary", "MaskedAttention")] == [6, 4, 2]
    assert not ops.keys() & {"MatMul", "Neg", "Split", "Transpose"}
    assert any(change.rule == "skip-padded-rows" for change in result.report.changes)
    x = normal(4, LENGTH, WIDTH)
    for mask in MASKS.values():
        with torch.no_grad():
            expected = module(torch.from_numpy(x), torch.from_numpy(mask)).numpy()
        for run in (run_with_kernels, run_stock):
            assert_same(run(result, {"x": x, "mask": mask}), [expected], 1e-4)


def test_padded_tokens_that_see_no_key_are_skipped_too(tmp_path):
    proto = fused(tmp_path)[1].to_proto()
    turned = [node.output[0] for node in proto.graph.node if node.op_type.startswith("Rotary")]
    proto.graph.output.add(name=turned[0])
    rows = run_with_kernels(proto, {"x": normal(4, LENGTH, WIDTH), "mask": MASKS["right"]})[1]
    assert rows.shape == (1, MASKS["right"].sum(), WIDTH)


def turning(nodes, opset, dtype):
    tables = {name: normal(600, 4, seed=seed) for seed, name in enumerate(("cos", "sin"))}
    text = f"""g ({dtype}[B, L, 3, 16] x, int64[B, L] at) => ({dtype}[B, 3, L, 16] y) {{
        t = Transpose<perm = [0, 2, 1, 3]>(x)  {nodes} }}"""
    return model(text, opset, **{name: x.astype(TYPES[dtype]) for name, x in tables.items()})


@pytest.mark.parametrize(
    ("node", "opset", "dtype"),
    [
        ("RotaryEmbedding<rotary_embedding_dim = 8>(t, cos, sin, at)", 23, "float"),
        (
            "RotaryEmbedding<rotary_embedding_dim = 8, interleaved = 1>(t, cos, sin, at)",
            23,
            "float16",
        ),
        (
            "com.microsoft.RotaryEmbedding<rotary_embedding_dim=8, num_heads=3>(t, at, cos, sin)",
            17,
            "float",
        ),
    ],
)
def test_rotary_embedding(node, opset, dtype):
    original = turning(f"y = {node}", opset, dtype)
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert op_types(result).count("Rotary") == 1
    x = normal(2, 5, 3, 16).astype(TYPES[dtype])
    feeds = {"x": x, "at": np.arange(10).reshape(2, 5) * 7}
    for run in (run_with_kernels, run_stock):
        assert_same(
            run(result, feeds), run_stock(original, feeds), 4 * np.finfo(x.dtype).resolution
        )


def test_other_slices_are_not_taken_for_pairs(tmp_path):
    def shifted(x, angles):
        angles = torch.cat((angles, angles), -1)
        return x * angles.cos() + torch.cat((-x[..., 8:], x[..., :8]), -1) * angles.sin()

    result = fused(tmp_path, shifted)[1]
    assert "Rotary" not in op_types(result)
    assert any("the slices are not known to be" in each.reason for each in result.report.declined)
