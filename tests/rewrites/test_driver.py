import cProfile
import pstats

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import opwright
from opwright.rewrites.engine.rule import Stage, rule
from tests.support import assert_same, op_types, parse, run_stock, run_with_kernels

MASK = np.array([True, False, True, False])
SHORTS = np.array([-300, 2, 30000, 4], np.int16)
ATEN = ("org.pytorch.aten",)


def rewritten(model, **options):
    result = opwright.rewrite(model, **options)
    assert result.report.verification.status == "verified"
    onnx.checker.check_model(result.to_proto(), full_check=True)
    return result


@pytest.mark.parametrize(
    "dtype", ["bool", "int16", "uint16", "uint64", "bfloat16", "int8", "uint32", "float16"]
)
@pytest.mark.parametrize("opset", [13, 16])
def test_where_runs_on_every_type(dtype, opset):
    model = parse(
        f"""g (bool[n] c, {dtype}[n] a, {dtype}[2, 1] b) => ({dtype}[2, n] y)
        {{ y = Where(c, a, b) }}""",
        opset,
    )
    a, b = np.array([-1, 0, 1, 2]).astype(dtype), np.array([[-2], [0]]).astype(dtype)
    outputs = run_stock(rewritten(model), {"c": MASK, "a": a, "b": b})
    assert_same(outputs, [np.where(MASK, a, b)])


def test_the_interface_and_the_metadata_survive():
    model = parse("""g (bool[n] mask, int16[batch, n] x, float[?] spare) =>
        (int16[batch, n] filled, int16[batch, n] also) <int16 value = {5}> {
        filled = Where(mask, value, x)
        also = Where(mask, x, filled) }""")
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "größe", "the graph"
    model.graph.output[0].doc_string = "an output"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    before = model.SerializeToString()
    for fuse in (False, True):
        result = rewritten(model, fuse=fuse).to_proto()
        assert result.graph.input == model.graph.input
        assert result.graph.output == model.graph.output
        for field in ("producer_name", "doc_string", "metadata_props"):
            assert getattr(result, field) == getattr(model, field)
        assert result.graph.doc_string == "the graph"
    assert model.SerializeToString() == before


def test_a_legal_model_comes_back_unchanged():
    model = parse("""g (float[b, 4] x) => (float[b, 4] y) <float[1] w = {2}> {
        shape = Shape(x)  scaled = Mul(x, w)  unused = Neg(x)  y = Reshape(scaled, shape) }""")
    loaded = ir.from_proto(model)
    result = rewritten(loaded)
    assert result.report.changes == []
    assert result.to_proto() == ir.to_proto(loaded) == ir.to_proto(ir.from_proto(model))


@pytest.mark.parametrize("fuse", [False, True])
def test_rules_enter_branches_inside_loops(fuse):
    model = parse("""g (bool[4] mask, int16[4] x, bool flag) => (int16[4] y)
        <int64 turns = {3}, bool go = {1}, int16 value = {9}> {
        y = Loop(turns, go, x) <body = turn (int64 i, bool c, int16[4] v) => (bool d, int16[4] w) {
            d = Identity(c)
            w = If(flag) <
                then_branch = yes () => (int16[4] a) { a = Where(mask, value, v) },
                else_branch = no () => (int16[4] b) { b = Where(mask, v, value) }>
        }> }""")
    result = rewritten(model, fuse=fuse)
    assert op_types(result).count("MaskedFill") == 2 * fuse
    for flag in (True, False):
        feeds = {"mask": MASK, "x": SHORTS, "flag": np.array(flag)}
        for run in (run_stock, run_with_kernels):
            assert_same(run(result, feeds), [np.where(flag == MASK, np.int16(9), SHORTS)])


FUNCTIONS = """g (bool[4] mask, int16[4] x, float[4] f) => (int16[4] y, float[4] z) {
    y = local.Outer<number = 3>(mask, x)
    z = local.Outer<number = 4>(mask, f) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <number> (mask, x) => (y) { y = local.Inner<fill: int = @number>(mask, x) }
    <domain: "local", opset_import: ["": 18]>
    Inner <fill> (mask, x) => (y) {
        number = Constant<value_int: int = @fill>()
        value = CastLike(number, x)
        y = Where(mask, value, x) }"""


def test_only_the_calls_whose_types_need_it_leave_their_function():
    result = rewritten(parse(FUNCTIONS, domains=["local"]))
    assert op_types(result).count("Outer") == 1
    feeds = {"mask": MASK, "x": SHORTS, "f": SHORTS.astype(np.float32)}
    expected = [np.where(MASK, np.int16(3), SHORTS), np.where(MASK, np.float32(4), feeds["f"])]
    assert_same(run_stock(result, feeds), expected)

    fused = rewritten(parse(FUNCTIONS, domains=["local"]), fuse=True)
    assert {function.domain for function in fused.to_proto().functions} == {"opwright"}
    assert_same(run_with_kernels(fused, feeds), expected)


def test_a_recursive_function_is_refused():
    model = parse(
        """g (float[1] x) => (float[1] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }""",
        domains=["local"],
    )
    with pytest.raises(opwright.InputError, match="recursive"):
        opwright.rewrite(model)


def test_an_initializer_that_may_be_overridden_is_no_constant():
    model = parse(
        """g (float[4] x, bool[4] mask, double value) => (float[4] y) <double value = {1}> {
        y = org.pytorch.aten.masked_fill(x, mask, value) }""",
        domains=ATEN,
    )
    feeds = {"x": np.zeros(4, np.float32), "mask": MASK}
    result = rewritten(model)
    assert_same(run_stock(result, feeds), [MASK.astype(np.float32)])
    assert_same(run_stock(result, feeds | {"value": np.array(2.0)}), [2 * MASK.astype(np.float32)])


def test_sizes_recorded_from_the_exporters_example_are_not_trusted():
    model = parse(
        """g (float[n] x) => (float[?] y) <int64 count = {2}, int64 zero = {0}, float[6] doubled> {
        doubled = Add(x, x)
        pieces = org.pytorch.aten.tensor_split(doubled, count, zero)
        y = SequenceAt(pieces, zero) }""",
        domains=ATEN,
    )
    x = np.arange(9, dtype=np.float32)
    assert_same(run_stock(rewritten(model), {"x": x}), [2 * x[:5]])


def test_every_node_that_stays_illegal_is_named_with_the_reason():
    model = parse(
        """g (int8[4] x, bool[4] mask) => (int8[4] y, int8[4] z) <int64 value = {128}> {
        [overflowing] y = org.pytorch.aten.masked_fill(x, mask, value)
        [strange] z = vendor.Mystery(x) }""",
        domains=(*ATEN, "vendor"),
    )
    with pytest.raises(opwright.IllegalModelError) as caught:
        opwright.rewrite(model)
    for text in ("'overflowing'", "128 does not fit in int8", "vendor::Mystery", "'strange'"):
        assert text in str(caught.value)


def test_fusing_keeps_the_rank_that_the_value_gives_the_result():
    model = parse("""g (float[4] x, bool[4] mask) => (float[1, 1, 4] y, float[4] z)
        <float[1, 1, 1] deep = {1}, float[1] flat = {2}> {
        y = Where(mask, deep, x)  other = Not(mask)  z = Where(other, x, flat) }""")
    result = rewritten(model, fuse=True)
    assert sorted(op_types(result)) == ["MaskedFill", "Where"]
    feeds = {"x": SHORTS.astype(np.float32), "mask": MASK}
    assert_same(run_with_kernels(result, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_a_fused_file_can_be_made_portable_again():
    model = parse("""g (int16[4] x, bool[4] mask) => (int16[4] y) <int16 value = {1}> {
        y = Where(mask, value, x) }""")
    portable = rewritten(rewritten(model, fuse=True).to_proto()).to_proto()
    assert not portable.functions
    assert [entry.domain for entry in portable.opset_import] == [""]
    expected = np.where(MASK, np.int16(1), SHORTS)
    assert_same(run_stock(portable, {"x": SHORTS, "mask": MASK}), [expected])


def with_rule(apply):
    rule(Stage.RECOGNIZE, "Neg")(apply)
    return parse("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")


@pytest.mark.parametrize(
    ("apply", "reason"),
    [
        (lambda g, node: g.Cast(node.inputs[0], to=7), "tensor(int64) instead of tensor(float)"),
        (lambda g, node: g.Transpose(node.inputs[0]), "shape [3, 2] instead of [2, 3]"),
        (lambda g, node: g.Neg(node.inputs[0]), "undo one another"),
    ],
)
def test_a_faulty_rule_is_stopped(apply, reason):
    result = rewritten(with_rule(apply))
    assert op_types(result) == ["Neg"]
    assert any(reason in declined.reason for declined in result.report.declined)


def test_a_rule_that_changes_values_is_caught_by_verification():
    model = with_rule(lambda g, node: g.Abs(node.inputs[0]))
    with pytest.raises(opwright.MismatchError, match=r"output 'y': \d of 6 values differ"):
        opwright.rewrite(model)


def test_the_work_grows_in_step_with_the_graph():
    def calls(count):
        body = " ".join(f"v{i + 1} = Where(mask, value, v{i})" for i in range(count))
        model = parse(f"""g (int16[4] v0, bool[4] mask, int16 value) => (int16[4] v{count})
            {{ {body} }}""")
        with cProfile.Profile() as profile:
            opwright.rewrite(model, verify=False)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(400) < 4.2 * calls(100)
