"""Sequence and If removal, against onnxruntime on the original model."""

import sys

import numpy as np
import onnx
import pytest

import opwright
from opwright.models.errors import RunError
from tests.support import CASES, assert_same, op_types, parse, run_stock

# Their output is a sequence whose length varies.
MUST_STAY = {
    "torch_script17_tensor_split_tensor_indices_varlen",
    "torch_script17_tensor_split_tensor_sections_varying",
}


def leftovers(model):
    return {name for name in op_types(model) if "Sequence" in name or name in ("Loop", "If")}


@pytest.mark.parametrize(
    "case",
    [
        case
        for pattern in ("*split*", "*chunk*", "*unbind*", "if_*")
        for case in sorted(CASES.glob(f"*/{pattern}"))
        if case.parent.name in ("exports", "field")
    ],
    ids=lambda case: case.name,
)
def test_no_sequence_is_left_where_the_pieces_can_be_named(case):
    result = opwright.rewrite(case / "model.onnx", verify=False)
    if case.name in MUST_STAY:
        assert any("varies" in each.reason for each in result.report.declined)
    else:
        gives_a_list = result.to_proto().graph.output[0].type.HasField("sequence_type")
        assert leftovers(result) == ({"SequenceConstruct"} if gives_a_list else set())


def model_of(body, output="float[?,?] y", opset=18):
    return parse(
        f"""g (float[2,n] x, float[2,6] fixed, int64[k] sizes, int64 p) => ({output})
        <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 four = {{4}},
         int64 last = {{-1}}, int64[1] first = {{0}}, int64[1] second = {{1}},
         int64[1] third = {{2}}, bool yes = {{1}}>
        {{ {body} }}""",
        opset,
    )


FEEDS = [
    {
        "x": np.arange(2 * sum(sizes), dtype=np.float32).reshape(2, -1),
        "fixed": np.arange(12, dtype=np.float32).reshape(2, 6),
        "sizes": np.array(sizes),
        "p": np.array(position),
    }
    for sizes, position in [([2, 3], 1), ([1, 0, 4, 2], -2), ([0, 1], 0), ([3], 5), ([1, 1], -3)]
]


def assert_behaves_alike(model):
    """The same results, and a failure on the same inputs."""
    result, successes = opwright.rewrite(model, verify=False), 0
    onnx.checker.check_model(result.to_proto(), full_check=True)
    for feeds in FEEDS:
        try:
            expected = run_stock(model, feeds)
        except RunError:
            with pytest.raises(RunError):
                run_stock(result, feeds)
        else:
            assert_same(run_stock(result, feeds), expected)
            successes += 1
    assert successes
    return result


def loop(limit, body, condition="Identity(c)"):
    return f"""e = SequenceEmpty()
    s = Loop({limit}, yes, e)
    <body = b (int64 i, bool c, seq(float[?,?]) l) => (bool d, seq(float[?,?]) m) {{
        f = Cast<to = 1>(i)  t = Add(x, f)  d = {condition}  {body} }}>"""


SOURCES = {
    "size": "s = SplitToSequence<axis = 1>(x, two)",
    "fixed size": "s = SplitToSequence<axis = -1>(fixed, four)",
    "run-time size": "q = Abs(p)  r = Add(q, one)  s = SplitToSequence<axis = 1>(x, r)",
    "sizes": "s = SplitToSequence<axis = 1>(x, sizes)",
    "ones": "s = SplitToSequence<axis = 1>(x)",
    "list": "s = SequenceConstruct(x, fixed)",
    "edits": """e = SequenceEmpty()  a = SequenceInsert(e, x)  b = SequenceInsert(a, fixed, zero)
        c = SequenceInsert(b, x, last)  d = SequenceErase(c, one)  s = Identity(d)""",
    "fixed loop": loop("two", "m = SequenceInsert(l, t)"),
    "prepending loop": loop("two", "m = SequenceInsert(l, t, zero)"),
    "run-time loop": "q = Abs(p)" + loop("q", "m = SequenceInsert(l, t)"),
    "map": """l = SequenceConstruct(x, fixed)
        s = SequenceMap(l) <body = b (float[?,?] a) => (float[?,?] r) { r = Neg(a) }>""",
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("position", ["one", "last", "p"])
def test_a_piece_is_read_without_its_sequence(source, position):
    model = model_of(f"{SOURCES[source]} y = SequenceAt(s, {position})")
    assert not leftovers(assert_behaves_alike(model))


@pytest.mark.parametrize("source", SOURCES)
def test_pieces_are_counted_without_their_sequence(source):
    model = model_of(f"{SOURCES[source]} y = SequenceLength(s)", "int64 y")
    assert not leftovers(assert_behaves_alike(model))


@pytest.mark.parametrize("source", SOURCES)
def test_pieces_are_joined_without_their_sequence(source):
    result = assert_behaves_alike(
        model_of(f"{SOURCES[source]} y = ConcatFromSequence<axis = 1>(s)")
    )
    assert bool(leftovers(result)) == (source == "run-time loop")


@pytest.mark.parametrize("name", ["bfloat16", "int8", "uint8"])
@pytest.mark.parametrize("opset", [11, 18])
def test_a_sequence_that_stays_runs_in_any_dtype(name, opset):
    model = parse(
        f"""g ({name}[2,n] x) => ({name}[?,1] y)
        {{ s = SplitToSequence<axis = 1>(x)  y = ConcatFromSequence<axis = 0>(s) }}""",
        opset,
    )
    x = np.arange(6).reshape(2, 3).astype(name)
    assert_same(run_stock(opwright.rewrite(model), {"x": x}), [x.T.reshape(-1, 1)])


def test_a_loop_that_may_stop_early_stays():
    body = loop("four", "m = SequenceInsert(l, t)", "Less(i, p)") + "y = SequenceAt(s, last)"
    result = assert_behaves_alike(model_of(body))
    assert any("may stop early" in each.reason for each in result.report.declined)


def test_a_loop_whose_turns_depend_on_one_another_is_written_out():
    body = loop(
        "four", "a = SequenceInsert(l, t)  u = SequenceAt(a, zero)  m = SequenceInsert(a, u)"
    )
    assert not leftovers(
        assert_behaves_alike(model_of(body + "y = ConcatFromSequence<axis = 0>(s)"))
    )


def test_a_very_long_loop_is_not_written_out():
    body = "many = Constant<value_int = 5000>()" + loop("many", "m = SequenceInsert(l, t)")
    result = opwright.rewrite(model_of(body + "y = ConcatFromSequence<axis = 0>(s)"), verify=False)
    assert result.report.nodes_after < 20


def branch(condition):
    return f"""{condition}
    y = If(c) <then_branch = a () => (float[?,?] u) {{ u = Neg(x) }},
               else_branch = b () => (float[?,?] v) {{ v = Identity(fixed) }}>"""


@pytest.mark.parametrize(
    ("condition", "is_known"),
    [
        ("s = Shape(x)  d = Gather(s, zero)  c = Equal(d, two)", True),
        ("s = Shape(x)  r = Size(s)  c = Greater(r, two)", True),
        ("s = Shape(x)  d = Gather(s, one)  c = Equal(d, two)", False),
        # Each of the next would be folded if a guess of shape inference were believed.
        (
            """h = Slice(x, first, third, second)
            s = Shape(h)  d = Gather(s, one)  c = Equal(d, two)""",
            False,
        ),
        ("h = Squeeze(x)  s = Shape(h)  r = Size(s)  c = Equal(r, two)", False),
        (
            """w = Unsqueeze(p, first)  m = Mod(w, third)  r = Sub(third, m)
            z = Concat<axis = 0>(m, r)  h, t = Split(x, z)
            s = Shape(h)  d = Gather(s, zero)  c = Equal(d, one)""",
            False,
        ),
        (
            "q = Cast<to = 1>(one)  r = Cast<to = 1>(two)  h = Div(q, r)  c = Cast<to = 9>(h)",
            True,
        ),
    ],
)
def test_an_if_is_folded_only_when_its_condition_is_certain(condition, is_known):
    assert leftovers(assert_behaves_alike(model_of(branch(condition)))) == (
        set() if is_known else {"If"}
    )


def calls_to_rewrite(count):
    inserts = [f"s{index + 1} = SequenceInsert(s{index}, x)" for index in range(count)]
    reads = [
        f"p{index} = Constant<value_int = {index}>()  r{index} = SequenceAt(s{count}, p{index})"
        for index in range(count)
    ]
    sums = [f"t{index + 1} = Add(t{index}, r{index})" for index in range(count)]
    model = model_of(
        "\n".join(
            ["s0 = SequenceEmpty()  t0 = Neg(x)", *inserts, *reads, *sums, f"y = Neg(t{count})"]
        )
    )
    calls = 0

    def tally(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(tally)
    try:
        result = opwright.rewrite(model, verify=False)
    finally:
        sys.setprofile(None)
    assert not leftovers(result)
    return calls


def test_the_work_is_linear_in_the_length_of_a_list():
    calls_to_rewrite(2)  # imports and caches
    assert calls_to_rewrite(400) < 4.4 * calls_to_rewrite(100)
