"""Masks at the ends of a dtype's range, and empty sequences. The oracle is stock onnxruntime."""

import numpy as np
import pytest

import opwright
from tests.support import assert_same, op_types, parse, run_stock, run_with_kernels

DTYPES = {"float": np.float32, "float16": np.float16}
CONSTANTS = """float zero = {0}, float one = {1}, float lowest = {-3.4028235e38},
    float ninf = {-inf}, int64[1] first = {0}, int64[1] second = {1}"""
PRODUCT = "k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, k)"


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(0).integers(-16, 17, shape) / 8).astype(dtype)


def rewritten_alike(model, feeds, tolerance=1e-5, **options):
    result = opwright.rewrite(model, verify=False, **(options or {"fuse": True}))
    expected = run_stock(model, feeds)
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), expected, tolerance)
    return result


def mask_rows(dtype):
    low = np.finfo(dtype).min
    above = np.nextafter(low, dtype(0))
    rows = [[low, 0, 0, 0], [low] * 4, [low, -np.inf, low, -np.inf], [low, above, low, low]]
    return np.array(rows, dtype)


@pytest.mark.parametrize("options", [{"fuse": True}, {"opset": 17}], ids=str)
@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_gives_zeros_where_the_mask_is_all_lowest(dtype, causal, opset, options):
    text = f"""g ({dtype}[b, 2, n, 8] x, {dtype}[n, n] m) => ({dtype}[b, 2, n, 8] y)
        {{ y = Attention<is_causal = {causal}>(x, x, x, m) }}"""
    feeds = {"x": noise(1, 2, 4, 8, dtype=DTYPES[dtype]), "m": mask_rows(DTYPES[dtype])}
    result = rewritten_alike(parse(text, opset), feeds, 4e-3, **options)
    assert "Attention" not in op_types(result)


@pytest.mark.parametrize("options", [{"fuse": True}, {"opset": 17}], ids=str)
@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("sides", ["zero, lowest", "lowest, zero"])
def test_attention_with_a_mask_made_from_a_boolean_one(sides, causal, opset, options):
    text = f"""g (float[b, 2, n, 8] x, bool[n, n] keep) => (float[b, 2, n, 8] y) <{CONSTANTS}>
        {{ m = Where(keep, {sides})  y = Attention<is_causal = {causal}>(x, x, x, m) }}"""
    feeds = {"x": noise(1, 2, 4, 8), "keep": np.arange(4) < np.array([[0], [4], [0], [2]])}
    rewritten_alike(parse(text, opset), feeds, **options)


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("shape", [(1, 2, 4, 8), (1, 4, 16)])
def test_attention_that_puts_out_its_scores(shape, mode):
    heads = ", q_num_heads = 2, kv_num_heads = 2" * (len(shape) == 3)
    text = f"""g (float{list(shape)} x, float[4, 4] m) => (float{list(shape)} y,
        float[1, 2, 4, 4] w) {{ y, , , w = Attention<qk_matmul_output_mode = {mode}{heads}>
        (x, x, x, m) }}"""
    rewritten_alike(parse(text, 23), {"x": noise(*shape), "m": mask_rows(np.float32)}, opset=18)


WIDE = "w = Where(hide, lowest, zero)  h = Cast<to = 10>(w)"
TWICE = "c = Cast<to = 10>(hide)  o = Mul(c, low)  h = Add(o, o)"
BEYOND_FLOAT16 = {
    "a narrowed mask": f"{WIDE}  l = Add(s, h)",
    "a narrowed mask that is rounded on the way": f"{WIDE}  u = Transpose(h)  l = Add(s, u)",
    "a narrowed constant": """h = Cast<to = 10>(lowest)  z = Cast<to = 10>(zero)
        o = Where(hide, h, z)  l = Add(s, o)""",
    "a sum of masks": f"{TWICE}  l = Add(s, h)",
    "a moved sum of masks": f"{TWICE}  u = Unsqueeze(h, first)  l = Add(s, u)",
    "a sum that is filled": f"{TWICE}  n = Not(hide)  f = Where(n, low, h)  l = Add(s, f)",
    "large scores": "a = Mul(s, low)  b = Abs(a)  l = Where(hide, low, b)",
}


@pytest.mark.parametrize("ending", ["y = Softmax(l)", "p = Softmax(l)  y = MatMul(p, x)"])
@pytest.mark.parametrize("spelling", BEYOND_FLOAT16)
def test_float16_values_overflow_only_where_they_did(spelling, ending):
    text = f"""g (float16[b, n, 4] x, bool[n, n] hide, float16 low) => (float16[b, n, ?] y)
        <{CONSTANTS}> {{ {PRODUCT}  {BEYOND_FLOAT16[spelling]}  {ending} }}"""
    hide = np.arange(4) < np.array([[4], [0], [1], [2]])
    feeds = {"x": noise(2, 4, 4, dtype=np.float16), "hide": hide, "low": np.array(-65504, "f2")}
    result = rewritten_alike(parse(text), feeds, 2e-2)
    assert "Softmax" not in op_types(result)


def test_a_float16_query_beyond_the_range():
    text = """g (float16[b, n, 4] x, float16[4, 4] w) => (float16[b, n, 4] y) { q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x) }"""
    feeds = {"x": noise(2, 4, 4, dtype=np.float16), "w": np.eye(4, dtype=np.float16) * 60000}
    assert "MaskedAttention" in op_types(rewritten_alike(parse(text), feeds, 4e-3))


TERMS = {
    "given": "{} = Identity(given)",
    "from numbers": "n = Sub(one, numbers)  {} = Mul(n, lowest)",
    "from flags": "{} = Where(flags, lowest, zero)",
    "from other flags": "f = Not(flags)  c = Cast<to = 1>(f)  {} = Mul(c, lowest)",
    "infinite": "{} = Where(flags, ninf, zero)",
}


@pytest.mark.parametrize(
    ("inner", "outer", "fuses"),
    [
        ("given", "from numbers", False),
        ("from flags", "from numbers", False),
        ("from numbers", "from flags", False),
        ("from flags", "from other flags", True),
        ("from numbers", "infinite", True),
    ],
)
def test_two_masks_are_summed_only_if_they_cannot_cancel(inner, outer, fuses):
    text = f"""g (float[b, t, 8] x, float[t, t] given, float[t] numbers, bool[t, t] flags)
        => (float[b, t, 8] y) <{CONSTANTS}> {{ {TERMS[inner].format("i")}
        {TERMS[outer].format("o")}  {PRODUCT}  a = Add(s, i)  l = Add(a, o)  p = Softmax(l)
        y = MatMul(p, x) }}"""
    flags = ~np.tri(3, dtype=bool)
    feeds = {"x": noise(1, 3, 8), "numbers": np.float32([1, 1, 2]), "flags": flags}
    feeds["given"] = flags * np.finfo(np.float32).min
    assert ("MaskedAttention" in op_types(rewritten_alike(parse(text), feeds))) == fuses


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Slice(h, first, second, second)",
        "c = Cast<to = 1>(mask)  u = Unsqueeze(c, third)  y = Mul(h, u)",
    ],
)
def test_packing_at_length_zero(ending, opset):
    text = f"""g (float[b, n, 8] x, bool[b, n] mask) => (float[b, ?, 8] y)
        <{CONSTANTS}, int64[1] third = {{2}}> {{ {PRODUCT}  m = Unsqueeze(mask, second)
        l = Where(m, s, lowest)  p = Softmax(l)  a = MatMul(p, x)  h = Add(a, x)  {ending} }}"""
    for shape in ((2, 0), (1, 0), (0, 0), (0, 3), (2, 3)):
        feeds = {"x": noise(*shape, 8), "mask": noise(*shape) > 0}
        result = rewritten_alike(parse(text, opset), feeds)
        assert "skip-padded-rows" in [change.rule for change in result.report.changes]
