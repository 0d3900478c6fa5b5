"""Decoders that join their cache with Concat, as torch exports them. The oracle is PyTorch."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch

import opwright
from tests.support import assert_same, op_types, parse, run_stock, run_with_kernels

HEADS, KV_HEADS, SIZE, LAYERS = 6, 2, 16, 2
# New tokens, earlier tokens, and each sequence's padding on the left.
STEPS = [(40, 0, [0, 33]), (1, 700, [0, 650, 3]), (4, 9, [2]), (35, 60, [70, 0]), (1, 0, [0])]


def repeated(x):
    batch, heads, tokens, size = x.shape
    copies = x[:, :, None].expand(batch, heads, HEADS // heads, tokens, size)
    return copies.reshape(batch, HEADS, tokens, size)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = torch.nn.ModuleList(
            torch.nn.Linear(HEADS * SIZE, heads * SIZE)
            for heads in (HEADS, KV_HEADS, KV_HEADS) * LAYERS
        )

    def forward(self, x, attention_mask, *pasts):
        places, first = torch.arange(attention_mask.shape[1]), pasts[0].shape[2]
        is_seen = places <= torch.arange(x.shape[1])[:, None] + first
        is_seen = is_seen & attention_mask[:, None, None].bool()
        bias, presents = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min), []
        for layer in range(LAYERS):
            query, *new = (
                linear(x).view(*x.shape[:2], -1, SIZE).transpose(1, 2)
                for linear in self.projections[3 * layer : 3 * layer + 3]
            )
            presents += [torch.cat(pair, 2) for pair in zip(pasts[2 * layer :], new, strict=False)]
            key, value = map(repeated, presents[-2:])
            scores = query @ key.transpose(2, 3) * SIZE**-0.5 + bias[..., : key.shape[2]]
            x = x + (scores.softmax(-1) @ value).transpose(1, 2).reshape(x.shape)
        return x, *presents


def step_feeds(tokens, past, padding):
    random, batch = np.random.default_rng(0), len(padding)
    return {
        "x": random.standard_normal((batch, tokens, HEADS * SIZE), np.float32),
        "attention_mask": (np.arange(past + tokens) >= np.array(padding)[:, None]).astype(np.int64),
    } | {
        f"past{number}": random.standard_normal((batch, KV_HEADS, past, SIZE), np.float32)
        for number in range(2 * LAYERS)
    }


def axes_for(feeds):
    first, mask, *pasts = feeds
    axes = {first: {0: "batch", 1: "tokens"}, mask: {0: "batch", 1: "total"}}
    return axes | {name: {0: "batch", 2: "past"} for name in pasts}


def exported(module, feeds, dynamo):
    arguments, axes = tuple(map(torch.from_numpy, feeds.values())), axes_for(feeds)
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            first, mask, *pasts = axes.values()
            shapes = (first, mask, tuple(pasts))
            options = {"input_names": list(feeds), "dynamic_shapes": shapes, "verbose": False}
            return torch.onnx.export(module, arguments, **options).model_proto
        file = io.BytesIO()
        options = {"input_names": list(feeds), "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(module, arguments, file, dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())


def assert_like_torch(module, fused, feeds):
    with torch.no_grad():
        expected = [each.numpy() for each in module(*map(torch.from_numpy, feeds.values()))]
    assert_same(run_with_kernels(fused, feeds), expected, 1e-4)
    assert_same(run_stock(fused, feeds), expected, 1e-4)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_left_padding_and_repeated_heads(dynamo):
    module = Decoder().eval()
    result = opwright.rewrite(exported(module, step_feeds(3, 5, [0, 1]), dynamo), fuse=True)
    assert result.report.verification.status == "verified"
    fused = result.to_proto()
    assert op_types(fused).count("CachedAttention") == LAYERS
    assert not {"Transpose", "MaskedAttention"} & set(op_types(fused))
    for step in STEPS:
        assert_like_torch(module, fused, step_feeds(*step))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_transformers(family, attention, dynamo):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50,
        hidden_size=HEADS * SIZE,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=SIZE,
        initializer_range=0.1,
        attn_implementation=attention,
    )

    class Wrapper(torch.nn.Module):
        def forward(self, x, mask, *pasts):
            cache = transformers.DynamicCache()
            for layer in range(LAYERS):
                cache.update(pasts[2 * layer], pasts[2 * layer + 1], layer)
            y = self.model(inputs_embeds=x, attention_mask=mask, past_key_values=cache)[0]
            return y, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    module = Wrapper()
    module.model = transformers.AutoModel.from_config(config)
    original = exported(module.eval(), step_feeds(3, 5, [0, 1]), dynamo)
    fused = opwright.rewrite(original, fuse=True).to_proto()
    assert op_types(fused).count("CachedAttention") == LAYERS
    for step in STEPS:
        # Against the export itself, so that the rows of the padding are compared too.
        feeds = step_feeds(*step)
        assert_same(run_with_kernels(fused, feeds), run_stock(original, feeds), 2e-4)
    assert_like_torch(module, fused, step_feeds(1, 700, [0, 650, 3]))


@pytest.mark.parametrize(
    ("query", "tokens", "reason"),
    [
        ("q = Identity(x)", "other", "the shape of its queries"),
        ("m = ReduceMax(k) q = Add(x, m)", "t", "computed from the extended cache"),
    ],
)
def test_near_misses_keep_their_concat(query, tokens, reason):
    model = parse(
        f"""g (float[1,2,{tokens},8] x, float[1,2,t,8] new, float[1,2,p,8] pk, float[1,2,p,8] pv)
            => (float[1,2,?,8] y, float[1,2,?,8] k, float[1,2,?,8] v) {{
            k = Concat<axis = 2>(pk, new)
            v = Concat<axis = 2>(pv, new)
            {query}
            kt = Transpose<perm = [0, 1, 3, 2]>(k)
            s = MatMul(q, kt)
            w = Softmax(s)
            y = MatMul(w, v)
        }}"""
    )
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert {"Concat", "MaskedAttention"} <= set(op_types(result.to_proto()))
    assert any(reason in each.reason for each in result.report.declined)
