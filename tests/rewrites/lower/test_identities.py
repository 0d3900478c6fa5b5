"""Each identity, on a target that lacks the op, against onnxruntime's kernel for that op."""

import numpy as np
import pytest

import opwright
from tests.rewrites.targets.described import npu
from tests.support import assert_same, op_types, parse, run_stock

FLOATS = np.array([np.nan, -np.inf, -2.5, -0.0, 0.0, 1e-30, 3, np.inf], np.float32)
INTEGERS = np.array([-7, -6, -1, 1, 2, 3, 7, 2**31 - 1], np.int32)
PAIRS = {"float": FLOATS, "int32": INTEGERS, "bool": INTEGERS > 0}


def assert_lowered(folder, model, feeds, *ops):
    result = opwright.rewrite(model, npu(folder, without=ops), verify=False)
    assert not set(ops) & set(op_types(result))
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 1e-6)


@pytest.mark.parametrize(
    ("kind", "result", "call"),
    [
        *(("float", "float", f"{op}(a)") for op in ("Relu", "Abs", "Neg", "Reciprocal", "Sign")),
        *(("float", "float", f"{op}(a, b, a)") for op in ("Max", "Min", "Sum", "Mean")),
        ("float", "float", "Clip(a, low, high)"),
        ("float", "float", "Clip(a, high, low)"),
        ("float", "float", "Clip(a, , high)"),
        ("float", "float", "Dropout(a)"),
        ("float", "float", "Softsign(a)"),
        ("float", "float", "Flatten<axis=-1>(a)"),
        ("float", "bool", "IsNaN(a)"),
        ("float", "bool", "IsInf(a)"),
        ("float", "bool", "IsInf<detect_negative=0>(a)"),
        ("int32", "int32", "Mod(a, b)"),
        ("int32", "int32", "Mod<fmod=1>(a, b)"),
        ("int32", "int32", "Sign(a)"),
        ("bool", "bool", "Or(a, b)"),
        ("bool", "bool", "Xor(a, b)"),
    ],
)
def test_elementwise(tmp_path, kind, result, call):
    constants = "<float low = {-1}, float high = {2}>" * ("Clip" in call)
    model = parse(f"g ({kind}[N,1] a, {kind}[M] b) => ({result}[N,K] y) {constants} {{y = {call}}}")
    op = model.graph.node[0].op_type
    assert_lowered(tmp_path, model, {"a": PAIRS[kind][:, None], "b": PAIRS[kind]}, op)


def test_round_sends_ties_to_the_even_neighbour(tmp_path):
    ties = np.arange(-4, 4, dtype=np.float32) + 0.5
    x = np.concatenate([FLOATS, ties, np.nextafter(ties, 9), np.nextafter(ties, -9), [2**23 + 1]])
    model = parse("g (float[N] x) => (float[N] y) {y = Round(x)}")
    result = opwright.rewrite(model, npu(tmp_path, without=["Round"]), verify=False)
    assert "Round" not in op_types(result)
    assert_same(run_stock(result, {"x": x.astype("f")}), [np.rint(x.astype("f"))])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "Size"])
def test_reductions(tmp_path, op):
    output = "int64" if op == "Size" else "float[1,2,1,1]"
    model = parse(f"g (float[1,2,H,W] x) => ({output} y) {{y = {op}(x)}}")
    assert_lowered(tmp_path, model, {"x": np.arange(24, dtype="f").reshape(1, 2, 3, 4)}, op)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
@pytest.mark.parametrize("shape", ["3,5", "H,W"])
@pytest.mark.parametrize("lacking", [["Pad"], ["Pad", "Gather"]])
def test_pad(tmp_path, mode, shape, lacking):
    model = parse(
        f"g (float[{shape}] x) => (float[A,B] y) <int64[4] p = {{2, 0, 1, 3}}>"
        f'{{y = Pad<mode="{mode}">(x, p)}}',
        opset=19,
    )
    x = np.arange(15, dtype="f").reshape(3, 5)
    result = opwright.rewrite(model, npu(tmp_path, without=lacking), verify=False)
    assert_same(run_stock(result, {"x": x}), [np.pad(x, [(2, 1), (0, 3)], mode)])


def test_a_slice_for_a_gather_still_fails_out_of_range(tmp_path):
    model = parse("g (float[N] x) => (float[2] y) <int64[2] i = {0, 3}> {y = Gather(x, i)}")
    result = opwright.rewrite(model, npu(tmp_path, without=["Gather"]), verify=False)
    with pytest.raises(opwright.OpwrightError, match="Squeeze"):
        run_stock(result, {"x": FLOATS[:3]})


def test_a_static_shape_becomes_a_constant(tmp_path):
    model = parse("g (float[N,4,2] x) => (int64[2] y) {y = Shape<start=1>(x)}")
    assert_lowered(tmp_path, model, {"x": FLOATS.reshape(1, 4, 2)}, "Shape")


@pytest.mark.parametrize("axes", [[0, 1], [-1, 1], [3, 0]])
def test_unsqueeze_at_axes_that_are_inputs(tmp_path, axes):
    model = parse("g (float[N,2] x, int64[2] axes) => (float[A,B,C,D] y) {y = Unsqueeze(x, axes)}")
    assert_lowered(
        tmp_path, model, {"x": FLOATS.reshape(4, 2), "axes": np.array(axes)}, "Unsqueeze"
    )


@pytest.mark.parametrize(
    "layout",
    [
        "",
        ", scan_input_axes=[1], scan_input_directions=[1]",
        ", scan_output_axes=[1], scan_output_directions=[1]",
    ],
)
def test_scan(tmp_path, layout):
    model = parse(
        f"""g (float[3] s, float[3,3] x) => (float[3] last, float[3,3] y) {{
            last, y = Scan(s, x) <num_scan_inputs=1 {layout},
                body = b (float[3] state, float[3] item) => (float[3] next, float[3] out) {{
                    next = Add(state, item) out = Mul(next, s)
                }}>
        }}"""
    )
    x = np.arange(9, dtype="f").reshape(3, 3)
    assert_lowered(tmp_path, model, {"s": x[1], "x": x}, "Scan")


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(tmp_path, largest):
    model = parse(
        "g (int32[N] x, int64[1] k) => (int32[K] v, int64[K] i)"
        f"{{v, i = TopK<largest={largest}>(x, k)}}"
    )
    assert_lowered(tmp_path, model, {"x": np.tile(INTEGERS, 3), "k": np.array([20])}, "TopK")


@pytest.mark.parametrize(("call", "shape"), [("Compress", "K"), ("Compress<axis=1>", "2,K")])
def test_compress(tmp_path, call, shape):
    model = parse(f"g (float[2,4] x, bool[N] c) => (float[{shape}] y) {{y = {call}(x, c)}}")
    feeds = {"x": FLOATS.reshape(2, 4), "c": np.array([True, False, True])}
    assert_lowered(tmp_path, model, feeds, "Compress")


def test_a_plain_tensor_is_always_there(tmp_path):
    model = parse(
        "g (float[8] x) => (bool there, bool absent, float[8] y)"
        "{there = OptionalHasElement(x) absent = OptionalHasElement() y = OptionalGetElement(x)}"
    )
    assert_lowered(tmp_path, model, {"x": FLOATS}, "OptionalHasElement", "OptionalGetElement")


def test_dropout_in_training_is_refused(tmp_path):
    model = parse("g (float[8] x, float r) => (float[8] y) <bool t = {1}> {y = Dropout(x, r, t)}")
    with pytest.raises(opwright.IllegalModelError, match="training mode"):
        opwright.rewrite(model, npu(tmp_path, without=["Dropout"]))
