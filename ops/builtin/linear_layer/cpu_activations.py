"""The activations, on vectors. Each gives NaN where its formula in ONNX does."""

from typing import Any, get_args

import numpy as np

from opwright.graph.gelu import TANH_CUBIC, TANH_SLOPE, normal_tail
from opwright.ops.builtin.linear_layer.activations import Name
from opwright.ops.kernel import simd
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import ONE, ZERO, exp, fma, larger, magnitude

NO_ACTIVATION = get_args(Name).index("none")
_RELU, _GELU, _GELU_TANH, _SILU = map(get_args(Name).index, ("relu", "gelu", "gelu_tanh", "silu"))
# Past this, erf is 1 in float32.
_END_OF_TAIL = np.float32(5.6)
# 1 + tanh(z) = 2 * sigmoid(2 * z)
_LINEAR, _CUBIC = np.float32(2 * TANH_SLOPE), np.float32(2 * TANH_SLOPE * TANH_CUBIC)


def _log_of_tail_series(degree: int) -> tuple[np.float32, ...]:
    """Highest power first, and weighted so that the tail itself has the least error."""
    points = np.linspace(0, float(_END_OF_TAIL), 200)
    tail = normal_tail(points)
    return tuple(map(np.float32, np.polyfit(points, np.log(tail), degree, w=tail + 1e-5)))


_C7, _C6, _C5, _C4, _C3, _C2, _C1, _C0 = _log_of_tail_series(7)


@jit_inline
def _normal_below(x: Any) -> Any:
    size = magnitude(x)
    series = fma(fma(fma(fma(size, _C7, _C6), size, _C5), size, _C4), size, _C3)
    tail = exp(fma(fma(fma(series, size, _C2), size, _C1), size, _C0))
    tail = simd.select(size < _END_OF_TAIL, tail, ZERO)
    return simd.select(x > ZERO, ONE - tail, tail)


@jit_inline
def _sigmoid(x: Any) -> Any:
    odds = exp(ZERO - magnitude(x))
    return simd.select(x > ZERO, ONE, odds) / (ONE + odds)


@jit_inline
def activate(x: Any, code: int) -> Any:
    if code == _RELU:
        return larger(ZERO, x)
    if code == _GELU:
        return x * _normal_below(x)
    if code == _GELU_TANH or code == _SILU:  # noqa: SIM109 (`in` compiles to a loop)
        return x * _sigmoid(x if code == _SILU else x * fma(x * x, _CUBIC, _LINEAR))
    return x
