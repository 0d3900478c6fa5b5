"""Nodes that onnxruntime's optimiser fused. The oracle is the original on onnxruntime's kernels."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import opwright
from tests.support import assert_same, cli, op_types, run_stock, run_with_kernels
from tests.verification.models import F32, model, normal

WIDTH = 128
SHAPES = dict.fromkeys(("wq", "wk", "wv", "wo", "w1", "w2"), (WIDTH, WIDTH))
SHAPES |= {"wqkv": (WIDTH, 3 * WIDTH), "bqkv": (3 * WIDTH,), "words": (50, WIDTH)}
SHAPES |= {"places": (600, WIDTH)} | dict.fromkeys(("bo", "b1", "b2", "scale", "shift"), (WIDTH,))
WEIGHTS = {
    name: normal(*shape, seed=seed) / F32(10 if name[0] == "w" else 1)
    for seed, (name, shape) in enumerate(SHAPES.items())
}
MS, OPTIONS = "com.microsoft", "num_heads = 4, mask_filter_value = -3.4028235e38"
ATTENTIONS = {
    "lengths": f"a = {MS}.Attention<{OPTIONS}>(x, wqkv, bqkv, lengths)",
    "mask": f"a = {MS}.Attention<{OPTIONS}>(x, wqkv, bqkv, mask)",
    "causal": f"a = {MS}.Attention<{OPTIONS}, unidirectional = 1>(x, wqkv, bqkv)",
    "separate": f"""q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        a = {MS}.MultiHeadAttention<{OPTIONS}>(q, k, v, bqkv, mask)""",
}
LAYER = {"LinearLayer": 6, "MaskedAttention": 1, "Norm": 2}
MASKS = {
    "right": np.array([[19], [9], [1]]) > np.arange(19),
    "left": np.array([[0], [9], [18]]) <= np.arange(19),
}


def graph(text, opset=17, dtype=F32):
    used = {name: array.astype(dtype) for name, array in WEIGHTS.items() if name in text}
    return model(text, opset, **used)


def encoder(attention, gelu="BiasGelu", opset=17):
    """Its first norm gives its sum too, as in a model that normalises before each block."""
    return graph(
        f"""g (int32[B, L] ids, int32[B, L] mask) => (float[B, L, {WIDTH}] y) {{
        x, lengths = {MS}.EmbedLayerNormalization(ids, , words, places, , scale, shift, mask)
        {attention}  o = MatMul(a, wo)
        n, , , total = {MS}.SkipLayerNormalization(o, x, scale, shift, bo)
        h = MatMul(n, w1)  e = {MS}.{gelu}(h, b1)  d = MatMul(e, w2)
        y = {MS}.SkipLayerNormalization(d, total, scale, shift, b2) }}""",
        opset,
    )


def tokens(mask):
    ids = np.random.default_rng(0).integers(50, size=mask.shape, dtype=np.int32)
    return {"ids": ids, "mask": mask.astype(np.int32)}


def assert_as_before(result, original, feeds, tolerance=2e-4):
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), run_stock(original, feeds), tolerance)


@pytest.mark.parametrize(
    ("attention", "gelu", "opset"),
    [
        ("lengths", "BiasGelu", 11),
        ("mask", "FastGelu", 17),
        ("causal", "BiasGelu", 20),
        ("separate", "BiasGelu", 17),
    ],
)
def test_a_layer_is_the_same_few_kernels(attention, gelu, opset):
    original = encoder(ATTENTIONS[attention], gelu, opset)
    result = opwright.rewrite(original, fuse=True, verify=False)
    ops = Counter(op_types(result))
    assert {name: ops[name] for name in LAYER} == LAYER
    assert not ops.keys() & {"Add", "MatMul", "Transpose", "SkipLayerNormalization", gelu}
    assert result.report.opset == opset
    for mask in MASKS.values():
        assert_as_before(result, original, tokens(mask))


@pytest.mark.parametrize("attention", ["lengths", "mask"])
def test_only_rows_that_the_caller_masked_become_zeros(attention):
    """Given lengths, the model hides the last tokens even of a sequence padded on the left."""
    original = encoder(ATTENTIONS[attention])
    result = opwright.rewrite(original, fuse=True, ignore_padding=True)
    for side, mask in MASKS.items():
        (y,), (expected,) = (
            run_with_kernels(result, tokens(mask)),
            run_stock(original, tokens(mask)),
        )
        assert_same([y[mask]], [expected[mask]], 2e-4)
        assert side == "left" or not y[~mask].any()


def test_a_file_that_a_session_saved(tmp_path):
    """At this opset, the LayerNormalization that it writes is onnxruntime's own."""
    heads = "".join(
        f"""p{x} = MatMul(n, w{x})  s{x} = Reshape(p{x}, split)
        {x} = Transpose<perm = {order}>(s{x}) """
        for x, order in zip("qkv", ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    original = graph(
        f"""g (float[B, L, {WIDTH}] x) => (float[B, L, {WIDTH}] y)
        <int64[4] split = {{0, 0, 4, 32}}, int64[3] merged = {{0, 0, -1}}, float two = {{2}}> {{
        u = ReduceMean<axes = [-1]>(x)  c = Sub(x, u)  c2 = Pow(c, two)
        m = ReduceMean<axes = [-1]>(c2)  e = Add(m, two)  r = Sqrt(e)  z = Div(c, r)
        zs = Mul(z, scale)  n = Add(zs, shift)  {heads}
        s = MatMul(q, k)  l = Div(s, two)  p = Softmax<axis = 3>(l)  a = MatMul(p, v)
        t = Transpose<perm = [0, 2, 1, 3]>(a)  y = Reshape(t, merged) }}""",
        11,
    )
    options, path = onnxruntime.SessionOptions(), tmp_path / "saved.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(original.SerializeToString(), options)
    assert {"FusedMatMul", "LayerNormalization"} <= set(op_types(path))
    result = opwright.rewrite(path, fuse=True, verify=False)
    assert op_types(result) == ["Norm", *["LinearLayer"] * 3, "MaskedAttention"]
    assert_as_before(result, original, {"x": normal(2, 19, WIDTH)})


@pytest.mark.parametrize(
    "nodes",
    [
        f"y = {MS}.FusedMatMul<alpha = 0.3, transB = 1>(x, w1)",
        f'y = {MS}.FusedGemm<activation = "Relu">(x, w1, b1)',
    ],
)
def test_products_with_weights(nodes):
    original = graph(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ {nodes} }}")
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert op_types(result) == ["LinearLayer"]
    assert_as_before(result, original, {"x": normal(9, WIDTH)})


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"y, z = {MS}.Attention<num_heads = 4>(x, wqkv, bqkv)", "it has a cache"),
        (f"y, , , z = {MS}.SkipLayerNormalization(x, x, scale, shift)", "no Linear before it"),
        (f"y = {MS}.BiasGelu(x, b1)  z = {MS}.FusedMatMul<transB = 1>(x, x)", None),
    ],
)
def test_what_would_not_gain_stays(nodes, reason):
    original = graph(f"g (float[B, L, {WIDTH}] x) => (y, z) {{ {nodes} }}")
    report = opwright.rewrite(original, fuse=True, verify=False).report
    assert report.changes == []
    assert [reason in each.reason for each in report.declined] == [True] * bool(reason)


def test_the_command_says_what_stood_in_the_way(tmp_path):
    nodes = "".join(f"{y}, {y}s = {MS}.Attention<num_heads = 4>(x, wqkv, bqkv) " for y in "yz")
    text = f"g (float[B, L, {WIDTH}] x) => (y, ys, z, zs) {{ {nodes} }}"
    onnx.save(graph(text), tmp_path / "model.onnx")
    done = cli("rewrite", "model.onnx", "-o", "out.onnx", "--fuse", "--no-verify", cwd=tmp_path)
    printed = " ".join(done.stdout.split())
    assert printed.startswith("Nothing was fused. open-attention left")
    assert "and 1 more: it has a cache" in printed


def test_float16_attention():
    text = f"""g (float16[B, L, {WIDTH}] x, int32[B, L] mask) => (float16[B, L, {WIDTH}] a) {{
        {ATTENTIONS["mask"]} }}"""
    original = graph(text, dtype=np.float16)
    result = opwright.rewrite(original, fuse=True, verify=False)
    ops = Counter(op_types(result))
    assert (ops["LinearLayer"], ops["MaskedAttention"], ops["Transpose"]) == (3, 1, 0)
    feeds = {"x": normal(3, 19, WIDTH).astype(np.float16), "mask": MASKS["right"].astype(np.int32)}
    assert_as_before(result, original, feeds, 4e-3)


@pytest.mark.parametrize("gelu", ["BiasGelu", "FastGelu"])
def test_a_float16_gelu_with_its_bias(gelu):
    text = f"""g (float16[N, {WIDTH}] x) => (float16[N, {WIDTH}] y) {{
        h = MatMul(x, w1)  y = {MS}.{gelu}(h, b1) }}"""
    original = graph(text, 11, np.float16)
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert op_types(result) == ["Cast", "LinearLayer", "Cast"]
    assert_as_before(result, original, {"x": normal(9, WIDTH).astype(np.float16)}, 4e-3)
