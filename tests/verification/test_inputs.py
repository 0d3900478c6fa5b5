"""Generated inputs must be valid, and must reach the places where a defect can hide."""

import numpy as np
import onnx
import pytest

import opwright
from tests.support import cli
from tests.verification.models import F32, model, normal


def assert_told_apart(original, broken):
    outcome = opwright.verify(original, original)
    assert outcome, outcome.detail
    assert opwright.verify(original, broken).status == "mismatch"
    return outcome.input_shapes


@pytest.mark.parametrize(("patch", "side", "extra"), [(16, 224, 1), (14, 336, 5), (32, 96, 0)])
def test_an_image_gets_the_size_of_its_position_table(patch, side, extra):
    text = f"""g (float[B, C, H, W] x) => (float[B, 4, ?] y) {{
        c = Conv<strides = [{patch}, {patch}]>(x, K)  r = Reshape(c, s)  t = Pad(r, pads)
        y = Add(t, P) }}"""
    fixed = {"K": normal(4, 3, patch, patch), "s": [0, 4, -1], "pads": [0, 0, extra, 0, 0, 0]}
    tables = (normal(4, (side // patch) ** 2 + extra, seed=seed) for seed in (0, 1))
    shapes = assert_told_apart(*(model(text, P=table, **fixed) for table in tables))
    assert {(each["x"][1], *(size // patch for size in each["x"][2:])) for each in shapes} == {
        (3, side // patch, side // patch)
    }


def test_a_spectrogram_gets_its_bands_and_its_frames():
    text = """g (float[B, M, T] x) => (float[B, 700, 4] y) {
        c = Conv<strides = [2], pads = [1, 1]>(x, K)  t = Transpose<perm = [0, 2, 1]>(c)
        y = Add(t, P) }"""
    models = (model(text, K=normal(4, 128, 3), P=normal(700, 4, seed=seed)) for seed in (0, 1))
    assert {tuple(each["x"][1:]) for each in assert_told_apart(*models)} == {(128, 1400)}


def test_a_waveform_is_long_enough_for_its_strides():
    steps = " ".join(f"h{i + 1} = Conv<strides = [6]>(h{i}, K)" for i in range(4))
    text = f"g (float[B, 1, N] h0) => (float[B, 1, ?] h4) {{ {steps} }}"
    shapes = assert_told_apart(*(model(text, K=normal(1, 1, 9, seed=seed)) for seed in (0, 1)))
    assert min(each["h0"][2] for each in shapes) > 6**4


POSITIONS = {
    "slice": "n = Shape<start = 1>(ids)  p = Slice(P, zero, n)",
    "range": """s = Shape<start = 1>(ids)  n = Squeeze(s)  r = Range(nought, n, unit)
        p = Gather(P, r)""",
    "offset": """ones = ConstantOfShape<value = int64[1] {1}>(whole)  c = CumSum(ones, unit)
        r = Add(c, unit)  p = Gather(P, r)""",
}


@pytest.mark.parametrize("axes", [("B, L", "B, L"), ("s72, s70", "s43, s53")])
@pytest.mark.parametrize("positions", POSITIONS)
def test_the_last_row_of_a_position_table_is_reached(axes, positions):
    text = f"""g (int64[{axes[0]}] ids, int64[{axes[1]}] mask) => (float[?, ?, 4] y) {{
        whole = Shape(ids)  {POSITIONS[positions]}  e = Gather(E, ids)  h = Add(e, p)
        m = Reshape(mask, whole)  u = Unsqueeze(m, two)  f = Cast<to = 1>(u)  y = Mul(h, f) }}"""
    table = normal(514, 4)
    broken = np.concatenate([table[:-1], table[:1]])
    fixed = {"E": normal(50, 4), "zero": [0], "two": [2], "nought": 0, "unit": 1}
    assert_told_apart(*(model(text, P=each, **fixed) for each in (table, broken)))


@pytest.mark.parametrize(
    ("lengths", "nodes"),
    [
        ("int32[B] last, int32 total", ""),
        (
            "int64[B, T] attention_mask",
            """sum = ReduceSum<keepdims = 0>(attention_mask, one)  less = Sub(sum, one)
            last = Cast<to = 6>(less)  shape = Shape<start = 1>(attention_mask)
            size = Squeeze(shape)  total = Cast<to = 6>(size)""",
        ),
    ],
    ids=["lengths", "mask"],
)
def test_a_decoder_runs_with_a_cache_that_is_not_empty(lengths, nodes):
    def decoder(past):
        return model(
            f"""g (float[B, L, 64] x, float[B, 2, P, D] k, float[B, 2, P, D] v, {lengths})
                => (float[B, L, 32] y) {{ {nodes}
                y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                    x, "", "", {past}, last, total) }}""",
            one=[1],
        )

    assert_told_apart(decoder("k, v"), decoder("v, k"))


@pytest.mark.parametrize(("kind", "dtype"), [("float", F32), ("float16", np.float16)])
def test_large_magnitudes_are_tried(kind, dtype):
    head = f"g ({kind}[B, 8] x) => ({kind}[B, 8] y)"
    clipped = model(f"{head} {{ c = Min(x, limit)  y = Relu(c) }}", limit=dtype(12))
    assert_told_apart(model(f"{head} {{ y = Relu(x) }}"), clipped)


def test_a_scale_of_the_output_is_never_made_large():
    text = """g (float[1, 1, 4, 4] x, float[1] k) => (float[1, 1, ?, ?] y) {
        a = Abs(k)  b = Add(a, one)  s = Concat<axis = 0>(one, one, b, b)  r = Resize(x, "", s)
        y = Mul(r, k) }"""
    original = model(text, one=F32([1]))
    capped = model(text.replace("a = Abs(k)", "c = Abs(k) a = Min(c, m)"), one=F32([1]), m=F32(9))
    assert opwright.verify(original, capped)


@pytest.mark.parametrize(
    "body",
    [
        "l = Log(x)  z = MatMul(l, W)",
        "l = Acosh(x)  z = MatMul(l, W)",
        "c = Greater(x, limit)  f = Reshape(c, flat)  z = Compress(x, f)",
    ],
)
def test_better_inputs_are_sought_while_outputs_are_nan_or_empty(body):
    text = f"g (float[B, 16] x) => (float[] y) {{ {body}  y = Mul(z, k) }}"
    fixed = {"W": normal(16, 16), "limit": F32(600), "flat": [-1]}
    assert_told_apart(*(model(text, k=F32(k), **fixed) for k in (1, -7)))


def test_one_changed_word_of_a_vocabulary_is_looked_up():
    text = "g (int64[B, L] ids) => (float[B, L, 2] y) { y = Gather(E, ids) }"
    table = normal(200_000, 2)
    broken = table.copy()
    broken[123_456] = 0
    assert_told_apart(model(text, E=table), model(text, E=broken))


def test_an_input_with_a_default_is_given_another_value():
    head = "g (float[N] x, float k) => (float[N] y)"
    assert_told_apart(
        model(f"{head} {{ y = Mul(x, k) }}", k=F32(2)),
        model(f"{head} {{ y = Add(x, x) }}", k=F32(2)),
    )


NEVER_RUNS = """g (int64[n] x) => (float[?] y) <float[2] table = {1, 2}, int64 base = {70000}> {
    at = Sub(x, base)  y = Gather(table, at) }"""
ALWAYS_NAN = "g (float[n] x) => (float[n] y) { zero = Sub(x, x)  y = Div(zero, zero) }"


@pytest.mark.parametrize(
    ("text", "cause"), [(NEVER_RUNS, "out of data bounds"), (ALWAYS_NAN, "empty or NaN")]
)
def test_nothing_is_written_when_nothing_could_be_compared(text, cause, tmp_path):
    assert opwright.verify(model(text), model(text)).status == "unverified"
    onnx.save(model(text), tmp_path / "in.onnx")
    refusal = cli("rewrite", "in.onnx", "-o", "out.onnx", cwd=tmp_path)
    assert refusal.returncode == 1
    for words in (cause, "--inputs", "--shape x=", "--no-verify"):
        assert words in " ".join(refusal.stderr.split())
    assert not (tmp_path / "out.onnx").exists()
    assert cli("rewrite", "in.onnx", "-o", "out.onnx", "--no-verify", cwd=tmp_path).returncode == 0


def test_given_inputs_serve_where_generated_ones_do_not():
    with pytest.raises(opwright.UnverifiedError):
        opwright.rewrite(model(NEVER_RUNS))
    assert opwright.rewrite(model(NEVER_RUNS), inputs={"x": np.array([70001])}).report.verification
