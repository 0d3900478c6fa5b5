"""Chains above a target's highest rank, against the original on onnxruntime."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import opwright
from opwright.models.errors import IllegalModelError, InputError
from tests.rewrites.lower.single_node import normal
from tests.rewrites.targets.described import npu
from tests.support import assert_same, op_types, parse, run_stock

# Each turns `high`, of shape [N, H/2, 2, W/2, 2, 4], into `end`.
CHAINS = {
    "windows": "end = Transpose<perm=[0,1,3,2,4,5]>(high)",
    "reversed": "end = Transpose(high)",
    "pixel shuffle": "end = Transpose<perm=[0,1,4,2,5,3]>(high)",
    "elementwise": "a = Mul(high, last) b = Tanh(a) c = Clip(b, , half) end = Sub(c, high)",
    "high constant": "end = Add(high, stored)",
    "where": "c = Greater(high, half) end = Where(c, high, last)",
    "reduction": "m = ReduceMean(high, pair) end = Sub(high, m)",
    "reduced away": "end = ReduceMax<keepdims=0>(high, pair)",
    "softmax": "a = Softmax<axis=2>(high) end = LogSoftmax(a)",
    "argmax": "a = ArgMax<axis=-2>(high) end = Cast<to=1>(a)",
    "split": "a, b = Split<axis=2, num_outputs=2>(high) end = Concat<axis=-1>(b, a)",
    "slice": "end = Slice(high, ones, pair, pair)",
    "gather": "end = Gather<axis=-1>(high, ones)",
    "squeeze": "a = Unsqueeze(high, pair) b = Neg(a) end = Squeeze(b, pair)",
    "expand": "a = ReduceSum(high, pair) s = Shape(high) end = Expand(a, s)",
    "matmul": "t = Transpose<perm=[0,1,2,3,5,4]>(high) p = MatMul(t, high) end = MatMul(p, square)",
}


def chain(nodes, dims="2,4,6,4"):
    return parse(
        f"""g (float[{dims}] x, float[4] last, float[4,4] square) => (float[?] y)
        <int64[1] two = {{2}}, int64[1] rest = {{-1}}, int64[1] same = {{0}}, float half = {{0.5}},
         int64[2] pair = {{4, 5}}, int64[2] ones = {{1, 1}}, int64[2] tail = {{2, 4}},
         float[1,1,1,1,2,4] stored = {{1, 2, 3, 4, 5, 6, 7, 8}}> {{
            height = Shape<start=1, end=2>(x)
            rows = Div(height, two)
            shape = Concat<axis=0>(same, rows, two, rest, tail)
            high = Reshape(x, shape)
            {nodes}
            y = Reshape(end, rest)
        }}"""
    )


def highest_rank(proto, feeds):
    """Of every value that a run reads or computes."""
    exposed = onnx.ModelProto.FromString(proto.SerializeToString())
    names = {name for node in proto.graph.node for name in node.output} - {"y"}
    exposed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(names)))
    values = onnxruntime.InferenceSession(exposed.SerializeToString()).run(None, feeds)
    read = {name for node in proto.graph.node for name in node.input}
    weights = [each for each in proto.graph.initializer if each.name in read]
    return max([each.ndim for each in values] + [len(each.dims) for each in weights])


def assert_merges(model, folder, limit, shapes):
    target = npu(folder, header=f"highest_rank = {limit}\nopsets = [7, 21]")
    proto = opwright.rewrite(model, target, verify=False).to_proto()
    for shape in shapes:
        feeds = {"x": normal(*shape), "last": normal(4), "square": normal(4, 4)}
        assert_same(run_stock(proto, feeds), run_stock(model, feeds), 1e-5)
    assert highest_rank(proto, feeds) <= limit
    return proto


@pytest.mark.parametrize("name", CHAINS)
def test_fixed_sizes(name, tmp_path):
    assert_merges(chain(CHAINS[name]), tmp_path, 4, [(2, 4, 6, 4)])


@pytest.mark.parametrize("name", CHAINS)
def test_dynamic_sizes(name, tmp_path):
    assert_merges(chain(CHAINS[name], "N,H,W,4"), tmp_path, 4, [(2, 4, 6, 4), (1, 2, 10, 4)])


@pytest.mark.parametrize("limit", [3, 4, 5])
def test_any_permutation(limit, tmp_path):
    random = np.random.default_rng(limit)
    for _ in range(8):
        model = parse(
            f"""g (float[720] x, float[4] last, float[4,4] square) => (float[720] y)
            <int64[7] shape = {{2, 3, 1, 2, 5, 4, 3}}, int64[1] rest = {{-1}}> {{
                high = Reshape(x, shape)
                end = Transpose<perm={random.permutation(7).tolist()}>(high)
                y = Reshape(end, rest)
            }}"""
        )
        assert_merges(model, tmp_path, limit, [(720,)])


def test_a_dynamic_batch_needs_no_arithmetic_on_shapes(tmp_path):
    proto = assert_merges(chain(CHAINS["windows"], "N,4,6,4"), tmp_path, 4, [(3, 4, 6, 4)])
    assert op_types(proto) == ["Reshape", "Transpose", "Reshape"]


def test_a_partial_rewrite_merges_too():
    result = opwright.rewrite(chain(CHAINS["windows"]), "coreml", allow_partial=True)
    assert result.report.illegal == []


def test_check_says_that_it_is_mendable():
    findings = opwright.check(chain(CHAINS["windows"]), "coreml").findings
    assert {(each.op, each.mended) for each in findings} == {("Reshape", True), ("Transpose", True)}


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("end = Trilu(high)", "the axes of the Trilu node"),
        ("a = ReduceSum(high, ones) b = ReduceSum(a, two) end = Tile(b, shape)", "Tile node"),
    ],
)
def test_other_ops_are_refused(nodes, cause, tmp_path):
    with pytest.raises(IllegalModelError, match=re.escape(cause)):
        opwright.rewrite(chain(nodes), npu(tmp_path, header="highest_rank = 4"))


def test_an_input_of_too_high_a_rank_is_refused(tmp_path):
    model = parse("g (float[1,2,3] x) => (float[1,6] y) {y = Flatten(x)}")
    with pytest.raises(IllegalModelError, match="the input 'x' itself has too many axes"):
        opwright.rewrite(model, npu(tmp_path, header="highest_rank = 2"))


@pytest.mark.parametrize("value", ["0", "true", '"5"'])
def test_the_key_is_checked(value, tmp_path):
    with pytest.raises(InputError, match="highest_rank must be"):
        opwright.check(chain(CHAINS["windows"]), npu(tmp_path, header=f"highest_rank = {value}"))
