"""Each spelling is replaced from its canonical inputs alone, and must give what it gave before."""

import warnings

import numpy as np
import onnx
import pytest
import torch

import opwright
from opwright import Stage, rule
from opwright.patterns import capture, gelu, layer_norm, optional, rms_norm, rotary, silu
from tests.support import assert_same, parse, run_stock

F = torch.nn.functional
EPSILON = capture("epsilon")


def define_rules():
    """They write spellings that no pattern matches again."""

    def normalized(g, x, m):
        mean_square = g.ReduceMean(g.Mul(x, x), [-1])
        return g.Einsum(
            g.Div(x, g.Sqrt(g.Sum(mean_square, m["epsilon"]))), m["scale"], equation="...i,i->...i"
        )

    @rule(Stage.FUSE, layer_norm("x", "scale", optional("bias"), epsilon=EPSILON))
    def found_layer_norm(g, m):
        return g.Sum(normalized(g, g.Sub(m["x"], g.ReduceMean(m["x"], [-1])), m), m["bias"] or 0)

    @rule(Stage.FUSE, rms_norm("x", "scale", epsilon=EPSILON))
    def found_rms_norm(g, m):
        return normalized(g, m["x"], m)

    @rule(Stage.FUSE, gelu("x", approximate=capture("form")))
    def found_gelu(g, m):
        x = m["x"]
        cubic = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3), 0.044715)), (2 / np.pi) ** 0.5)
        step = g.Tanh(cubic) if m["form"] == "tanh" else g.Erf(g.Mul(x, 0.5**0.5))
        return g.Mul(x, g.Mean(step, 1))

    @rule(Stage.FUSE, silu("x"))
    def found_silu(g, m):
        return g.Div(m["x"], g.Sum(g.Exp(g.Neg(m["x"])), 1))

    @rule(Stage.FUSE, rotary("x", "cos", "sin"))
    def found_rotary(g, m):
        first, second = g.split(m["x"], [4, 4], -1, 2)
        turned = g.Concat(g.Neg(second), first, axis=-1)
        return g.Sum(g.Mul(m["x"], m["cos"]), g.Mul(turned, m["sin"]))


def found_in(model):
    """Without a rule, nothing may change. With one, the results must not."""
    options = {"fuse": True, "verify": False, "skip": ["fuse-norm", "write-fixed-size"]}
    unfused = opwright.rewrite(model, **options)
    assert unfused.report.changes == []
    define_rules()
    result = opwright.rewrite(model, **options)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 5, 8), np.float32)}
    if len(model.graph.input[0].type.tensor_type.shape.dim) == 3:
        feeds["x"] = feeds["x"][0]
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 1e-5)
    return [(each.rule.removeprefix("found-"), each.count) for each in result.report.changes]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = torch.nn.LayerNorm(8), torch.nn.Parameter(torch.randn(8))
        torch.nn.init.normal_(self.norm.weight), torch.nn.init.normal_(self.norm.bias)
        self.angles = torch.randn(5, 8)

    def forward(self, x):
        x = F.gelu(self.norm(x)) - F.gelu(x, approximate="tanh") - F.silu(x)
        x = self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-2))
        half = x.shape[-1] // 2
        turned = torch.cat((-x[..., half:], x[..., :half]), -1)
        return x * self.angles.cos() + turned * self.angles.sin()


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 14), (False, 20), (True, 18), (True, 23)])
def test_what_torch_exports(dynamo, opset, tmp_path):
    torch.manual_seed(0)
    path, axes = tmp_path / "model.onnx", {"x": {0: "batch"}}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Block().eval(),
            (torch.randn(2, 3, 5, 8),),
            path,
            input_names=["x"],
            dynamo=dynamo,
            opset_version=opset,
            **options,
        )
    found = dict(found_in(onnx.load(path)))
    assert found == {"layer-norm": 1, "gelu": 2, "silu": 1, "rms-norm": 1, "rotary": 1}


def model_of(body, shape="[3, 5, 8]", outputs="y"):
    results = ", ".join(f"float{shape} {name}" for name in outputs)
    model = parse(f"g (float{shape} x) => ({results}) {{ {body} }}", 23, 11, ["com.microsoft"])
    random = np.random.default_rng(1)
    shapes = {"w": 8, "b": 8, "c": 8, "skip": (3, 5, 8), "cos": (9, 4), "sin": (9, 4)}
    arrays = {name: random.standard_normal(each, np.float32) for name, each in shapes.items()}
    arrays["at"] = random.integers(0, 9, (2, 5))
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays.values(), arrays))
    return model


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("y = RMSNormalization<epsilon = 0.1>(x, w)", "rms-norm"),
        ("y = SimplifiedLayerNormalization(x, w)", "rms-norm"),
        ("y = com.microsoft.SkipLayerNormalization(x, skip, w, b, c)", "layer-norm"),
        ("y = LayerNormalization(x, w)", "layer-norm"),
        ("y = com.microsoft.BiasGelu(x, b)", "gelu"),
        ("y = com.microsoft.FastGelu(x)", "gelu"),
        ("y = com.microsoft.QuickGelu<alpha = 1.0>(x)", "silu"),
        ("y = com.microsoft.QuickGelu(x)", None),
        ("y = RMSNormalization<axis = 1>(x, w)", None),
    ],
)
def test_single_nodes(body, name):
    assert found_in(model_of(body)) == ([(name, 1)] if name else [])


def test_a_skip_norm_still_gives_its_sum():
    body = "y, , , z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, skip, w, b)"
    assert found_in(model_of(body, outputs="yz")) == [("rms-norm", 1)]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("y = RotaryEmbedding(x, cos, sin, at)", 1),
        ("y = com.microsoft.RotaryEmbedding(x, at, cos, sin)", 1),
        ("y = RotaryEmbedding<interleaved = 1>(x, cos, sin, at)", 0),
    ],
)
def test_rotary_ops(body, count):
    assert found_in(model_of(body, "[2, 3, 5, 8]")) == [("rotary", 1)] * count


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("rms_norm(x, size, w)", "rms-norm"),
        ("layer_norm(x, size, w, b)", "layer-norm"),
        ("gelu(x)", "gelu"),
    ],
)
def test_aten_nodes(call, name):
    model = model_of(f"size = Constant<value = int64[1] {{8}}>()  y = org.pytorch.aten.{call}")
    model.opset_import[0].version = 14
    model.opset_import.add(domain="org.pytorch.aten", version=1)
    assert found_in(opwright.rewrite(model).to_proto()) == [(name, 1)]


def test_a_float16_norm_that_computes_in_float32():
    inputs = []

    @rule(Stage.FUSE, rms_norm("x", "scale", epsilon=EPSILON))
    def probe(g, m):
        inputs.append((m["x"].name, m["scale"].name, m["epsilon"]))

    model = parse("""g (float16[n, 8] x, float16[8] w) => (float16[n, 8] y)
        <float two = {2}, float tiny = {0.25}, int64[1] last = {-1}> {
        wide = Cast<to = 1>(x)  a = Pow(wide, two)  b = ReduceMean(a, last)  c = Add(b, tiny)
        d = Sqrt(c)  e = Reciprocal(d)  f = Mul(wide, e)  h = Cast<to = 10>(f)  y = Mul(w, h) }""")
    opwright.rewrite(model, fuse=True, verify=False)
    assert inputs == [("x", "w", 0.25)]
