"""The matching layer, through the public names and the report."""

import pytest

import opwright
from opwright import Stage, rule
from opwright.patterns import (
    LAST_AXIS,
    capture,
    constant,
    is_widening,
    op,
    optional,
    scalar,
    through,
)
from tests.support import parse

CHAIN = op.Neg(op.Sqrt(op.Abs(op.Exp("x"))))


def outcome(pattern, body, opset=18, outputs="float[n, 4] y"):
    """The captures of each match, with values by name, and the reasons for near misses."""
    matches = []

    @rule(Stage.RECOGNIZE, pattern)
    def probe(g, match):
        matches.append({key: getattr(each, "name", each) for key, each in match.captures.items()})

    model = parse(
        f"""g (float[n, 4] a, float[n, 4] b, float16[n, 4] h, float s, float[1, 1, 1] deep)
        => ({outputs}) <float two = {{2}}, float nearly = {{2.0001}}, int64[1] one = {{1}}>
        {{ {body} }}""",
        opset,
    )
    report = opwright.rewrite(model, verify=False).report
    return matches, [each.reason for each in report.declined]


@pytest.mark.parametrize(
    ("pattern", "body", "captures"),
    [
        (op.Add(op.Neg("x"), "z"), "t = Neg(a)  y = Add(b, t)", {"x": "a", "z": "b"}),
        (op.Sub(op.Neg("x"), "z"), "t = Neg(a)  y = Sub(b, t)", None),
        (op.Mul("x", "x"), "y = Mul(a, b)", None),
        (op.Mul("x", "x"), "t = Identity(a)  y = Mul(a, t)", {"x": "a"}),
        # The first order of the inner Add's operands fails only at the outer Sub.
        (op.Sub(op.Add("x", "z"), "x"), "t = Add(a, b)  y = Sub(t, b)", {"x": "b", "z": "a"}),
        (op.Neg("x") | op.Abs("z").named("abs"), "y = Abs(a)", {"z": "a", "abs": "y"}),
        (op.Pow("x", 2), "y = Pow(a, two)", {"x": "a"}),
        (op.Mul("x", scalar("k")), "y = Mul(s, a)", {"x": "a", "k": "s"}),
        (op.Mul("x", constant("k")), "y = Mul(s, a)", None),
        (op.Max("x", "z"), "y = Max(a, b, s)", None),
        (op.Max("x", ...), "y = Max(a, b, s)", {"x": "a"}),
        (op.Clip("x", optional("low")), "y = Clip(a)", {"x": "a", "low": None}),
        (op.Elu("x", alpha=capture("alpha")), "y = Elu(a)", {"x": "a", "alpha": 1.0}),
        (op.Elu("x", alpha=0.1), "y = Elu<alpha = 0.1>(a)", {"x": "a"}),
        (
            op.Neg(op.Abs("x")),
            "t = Abs(a)  c = Cast<to = 1>(t)  d = Dropout(c)  y = Neg(d)",
            {"x": "a"},
        ),
        (op.Neg(op.Abs("x")), "t = Abs(h)  c = Cast<to = 1>(t)  y = Neg(c)", None),
        (
            op.Neg(through(op.Abs("x"), is_widening)),
            "t = Abs(h)  c = Cast<to = 1>(t)  y = Neg(c)",
            {"x": "h"},
        ),
        (op.Neg(op.Abs("x").shared()), "t = Abs(a)  u = Neg(t)  y = Add(t, u)", {"x": "a"}),
        (op.Neg("x").where(lambda g, match: g.rank(match["x"]) == 3), "y = Neg(a)", None),
        (CHAIN, "t = Sqrt(a)  y = Neg(t)", None),
    ],
)
def test_matches_and_silent_misses(pattern, body, captures):
    assert outcome(pattern, body) == ([captures] if captures else [], [])


def test_a_scalar_must_not_add_axes():
    pattern = op.Mul("x", scalar("k"))
    assert outcome(pattern, "y = Mul(a, deep)", outputs="float[1, n, 4] y") == ([], [])


@pytest.mark.parametrize(
    ("body", "opset"), [("y = ReduceMean(a, one)", 18), ("y = ReduceMean<axes = [-1]>(a)", 13)]
)
def test_axes_may_be_an_input_or_an_attribute(body, opset):
    pattern = op.ReduceMean("x", axes=LAST_AXIS, keepdims=1)
    assert outcome(pattern, body, opset, "float[n, 1] y") == ([{"x": "a"}], [])


@pytest.mark.parametrize(
    ("pattern", "body", "reason"),
    [
        (op.Pow("x", 2), "y = Pow(a, nearly)", "takes 2.0001, not 2"),
        (
            op.Softmax("x", axis=LAST_AXIS),
            "y = Softmax<axis = 0>(a)",
            "has axis 0, not the last axis",
        ),
        (op.Neg(op.Abs("x")), "t = Abs(a)  u = Neg(t)  y = Add(t, u)", "makes 'y' also reads 't'"),
        (
            op.Neg(op.Abs("x").named("size")),
            "y = Abs(a)  u = Neg(y)",
            "gives the size as an output",
        ),
        (op.Neg("x").where(lambda g, match: False, "it is Monday"), "y = Neg(a)", "it is Monday"),
        (
            CHAIN,
            "t = Tanh(a)  u = Abs(t)  v = Sqrt(u)  y = Neg(v)",
            "reads the Tanh node that makes 't', where the pattern has Exp",
        ),
    ],
)
def test_a_near_miss_is_explained(pattern, body, reason):
    matches, (given,) = outcome(pattern, body)
    assert not matches
    assert reason in given


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: op.Ad("x", "y"),
        lambda: op.Add("x", [1, 2]),
        lambda: opwright.patterns.gelu("x", approximation="tanh"),
        lambda: rule(Stage.FUSE, capture("x")),
        lambda: rule(Stage.FUSE, CHAIN, "Add"),
    ],
)
def test_a_mistake_in_a_pattern_is_refused_at_once(mistake):
    with pytest.raises(opwright.DefinitionError):
        mistake()
