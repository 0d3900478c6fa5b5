"""Layer norms and RMS norms on the Norm kernel. The oracle is PyTorch in float64."""

import numpy as np
import pytest
import torch

import opwright
from tests.support import assert_same, op_types, run_stock, run_with_kernels
from tests.verification.models import F32, model, normal

FEATURES = 70
WEIGHTS = {
    "scale": normal(FEATURES),
    "bias": normal(FEATURES, seed=1),
    "eps": F32(1e-3),
    "two": F32(2),
}
ROOT = (
    "q = Pow(d, two)  v = ReduceMean<axes = [-1]>(q)  w = Add(v, eps)  r = Sqrt(w)  n = Div(d, r)"
)
SPELLINGS = {
    "op": (17, "y = LayerNormalization<epsilon = 1e-3>(h, scale, bias)"),
    "layer": (
        11,
        f"u = ReduceMean<axes = [-1]>(h)  d = Sub(h, u)  {ROOT}"
        "  s = Mul(n, scale)  y = Add(s, bias)",
    ),
    "rms": (14, f"d = Identity(h)  {ROOT}  y = Mul(scale, n)"),
}


def normed(spelling, before="h = Add(x, t)", other=f"B, L, {FEATURES}", outputs=""):
    opset, nodes = SPELLINGS[spelling]
    head = (
        f"g (float[B, L, {FEATURES}] x, float[{other}] t) => (float[B, L, {FEATURES}] y{outputs})"
    )
    return model(f"{head} {{ {before}  {nodes} }}", opset, **WEIGHTS)


def by_torch(spelling, h):
    h, scale, bias = (
        torch.from_numpy(each).double() for each in (h, *map(WEIGHTS.get, ("scale", "bias")))
    )
    if spelling == "rms":
        return torch.nn.functional.rms_norm(h, (FEATURES,), scale, 1e-3).float().numpy()
    return torch.nn.functional.layer_norm(h, (FEATURES,), scale, bias, 1e-3).float().numpy()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_norm_fuses_with_its_residual(spelling):
    result = opwright.rewrite(normed(spelling), fuse=True)
    assert op_types(result) == ["Norm"]
    assert result.report.opset == SPELLINGS[spelling][0]
    x, t = normal(2, 300, FEATURES) + F32(30), normal(2, 300, FEATURES, seed=1)
    x[0, 3, 5] = np.nan
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, {"x": x, "t": t}), [by_torch(spelling, x + t)], 3e-4)


@pytest.mark.parametrize(
    "options", [{"other": f"1, L, {FEATURES}"}, {"outputs": f", float[B, L, {FEATURES}] h"}]
)
def test_a_sum_that_broadcasts_or_is_read_elsewhere_stays(options):
    assert op_types(opwright.rewrite(normed("op", **options), fuse=True)) == ["Add", "Norm"]
