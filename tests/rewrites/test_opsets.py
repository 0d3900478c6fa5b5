"""The oracle is onnxruntime, running the model at the opset in which it was written."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from opwright.tools.targets import node_tests
from opwright.tools.targets.environments import process_of
from tests.rewrites.lower.single_node import normal, single_node
from tests.support import assert_same, op_types, parse, run_stock

X = np.random.default_rng(0).normal(size=(2, 4, 3, 5)).astype(np.float32)

# An old opset, and nodes from x to y in it.
OLD = [
    (9, "y = Softmax(x)"),
    (9, "y = LogSoftmax<axis=2>(x)"),
    (7, "y = Hardmax<axis=3>(x)"),
    (7, "y = Clip<max=0.5>(x)"),
    (7, "y = Pad<pads=[0,0,1,2,0,1,0,0], value=1.5>(x)"),
    (7, "y = Slice<starts=[1], ends=[-1], axes=[3]>(x)"),
    (7, "y, i = TopK<k=2>(x)"),
    (7, "a, y = Split<axis=1>(x)"),
    (7, "a, y = Split<axis=1, split=[1,3]>(x)"),
    (7, "a = ReduceSum<axes=[1], keepdims=0>(x) y = Unsqueeze<axes=[0]>(a)"),
    (7, "y = ReduceMean<axes=[1,2]>(x)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (7, "y = Upsample<scales=[1.0,1.0,1.5,2.0]>(x)"),
    (7, 'y = Upsample<scales=[1.0,1.0,1.5,2.0], mode="linear">(x)'),
    (9, "i = ArgMax<axis=1>(x) u = ReduceMin<axes=[1]>(x) y = Scatter<axis=1>(x, i, u)"),
    (10, "s = Constant<value=float[4]{1,1,1.7,0.7}>() y = Resize(x, s)"),
    (10, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)"),
    (
        10,
        "r = Constant<value=float[1,4]{0,0,3,2}>() b = Constant<value=int64[1]{1}>()"
        "y = RoiAlign(x, r, b)",
    ),
    (
        16,
        "s = Constant<value_ints=[2,6,5,2]>() at = Reshape(x, s)"
        'y = GridSample<mode="bicubic">(x, at)',
    ),
    (17, "s = Constant<value_ints=[2,6,5,2]>() z = Reshape(x, s) y = DFT(z)"),
    (
        11,
        "t = Constant<value=bool{1}>() y = If(t) <"
        "then_branch = a () => (float[] p) { p = ReduceMax<axes=[-1]>(x) },"
        "else_branch = b () => (float[] q) { q = ReduceMin<axes=[-1]>(x) }>",
    ),
]


def model_of(nodes, opset, ir_version=10):
    signature = "(float[B,4,3,5] x) => (float[?,?,?,?] y)"
    return parse(f"g {signature} {{ {nodes} }}", opset, ir_version)


def moved(model, opset):
    proto = opwright.rewrite(model, opset=opset, verify=False).to_proto()
    assert proto.opset_import[0].version == opset
    onnx.checker.check_model(proto, full_check=opset >= 9)
    return proto


@pytest.mark.parametrize(("opset", "nodes"), OLD)
def test_going_up_and_down_again_keeps_the_result(opset, nodes):
    model = model_of(nodes, opset)
    expected = run_stock(model, {"x": X})
    for newer in (max(opset, 13), 18, 21):
        raised = moved(model, newer)
        assert_same(run_stock(raised, {"x": X}), expected, 1e-6)
    lowered = moved(raised, max(opset, 11) if "Resize" in nodes else opset)
    assert_same(run_stock(lowered, {"x": X}), expected, 1e-6)


def test_group_norm_weights_become_per_channel():
    nodes = """s = Constant<value_floats=[2.0, 3.0]>() b = Constant<value_floats=[1.0, -1.0]>()
        y = GroupNormalization<num_groups=2>(x, s, b)"""
    groups = X.reshape(2, 2, -1)
    plain = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = (plain * np.float32([[2], [3]]) + np.float32([[1], [-1]])).reshape(X.shape)
    assert_same(run_stock(moved(model_of(nodes, 18), 21), {"x": X}), [expected], 1e-5)


def test_the_ir_version_follows_the_opset():
    assert moved(model_of("y = Relu(x)", 23, 11), 13).ir_version == 7
    assert moved(model_of("y = Relu(x)", 9, 4), 21).ir_version == 10


def test_weights_of_ir_version_3_stay_constant():
    model = parse("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }", 8, 3)
    assert [value.name for value in moved(model, 17).graph.input] == ["x"]


def test_an_opset_too_new_for_the_runtime_comes_down_unasked():
    result = opwright.rewrite(model_of("y = Relu(x)", 29), verify=False)
    assert_same(run_stock(result, {"x": X}), [np.maximum(X, 0)])


def test_an_older_version_with_a_kernel_is_chosen():
    result = opwright.rewrite(model_of("y = GlobalLpPool(x)", 22), verify=False)
    assert op_types(result) == ["GlobalLpPool"]
    expected = np.sqrt(np.square(X).sum((2, 3), keepdims=True))
    assert_same(run_stock(result, {"x": X}), [expected], 1e-6)


def test_a_function_moves_with_its_model():
    text = """g (float[B,4,3,5] x) => (float[B,4,3,5] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 11]> f (a) => (b) { b = Softmax(a) }"""
    model = parse(text, 11, domains=["local"])
    assert_same(run_stock(moved(model, 18), {"x": X}), run_stock(model, {"x": X}), 1e-6)


def test_a_meaning_that_the_older_opset_lacks_is_refused():
    nodes = """s = Constant<value=float[4]{1,1,2,2}>()
        y = Resize<coordinate_transformation_mode="half_pixel_symmetric">(x, , s)"""
    with pytest.raises(IllegalModelError, match=r"opset 18: .* half_pixel_symmetric"):
        opwright.rewrite(model_of(nodes, 19), opset=18)


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_resize_of_some_axes_goes_all_the_way_down(opset):
    nodes = """s = Constant<value_floats=[2.0, 3.0]>()
        y = Resize<mode="linear", coordinate_transformation_mode="asymmetric",
            axes=[3,2]>(x, , s)"""
    model = model_of(nodes, 19)
    assert_same(run_stock(moved(model, opset), {"x": X}), run_stock(model, {"x": X}), 1e-6)


def test_antialiasing_is_not_lost_on_the_way_down():
    nodes = """s = Constant<value_floats=[1.0, 1.0, 0.5, 0.5]>()
        y = Resize<mode="linear", coordinate_transformation_mode="asymmetric",
            antialias=1>(x, , s)"""
    with pytest.raises(IllegalModelError, match="antialias"):
        opwright.rewrite(model_of(nodes, 19), opset=10, verify=False)


def assert_nothing_is_negative(proto, feeds):
    """onnxruntime takes negative axes and indices at any opset, so they are looked at directly."""
    for node in proto.graph.node:
        for attribute in node.attribute:
            if "axis" in attribute.name or "axes" in attribute.name:
                assert min([attribute.i, *attribute.ints]) >= 0, node
    positions = {"Gather": 1, "Scatter": 1, "OneHot": 0}
    names = [n.input[positions[n.op_type]] for n in proto.graph.node if n.op_type in positions]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    assert all(indices.min() >= 0 for indices in run_stock(proto, feeds)[1:])


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Gather<axis=-1>(x, i)"),
        (10, "y = Gather(x, i)"),
        (9, "c = Constant<value_ints=[-1, 0]>() y = Gather(x, c)"),
        (9, "c = Constant<value_ints=[-1, 0]>() y = Gather<axis=2>(x, c)"),
        (
            9,
            "s = Constant<value_ints=[1,1,1,2]>() at = Reshape(i, s)"
            "u = Cast<to=1>(at) y = ScatterElements<axis=-1>(x, at, u)",
        ),
        (
            9,
            "s = Constant<value_ints=[1,1,2]>() at = Reshape(i, s) d = Constant<value_int=3>()"
            "v = Constant<value_floats=[0.0, 1.0]>() y = OneHot<axis=-2>(at, d, v)",
        ),
        (10, "k = Constant<value_ints=[2]>() y, at = TopK<axis=-2>(x, k)"),
        (
            9,
            "y = Scan(x) <num_scan_inputs=1, scan_input_axes=[-1], scan_output_axes=[-2],"
            "body = b (float[B,4,3] item) => (float[B,4,3] out) { out = Neg(item) }>",
        ),
        (9, "y = com.microsoft.SkipLayerNormalization(x3, x3, w) "),
    ],
)
def test_old_opsets_get_no_negative_axes_or_indices(opset, nodes):
    result = "float[?,?,?]" if "Skip" in nodes else "float[?,?,?,?]"
    signature = f"(float[B,4,3,5] x, float[B,3,5] x3, float[5] w, int64[2] i) => ({result} y)"
    model = parse(f"g {signature} {{ {nodes} }}", 17, domains=["com.microsoft"])
    feeds = {"x": X, "x3": X[0], "w": X[0, 0, 0], "i": np.array([-2, 1])}
    proto = moved(model, opset)
    assert_same(run_stock(proto, feeds), run_stock(model, feeds), 1e-5)
    assert_nothing_is_negative(proto, feeds)


def test_an_index_out_of_range_still_fails():
    model = parse("g (float[N] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    with pytest.raises(opwright.OpwrightError, match="out of data bounds"):
        run_stock(moved(model, 9), {"x": X[0, 0, 0], "i": np.array([-6])})


def test_an_old_model_keeps_its_own_gathers():
    model = parse("g (float[N] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }", 9)
    assert op_types(moved(model, 7)) == ["Gather"]


def test_unknown_sizes_may_broadcast():
    model = parse("g (float[?] a, float[?] b) => (float[?] y) { y = Sum(a, b) }")
    assert op_types(moved(model, 7)) == ["Add"]


def test_clip_keeps_the_range_of_float64():
    model = parse("g (double[1] x) => (double[1] y) <double low = {0}> { y = Clip(x, low) }")
    assert "Clip" not in op_types(moved(model, 10))


def test_branches_of_different_shapes_need_opset_11():
    text = """g (bool c, float[2] a, float[3] b) => (float[?] y) { y = If(c) <
        then_branch = t () => (float[2] p) { p = Neg(a) },
        else_branch = e () => (float[3] q) { q = Neg(b) }> }"""
    with pytest.raises(IllegalModelError, match="different shapes"):
        opwright.rewrite(parse(text), opset=10)


@pytest.mark.slow
@pytest.mark.parametrize("opset", [9, 11, 17])
def test_no_node_test_of_onnx_goes_wrong_on_the_way_down(opset):
    outcomes = {}
    for test in node_tests.node_tests("^(?!.*_expanded)"):
        if node_tests.run_test(process_of("cpu"), test).status != node_tests.PASS:
            continue
        try:
            proto = opwright.rewrite(test.model, "cpu", opset=opset, verify=False).to_proto()
        except IllegalModelError:
            continue
        onnx.checker.check_model(proto, full_check=True)
        outcomes[test.name] = node_tests.run_test(
            process_of("cpu"), test._replace(model=proto)
        ).status
    assert len(outcomes) > (800 if opset >= 11 else 500)
    assert [name for name, status in outcomes.items() if status != node_tests.PASS] == []


@pytest.mark.parametrize("source", [23, 24])
@pytest.mark.parametrize(
    ("dtype", "outputs"), [(np.float32, 1), (np.float16, 1), (np.float32, ["y", "", "", "scores"])]
)
def test_wholly_masked_rows_of_attention_stay_zero_at_opset_25(source, dtype, outputs):
    x, mask = normal(1, 2, 3, 4, dtype=dtype), np.zeros((3, 3), dtype)
    mask[0] = mask[1, 1] = np.finfo(dtype).min
    inputs = [x, x, x, mask]
    model, feeds = single_node("Attention", inputs, outputs, source, qk_matmul_output_mode=2)
    expected = run_stock(model, feeds)
    assert not expected[0][:, :, 0].any()
    result = opwright.rewrite(model, opset=25, verify=False)
    assert_same(run_stock(result, feeds), expected, 4e-3 if dtype == np.float16 else 1e-5)
