"""Work that moves from every run to the weights. The oracle is the original on onnxruntime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwright
from tests.support import assert_same, kernels_that_ran, op_types, run_stock, run_with_kernels
from tests.verification.models import F32, model, normal

WIDTH = 128
WEIGHTS = {"w": normal(WIDTH, WIDTH) / F32(10), "b": normal(WIDTH)}
TABLE = normal(1, 64, 9, 7)


def assert_as_before(result, original, feeds):
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), run_stock(original, feeds), 2e-5)


def after_a_product(nodes, outputs="y", **weights):
    head = f"g (float[B, L, {WIDTH}] x) => ({outputs})"
    return model(f"{head} {{ p = MatMul(x, w)  h = Add(b, p)  {nodes} }}", **WEIGHTS, **weights)


@pytest.mark.parametrize("scale", [normal(WIDTH, seed=1), normal(1, 1, WIDTH), F32(0.125)])
def test_a_scale_goes_into_the_weights(scale):
    original = after_a_product("s = Mul(scale, h)  y = Add(s, x)", scale=scale)
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert op_types(result) == ["LinearLayer"]
    assert_as_before(result, original, {"x": normal(2, 5, WIDTH)})


@pytest.mark.parametrize(
    ("scale", "outputs"),
    [(normal(5, 1), "y"), (normal(1, 1, 1, WIDTH), "y"), (F32(np.inf), "y"), (F32(2), "y, h")],
)
def test_other_scales_stay(scale, outputs):
    original = after_a_product("y = Mul(h, scale)", outputs, scale=scale)
    assert op_types(opwright.rewrite(original, fuse=True, verify=False)) == ["LinearLayer", "Mul"]


@pytest.mark.parametrize(("start", "slices"), [(64, 0), (32, 2)])
def test_slices_that_overlap_are_not_computed_twice(start, slices):
    bounds = {"zero": [0], "half": [64], "start": [start], "end": [WIDTH], "last": [2]}
    nodes = "y = Slice(h, zero, half, last)  z = Slice(h, start, end, last)"
    original = after_a_product(nodes, "y, z", **bounds)
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert op_types(result).count("Slice") == slices
    assert_as_before(result, original, {"x": normal(2, 5, WIDTH)})


def resizing(attributes="", by="sizes", table=TABLE, opset=18):
    kind, inputs = ("int64", ", , wanted") if by == "sizes" else ("float", ", wanted")
    text = f"""g ({kind}[2] given) => (y) {{ wanted = Concat<axis = 0>(kept, given)
        y = Resize<mode = "cubic"{attributes}>(table, {inputs}) }}"""
    kept = np.array(table.shape[:2]) if by == "sizes" else np.ones(2, F32)
    return model(text, opset, table=table, kept=kept)


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", antialias = 1, cubic_coeff_a = -0.5",
        ', coordinate_transformation_mode = "align_corners"',
        ', coordinate_transformation_mode = "pytorch_half_pixel", exclude_outside = 1',
    ],
)
@pytest.mark.parametrize("by", ["sizes", "scales"])
def test_a_table_is_resized_rightly_to_any_size(attributes, by):
    original = resizing(attributes, by)
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert [change.rule for change in result.report.changes] == ["resize-weights-by-products"]
    assert all(
        node.inputs[0].name != "table" for node in result.model.graph if node.op_type == "Resize"
    )
    for size in ((4, 5), (9, 7), (9, 3), (1, 7), (20, 31)):
        scales = ((np.array(size) + 0.1) / TABLE.shape[2:]).astype(F32)
        assert_as_before(result, original, {"given": np.array(size) if by == "sizes" else scales})


def test_a_fixed_size_lets_onnxruntime_resize_the_table_as_it_loads(tmp_path):
    original = model(
        """g (float[B, 64, 4, 5] x) => (y) <int64[1] two = {2}, int64[1] four = {4}> {
        all = Shape(x)  given = Slice(all, two, four)  wanted = Concat<axis = 0>(kept, given)
        r = Resize<mode = "cubic">(table, , , wanted)  y = Add(x, r) }""",
        table=TABLE,
        kept=np.array([1, 64]),
    )
    result, feeds = opwright.rewrite(original, fuse=True, verify=False), {"x": normal(2, 64, 4, 5)}
    assert "Resize" in kernels_that_ran(original, feeds, tmp_path)
    assert list(kernels_that_ran(result, feeds, tmp_path)) == ["Add"]
    assert_as_before(result, original, feeds)


def test_threads_may_ask_for_different_sizes_at_once():
    original, sizes = resizing(), [{"given": np.array([n, 12 - n])} for n in range(1, 9)]
    fused = opwright.rewrite(original, fuse=True, verify=False).to_proto()
    session = opwright.InferenceSession(fused.SerializeToString())
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda feeds: session.run(None, feeds)[0], sizes * 4))
    assert_same(results, [run_stock(original, feeds)[0] for feeds in sizes] * 4, 2e-5)


def test_a_table_with_a_nan_stays():
    table = TABLE.copy()
    table[0, 0, 0, 0] = np.nan
    report = opwright.rewrite(resizing(table=table), fuse=True, verify=False).report
    assert report.changes == []
    assert "holds a NaN" in report.declined[0].reason


@pytest.mark.parametrize(
    "window", ["pads = [1, 1], strides = [2]", "pads = [3, 0], dilations = [2]", "strides = [4]"]
)
def test_convolutions_along_time_become_products(window):
    original = model(
        f"""g (float[B, 80, T] x) => (y) {{
        c = Conv<pads = [1, 1]>(x, w1, b)  e = Gelu(c)  d = Conv<{window}>(e, w2)  r = Relu(d)
        y = Transpose<perm = [0, 2, 1]>(r) }}""",
        20,
        w1=normal(WIDTH, 80, 3) / F32(16),
        w2=normal(WIDTH, WIDTH, 3) / F32(16),
        b=WEIGHTS["b"],
    )
    result = opwright.rewrite(original, fuse=True, verify=False)
    ops = op_types(result)
    assert [ops.count(name) for name in ("LinearLayer", "Transpose", "Conv", "Gelu")] == [
        2,
        1,
        0,
        0,
    ]
    for length in (3, 20, 21):
        assert_as_before(result, original, {"x": normal(2, 80, length)})
