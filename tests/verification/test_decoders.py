"""Right rewrites of a decoder's parts verify with no inputs, and planted defects do not."""

import numpy as np
import onnx
import pytest

import opwright
from tests.support import parse
from tests.verification.models import model

F32 = np.float32


def test_sigmoids_own_error_in_its_tail_is_allowed_for_and_another_slope_is_not():
    """Half of the columns lie where onnxruntime's Sigmoid has one digit or none."""

    def silu(formula, **more):
        text = f"""g (float[2, 128] x) => (float[2, 128] y) {{
            small = Tanh(x)  h = Add(small, shift)  {formula}  y = Mul(h, s) }}"""
        return model(text, shift=np.tile(F32([2, -15]), 64), **more)

    def spelled_out(slope):
        formula = "n = Mul(h, slope)  e = Exp(n)  d = Add(e, one)  s = Reciprocal(d)"
        return silu(formula, slope=F32(-slope), one=F32(1))

    original = silu("s = Sigmoid(h)")
    assert "value by value" in opwright.verify(original, spelled_out(1)).detail
    assert opwright.verify(original, spelled_out(1.002)).status == "mismatch"


def attention_layer():
    layer = parse(
        """g (float[b, t, 128] x, int64[b, total] attention_mask,
              float[b, 2, p, 16] past_key, float[b, 2, p, 16] past_value)
            => (float[b, t, 64] y, float[b, 2, total, 16] k, float[b, 2, total, 16] v)
            <int64[1] axes = {1}, int64 one = {1}> {
            count = ReduceSum<keepdims = 0>(attention_mask, axes)
            place = Sub(count, one)  last = Cast<to = 6>(place)
            shape = Shape(attention_mask)  size = Gather(shape, one)  all = Cast<to = 6>(size)
            y, k, v = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = 100>
                (x, "", "", past_key, past_value, last, all, cos, sin) }""",
        domains=["com.microsoft"],
    )
    angles = np.arange(512, dtype=F32)[:, None] * F32(0.5) ** np.arange(8, dtype=F32)
    for name, table in (("cos", np.cos(angles)), ("sin", np.sin(angles))):
        layer.graph.initializer.append(onnx.numpy_helper.from_array(table, name))
    return layer


@pytest.mark.parametrize("defect", [{"window": 101}, {"scale": 0.251}, {"interleaved": 1}], ids=str)
def test_a_wrong_attribute_of_cached_attention_is_caught(defect):
    """Only the node changes and not its stored body, so it is the kernel's run that is judged."""
    result = opwright.rewrite(attention_layer(), fuse=True)
    assert result.report.verification.status == "verified"
    fused = result.to_proto()
    (node,) = (each for each in fused.graph.node if each.domain == "opwright")
    kept = [each for each in node.attribute if each.name not in defect]
    del node.attribute[:]
    node.attribute.extend([*kept, *(onnx.helper.make_attribute(*pair) for pair in defect.items())])
    assert opwright.verify(attention_layer(), fused).status == "mismatch"
