"""Integer kernels round inside, where a right float form may land on the other side of a tie."""

import numpy as np
import pytest

import opwright
from tests.verification.models import F32, model

HEAD = "g (float[2, 8, 40, 40] x) => (float[2, 8, 20, 20] y) { q = QuantizeLinear(x, s, z)\n"
WINDOW = "<kernel_shape = [2, 2], strides = [2, 2]>"
GRID = {"s": F32(0.03), "z": np.uint8(128)}


def original():
    text = f"p = com.microsoft.QLinearAveragePool{WINDOW}(q, s, z, s, z)"
    return model(f"{HEAD}{text}\n y = DequantizeLinear(p, s, z) }}", **GRID)


def in_floats(factor=1, offset=0):
    """A quarter of the means are ties, which the kernel breaks by its own rounding errors."""
    text = f"""whole = Cast<to = 1>(q)
        means = AveragePool{WINDOW}(whole)
        scaled = Mul(means, factor)
        shifted = Add(scaled, offset)
        rounded = Round(shifted)
        p = Cast<to = 2>(rounded)
        y = DequantizeLinear(p, s, z) }}"""
    return model(HEAD + text, factor=F32(factor), offset=F32(offset), **GRID)


def test_ties_may_fall_either_way():
    outcome = opwright.verify(original(), in_floats())
    assert outcome and outcome.largest_error > 0


@pytest.mark.parametrize("defect", [{"offset": 1}, {"factor": 1.01}])
def test_a_wrong_zero_point_or_scale_is_caught(defect):
    assert opwright.verify(original(), in_floats(**defect)).status == "mismatch"


def gelu_layer(form):
    """Half of the columns lie in the tail, where onnxruntime's Gelu has only a few digits."""
    text = f"""g (float[6, 128] x) => (float[6, 128] y) {{ small = Tanh(x)  p = MatMul(small, w)
        h = Add(p, shift)  y = Gelu<approximate = "{form}">(h) }}"""
    return model(text, 20, w=np.eye(128, dtype=F32), shift=np.tile(F32([2, -4.5]), 64))


def test_gelus_own_error_in_its_tail_is_allowed_for_and_another_formula_is_not():
    original = gelu_layer("none")
    assert "value by value" in opwright.rewrite(original, fuse=True).report.verification.detail
    assert opwright.verify(original, gelu_layer("tanh")).status == "mismatch"
