"""Weights of 4 and 8 bits. The oracle is onnxruntime's own MatMulNBits, with constant weights."""

import itertools
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import opwright
from opwright.ops.machine.machines import host
from tests.rewrites.fuse.low_bit_models import Weights
from tests.support import ROOT, assert_same, op_types, run_stock, run_with_kernels


def fused(model, **options):
    return opwright.rewrite(model, fuse=True, **{"verify": False, **options})


def reasons(result):
    return " ".join(each.reason for each in result.report.declined)


def single(w, depth, columns, bias=False):
    product = w.product("x", depth, columns, bias)
    return w.model(f"g (T[n,{depth}] x) => (T[n,{columns}] y) {{ y = {product} }}")


def assert_runs_alike(result, model, feeds, tolerance=2e-5):
    expected = run_stock(model, feeds)
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), expected, tolerance)


# Each choice of present inputs is a kernel to compile, so most of them are slow.
FORMATS = [
    pytest.param(*each, marks=[pytest.mark.slow] * bool(each[3]))
    for each in itertools.product((4, 8), (16, 32, 128, 512), (0, 4), (None, "packed", "float"))
    if (each[0], each[3]) != (8, "float")  # which onnxruntime refuses
]


@pytest.mark.parametrize(("bits", "block", "level", "zeros"), FORMATS)
def test_each_format_gives_what_onnxruntime_gives(bits, block, level, zeros):
    for depth, columns, heights in ((7, 1, (1, 9)), (600, 83, (0, 1, 4, 5)), (1024, 400, (1, 13))):
        w = Weights(bits, block, level, zeros)
        model = single(w, depth, columns)
        result = fused(model)
        assert op_types(result) == ["LowBitLinear"]
        for rows in heights:
            assert_runs_alike(result, model, {"x": w.normal(rows, depth)})


@pytest.mark.parametrize("level", [0, 4])
def test_a_long_prompt(level):
    w = Weights(level=level)
    model = single(w, 96, 1500)
    assert_runs_alike(fused(model), model, {"x": w.normal(801, 96)})


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("rows", [4, 8])
def test_an_odd_row_keeps_to_itself(level, rows):
    w = Weights(level=level)
    model, x = single(w, 80, 20), w.normal(rows, 80)
    x[0], x[1, 70], x[2] = 0, np.nan, 1e-39
    (actual,), (expected,) = run_with_kernels(fused(model), {"x": x}), run_stock(model, {"x": x})
    expected[1], expected[2] = np.nan, 0
    assert_same([actual], [expected], 2e-5)


def block_of_a_decoder(w):
    skip_norm = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>"
    return w.model(f"""g (T[b,n,64] x) => (T[b,n,50] y, T[b,n,32] k, T[b,n,32] v) {{
        a = SimplifiedLayerNormalization<epsilon = 1e-6, axis = -1>(x, {w.vector(64)})
        q0 = {w.product("a", 64, 64)}  q = Add(q0, {w.vector(64)})
        k = {w.product("a", 64, 32)}
        v = {w.product("a", 64, 32, bias=True)}
        o = {w.product("q", 64, 64)}
        h, "", "", sum = {skip_norm}(x, o, {w.vector(64)})
        gate = {w.product("h", 64, 100)}  up = {w.product("h", 64, 100)}
        s = Sigmoid(gate)  silu = Mul(gate, s)  both = Mul(silu, up)
        down = {w.product("both", 100, 64)}
        last = {skip_norm}(sum, down, {w.vector(64)})
        y = {w.product("last", 64, 50)}
    }}""")


@pytest.mark.slow
@pytest.mark.parametrize(
    "w",
    [Weights(), Weights(8, 16, 0, "packed"), *(Weights(level=n, dtype=np.float16) for n in (0, 4))],
)
def test_a_decoder_block_takes_in_its_norms_gate_and_residuals(w):
    model = block_of_a_decoder(w)
    result = fused(model, verify=True)
    first_norm = ["SimplifiedLayerNormalization"] * (w.dtype == np.float16)  # of a float16 input
    ops = [each for each in op_types(result) if each != "Cast"]
    assert sorted(ops) == ["LowBitLinear"] * 5 + first_norm + ["Split"]
    assert result.report.verification.status == "verified"
    proto = result.to_proto()
    if not first_norm:  # which ONNX does not know, in the original either
        onnx.checker.check_model(proto)
    assert sum(len(each.raw_data) for each in proto.graph.initializer) <= 32 * 4 + sum(
        each.nbytes for each in w.tensors.values()
    )
    assert op_types(fused(proto)) == op_types(result)


def test_a_fused_block_runs_on_stock_and_can_be_lowered_for_other_targets():
    w = Weights(level=0)
    model = block_of_a_decoder(w)
    result = fused(model)
    assert sorted(op_types(result)) == ["LowBitLinear"] * 5 + ["Split"]
    portable = opwright.rewrite(result.model, verify=False).to_proto()
    assert not any(node.domain for node in portable.graph.node)
    feeds = {"x": w.normal(2, 3, 64)}
    for each in (result, portable):
        assert_same(run_stock(each, feeds), run_stock(model, feeds), 1e-4)


def test_queries_keys_and_values_reach_attention_as_one():
    w, cache = Weights(level=0), "T[1,2,{},16]"
    model = w.model(f"""g (T[1,n,64] x, {cache.format("p")} old, int32[1] last, int32 total)
        => (T[1,n,64] y, {cache.format("t")} keys, {cache.format("t")} values) {{
        q = {w.product("x", 64, 64)}  k = {w.product("x", 64, 32)}  v = {w.product("x", 64, 32)}
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            q, k, v, old, old, last, total) }}""")
    result = fused(model)
    assert op_types(result) == ["LowBitLinear", "CachedAttention"]
    feeds = {"x": w.normal(1, 1, 64), "old": w.normal(1, 2, 3, 16)}
    feeds |= {"last": np.int32([3]), "total": np.array(4, np.int32)}
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 1e-5)


@pytest.mark.parametrize(
    ("tail", "left"),
    [
        ("y = Add(p, row)", ["Add"]),  # broadcast, and so no residual
        ("y = Add(p, p)", ["Add"]),
        ("y = Mul(p, p)", ["Mul"]),
        ("r = Relu(p)  y = Mul(r, p)", ["Relu", "Mul"]),
        ("r = Relu(x)  o = OTHER  y = Mul(p, o)", ["Relu", "LowBitLinear", "Mul"]),
    ],
)
def test_near_misses_stay_outside(tail, left):
    w = Weights(level=0)
    body = f"p = {w.product('x', 32, 8)}  {tail.replace('OTHER', w.product('r', 32, 8))}"
    model = w.model(f"g (T[n,32] x, T[1,8] row) => (T[n,8] y) {{ {body} }}")
    result = fused(model)
    assert sorted(op_types(result)) == sorted(["LowBitLinear", *left])
    assert_runs_alike(result, model, {"x": w.normal(3, 32), "row": w.normal(1, 8)})


def test_a_norm_that_others_read_stays_a_node():
    w = Weights()
    model = w.model(f"""g (T[n,32] x) => (T[n,8] y, T[n,32] a) {{
        a = SimplifiedLayerNormalization(x, {w.vector(32)})  y = {w.product("a", 32, 8)} }}""")
    assert op_types(fused(model)) == ["Norm", "LowBitLinear"]


def test_weights_that_a_table_shares_are_stored_once_in_the_tables_shape():
    w = Weights()
    head = w.product("x", 64, 40)
    model = w.model(f"""g (int64[n] ids) => (T[n,40] y) <int64[2] shape = {{40, 32}}> {{
        table = Reshape(w0, shape)
        x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, w1)
        y = {head} }}""")
    result = fused(model)
    assert op_types(result) == ["GatherBlockQuantized", "LowBitLinear"]
    assert sorted(list(each.dims) for each in result.to_proto().graph.initializer) == [
        [40, 2],
        [40, 32],
    ]
    assert_runs_alike(result, model, {"ids": np.int64([3, 39])})


def test_two_bits_stay_on_onnxruntimes_kernel():
    result = fused(single(Weights(bits=2), 64, 8))
    assert op_types(result) == ["MatMulNBits"]
    assert "bits must be 4 or 8" in reasons(result)


UNSIGNED = [pytest.param(each, marks=pytest.mark.slow) for each in (ml_dtypes.uint4, np.uint8)]


def dequantizing(w, dtype, block, has_zeros, is_transposed=False):
    limits, blocks = ml_dtypes.iinfo(dtype), -(-200 // block)

    def integers(*shape):
        return w.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    arrays = [integers(200, 40), w.normal(blocks, 40, scale=0.1 / limits.max), integers(blocks, 40)]
    inputs = [w.add(each.T if is_transposed else each) for each in arrays[: 2 + has_zeros]]
    return w.model(f"""g (T[n,200] x) => (T[n,40] y) {{
        d = DequantizeLinear<axis = {int(is_transposed)}, block_size = {block}>({", ".join(inputs)})
        {"t = Transpose(d)  y = MatMul(x, t)" if is_transposed else "y = MatMul(x, d)"} }}""")


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8, *UNSIGNED])
@pytest.mark.parametrize("has_zeros", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("block", "is_transposed"), [(32, False), (64, True), (48, False)])
def test_the_dequantize_linear_spelling(dtype, has_zeros, block, is_transposed):
    w = Weights()
    model = dequantizing(w, dtype, block, has_zeros, is_transposed)
    result = fused(model)
    assert op_types(result) == ["LowBitLinear"]
    assert bool(result.report.warnings) == (block == 48)
    assert_runs_alike(result, model, {"x": w.normal(6, 200)})


def test_blocks_that_matmul_nbits_lacks_stay_as_they_are():
    result = fused(dequantizing(Weights(), ml_dtypes.int4, 24, False))
    assert op_types(result) == ["DequantizeLinear", "MatMul"]
    assert "no multiple of 16" in reasons(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"NUMBA_BOUNDSCHECK": "1"},
        {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512bw,+avx2,+fma"},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
        {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
    ],
    ids=["bounds", "avx512", "avx2", "sse2"],
)
@pytest.mark.timeout(1200)
def test_with_bounds_checks_and_on_lesser_cpus(settings):
    if not set(settings.get("NUMBA_CPU_FEATURES", "").split(",")) <= {
        "",
        *host().features.split(","),
    }:
        pytest.skip("this CPU cannot stand in for that one")
    chosen = "each_format or long_prompt or odd_row or LowBitLinear"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "", "-k", chosen]
    command += [__file__, "tests/ops/test_op_check.py"]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | settings
    )
    assert done.returncode == 0, done.stdout[-2000:]
