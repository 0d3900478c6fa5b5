"""Arithmetic on vectors of float32, beyond the operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from opwright.ops.kernel.native import emit_c_call, intrinsic, jit_inline
from opwright.ops.kernel.simd import (
    VECTOR_BYTES,
    Vector,
    emit_as_vector,
    emit_lanewise,
    select,
    type_suffix,
)

LANES = VECTOR_BYTES // 4
INFINITY = np.float32(np.inf)
ZERO, ONE = np.float32(0), np.float32(1)
# The exponential of anything lower is zero in float32, even as a denormal.
EXP_UNDERFLOW = np.float32(-104)

_LOG2_E = np.float32(math.log2(math.e))
# Adding this rounds to an integer, and leaves that plus the exponent's bias in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)
_LOWEST_EXPONENT = np.float32(-127 * math.log(2))


def _power_of_two_series(degree: int) -> tuple[np.float32, ...]:
    """c in 2**f = 1 + f * (c[0] + c[1] * f + ...) for |f| <= 1/2, so that 2**0 is exactly 1."""
    nodes = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2
    powers = np.vander(nodes, degree + 1, increasing=True)[:, 1:] / 2 ** nodes[:, None]
    fitted = np.linalg.lstsq(powers, 1 - 2**-nodes)[0]
    return tuple(map(np.float32, fitted))


_C1, _C2, _C3, _C4, _C5 = _power_of_two_series(5)


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where the CPU has it."""
    vector = next(kind for kind in (left, right, addend) if isinstance(kind, Vector))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        operands = [emit_as_vector(context, builder, *pair, vector) for pair in pairs]
        return emit_lanewise(builder, "fmuladd", *operands)

    return vector(left, right, addend), emit


@jit_inline
def larger(first: Any, second: Any) -> Any:
    """The maximum, or `second` if either is NaN."""
    return select(first > second, first, second)


@intrinsic
def magnitude(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, values: emit_lanewise(builder, "fabs", *values)


@intrinsic
def square_root(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, values: emit_lanewise(builder, "sqrt", *values)


def _reduction(name: str, flags: tuple[str, ...], *start: Any) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = f"llvm.vector.reduce.{name}.{type_suffix(values[0].type)}"
        call = emit_c_call(builder, function, ir.FloatType(), [*start, values[0]])
        call.fastmath.update(flags)
        return call

    return emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    return types.float32(vector), _reduction("fadd", ("reassoc",), ir.FloatType()(-0.0))


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    """The largest lane. None may be NaN."""
    return types.float32(vector), _reduction("fmax", ("nnan",))


@intrinsic
def _lowest_bits_as_exponent(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = ir.VectorType(ir.IntType(32), vector.lanes)
        return builder.bitcast(
            builder.shl(builder.bitcast(values[0], words), words(23)), values[0].type
        )

    return vector(vector), emit


@jit_inline
def exp(x: Any) -> Any:
    """For x <= 0, within 2e-7 of the result plus what an ulp of x makes. NaN stays NaN."""
    x = larger(_LOWEST_EXPONENT, x)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    fraction = fma(x, _LOG2_E, _ROUNDER - rounded)
    series = fma(fma(fma(fma(fraction, _C5, _C4), fraction, _C3), fraction, _C2), fraction, _C1)
    return fma(series, fraction, ONE) * _lowest_bits_as_exponent(rounded)
