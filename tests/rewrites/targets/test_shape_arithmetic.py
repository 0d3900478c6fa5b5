"""The int64 arithmetic that a provider of onnxruntime is meant to leave on the CPU."""

import numpy as np
import pytest

import opwright
from opwright.models.errors import RunError
from opwright.tools.targets.environments import process_of
from tests.rewrites.lower.single_node import normal
from tests.support import assert_same, parse, run_stock

CONSTANTS = "<int64[1] one = {1}, int64[1] zero = {0}, int64[1] rest = {-1}>"
FEEDS = {"x": normal(2, 3), "ids": np.array([[1, 0, 1], [1, 1, 0]])}
ON_THE_CPU = {
    "sizes": "s = Shape(x) n = Gather(s, zero) m = Mul(n, one) t = Concat<axis=0>(rest, m)"
    " y = Reshape(x, t)",
    "a mask's length": "n = ReduceSum(ids, one) m = Sub(n, one) f = Cast<to=1>(m) y = Mul(x, f)",
    "positions": "c = CumSum(ids, one) p = Sub(c, one) y = GatherElements<axis=1>(x, p)",
}
DATA = {
    "from the GPU": ("float", "n = ArgMax(x) m = Add(n, one) y = Cast<to=1>(m)"),
    "for the caller": ("int64", "n = Add(ids, one) y = Mul(n, n)"),
    "a product": ("float", "t = Transpose(ids) n = MatMul(ids, t) f = Cast<to=1>(n) y = Neg(f)"),
}


def model_of(body, result="float"):
    return parse(f"g (float[B, S] x, int64[B, S] ids) => ({result}[?, ?] y) {CONSTANTS} {{{body}}}")


@pytest.mark.parametrize("body", ON_THE_CPU.values(), ids=ON_THE_CPU)
def test_it_needs_no_kernel(body):
    assert not opwright.check(model_of(body), "webgpu").findings


@pytest.mark.parametrize(("result", "body"), DATA.values(), ids=DATA)
def test_other_int64_still_does(result, body):
    check = opwright.check(model_of(body, result), "webgpu")
    assert not check
    assert all("int64" in each.cause for each in check.findings)


def test_a_chain_deeper_than_the_stack():
    steps = " ".join(f"n{at + 1} = Add(n{at}, one)" for at in range(1500))
    body = f"n0 = Neg(ids) {steps} f = Cast<to=1>(n1500) y = Mul(x, f)"
    assert opwright.check(model_of(body), "webgpu")


@pytest.mark.slow
@pytest.mark.parametrize("body", ON_THE_CPU.values(), ids=ON_THE_CPU)
def test_webgpu_runs_it_beside_the_cpu_only(body):
    model, process = model_of(body), process_of("webgpu")
    try:
        process.load(model_of("y = Neg(x)"))
    except RunError:
        pytest.skip("WebGPU needs a GPU, or Mesa 25 for its software adapter")
    with pytest.raises(RunError, match="fallback to CPU"):
        process.load(model)
    assert_same(process.load(model, allows_cpu=True)(FEEDS), run_stock(model, FEEDS), 1e-6)
