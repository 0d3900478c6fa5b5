"""Operators that work along axes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.graph.builder import Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.shapes import require
from opwright.rewrites.engine.rule import Replacement, Rule, Site
from opwright.rewrites.recognize.aten.arithmetic import extreme
from opwright.rewrites.recognize.aten.layout import axis_of, swap_axes
from opwright.rewrites.recognize.aten.promotion import (
    evaluate,
    result_type,
    scalar_type,
    to_array,
    write,
)
from opwright.rewrites.recognize.aten.table import aten


def reduce(g: Site, op_type: str, x: Value, dims: list[int] | None, keepdim: bool) -> Value:
    """Over all axes if there are no `dims`."""
    if g.shape(x) == ():
        return x
    axes = [[axis_of(g, x, dim) for dim in dims]] if dims else []
    return g.multi(op_type, 1, x, *axes, keepdims=int(keepdim))[0]


def _exact_sum(g: Site, x: Value, dims: list[int] | None, keepdim: bool) -> Value:
    """onnxruntime's ReduceSum takes int64 through float64, and its CumSum does not."""
    axes = [axis_of(g, x, dim) for dim in dims or range(g.rank(x))]
    for axis in axes:
        zeros = g.Mul(reduce(g, "ReduceSum", x, [axis], True), 0)  # for an empty axis
        x = g.Gather(g.CumSum(g.Concat(zeros, x, axis=axis), axis), [-1], axis=axis)
    return x if keepdim else g.Squeeze(x, axes)


def _count(g: Site, x: Value, dims: list[int] | None) -> Value:
    """How many elements each result is reduced from, in the dtype of `x`."""
    sizes = [g.scalar(g.size(x, dim)) for dim in dims or ()] if g.shape(x) != () else []
    return g.cast(functools.reduce(g.Mul, sizes or [g.Size(x)]), g.dtype(x))


def _sum(g: Site, x: Value, dims: list[int] | None, keepdim: bool) -> Value:
    if g.dtype(x) == dtypes.INT64 and g.shape(x):
        return _exact_sum(g, x, dims, keepdim)
    return reduce(g, "ReduceSum", x, dims, keepdim)


def _mean(g: Site, x: Value, dims: list[int] | None, keepdim: bool) -> Value:
    """The mean of no elements is NaN in PyTorch, and 0 in onnxruntime's ReduceMean."""
    if g.constant(count := _count(g, x, dims)):
        return reduce(g, "ReduceMean", x, dims, keepdim)
    return g.Div(reduce(g, "ReduceSum", x, dims, keepdim), count)


def _axes(x: Array, dims: list[int] | None) -> tuple[int, ...] | None:
    return tuple(dims) if dims and x.ndim else None


def _sum_type(dtype: DType) -> DType:
    return dtype if dtypes.is_float(dtype) else dtypes.INT64


def _totalling(name: str, function: Callable[..., Any], make: Callable[..., Value]) -> Rule:
    def total_type(own: DType, code: int | None) -> DType:
        dtype = scalar_type(code, own if name == "mean" else _sum_type(own))
        require(name != "mean" or dtypes.is_float(dtype), "a mean needs a floating-point dtype")
        return dtype

    def reference(x: Array, code: int | None, dims: list[int] | None, keepdim: bool) -> Array:
        dtype = total_type(x.dtype, code)
        options = {"axis": _axes(x, dims), "keepdims": keepdim}
        return evaluate(lambda wide: function(wide, **options), dtype, to_array(x, dtype))

    def convert(
        g: Site, x: Value, dtype: int | None, dim: list[int] | None, keepdim: bool = False
    ) -> Replacement:
        result = total_type(g.dtype(x), dtype)
        return write(g, lambda wide: make(g, wide, dim, keepdim), result, g.cast(x, result))

    return aten(name, reference)(convert)


def _quantifier(name: str, function: Callable[..., Any]) -> Rule:
    def answer_type(dtype: DType) -> DType:
        return dtype if dtype == dtypes.UINT8 else dtypes.BOOL

    def reference(x: Array, dims: list[int] | None, keepdim: bool) -> Array:
        axes = () if dims == [] else _axes(x, dims)
        return to_array(function(x != 0, axes, keepdims=keepdim), answer_type(x.dtype))

    def convert(g: Site, x: Value, dim: list[int] | None, keepdim: bool = False) -> Replacement:
        truth = g.cast(x, dtypes.BOOL)
        if dim == []:  # no axes here, though for other reductions it means all of them
            return g.cast(truth, answer_type(g.dtype(x)))
        witnesses = g.cast(truth if name == "any" else g.Not(truth), dtypes.INT64)
        found = g.Greater(reduce(g, "ReduceSum", witnesses, dim, keepdim), 0)
        return g.cast(found if name == "any" else g.Not(found), answer_type(g.dtype(x)))

    return aten(name, reference)(convert)


def _extremes(
    word: str, function: Callable[..., Any], finder: Callable[..., Any], pairwise: np.ufunc
) -> list[Rule]:
    title = word.title()

    def values(x: Array, dims: list[int] | None, keepdim: bool) -> Array:
        return evaluate(lambda wide: function(wide, _axes(x, dims), keepdims=keepdim), x.dtype, x)

    def places(x: Array, dim: int | None, keepdim: bool) -> Array:
        return to_array(finder(x, dim, keepdims=keepdim), dtypes.INT64)

    def write_values(g: Site, x: Value, dims: list[int] | None, keepdim: bool) -> Value:
        if not dtypes.is_float(g.dtype(x)):
            return g.cast(
                reduce(g, f"Reduce{title}", g.cast(x, dtypes.INT64), dims, keepdim), g.dtype(x)
            )
        # onnxruntime skips a NaN, and PyTorch gives it.
        nans = reduce(g, "ReduceSum", g.Where(g.IsNaN(x), x, 0), dims, keepdim)
        return g.Sub(reduce(g, f"Reduce{title}", x, dims, keepdim), nans)

    def write_places(g: Site, x: Value, dim: int, keepdim: bool) -> Value:
        if g.shape(x) == ():
            return g.const(0)
        options = {"axis": axis_of(g, x, dim), "keepdims": int(keepdim)}
        if not dtypes.is_float(g.dtype(x)):
            return g.multi(f"Arg{title}", 1, g.cast(x, dtypes.INT64), **options)[0]
        nans = g.cast(g.IsNaN(x), dtypes.INT32)
        has_nan = g.cast(reduce(g, "ReduceSum", nans, [dim], keepdim), dtypes.BOOL)
        return g.Where(has_nan, g.ArgMax(nans, **options), *g.multi(f"Arg{title}", 1, x, **options))

    @aten(f"a{word}", values)
    def over_axes(g: Site, x: Value, dim: list[int] | None, keepdim: bool) -> Replacement:
        return write_values(g, x, dim, keepdim)

    @aten(f"arg{word}", places)
    def position(g: Site, x: Value, dim: int | None, keepdim: bool) -> Replacement:
        if dim is not None:
            return write_places(g, x, dim, keepdim)
        place = write_places(g, g.Reshape(x, [-1]), 0, False)
        return g.Reshape(place, np.ones(g.rank(x), np.int64)) if keepdim else place

    def any_overload(x: Array, other: Array | None, dim: int | None, keepdim: bool) -> Any:
        if other is not None:
            return evaluate(pairwise, result_type(x, other), x, other)
        if dim is None:
            return values(x, None, False)
        return values(x, [dim], keepdim), places(x, dim, keepdim)

    @aten(word, any_overload)
    def overloaded(
        g: Site, x: Value, other: Value | None, dim: int | None, keepdim: bool = False
    ) -> Replacement:
        if other is not None:
            return extreme(g, title, result_type(x, other), x, other)
        if dim is None:
            return write_values(g, x, None, False)
        return [write_values(g, x, [dim], keepdim), write_places(g, x, dim, keepdim)]

    return [over_axes, position, overloaded]


def _spread(name: str) -> Rule:
    def reference(x: Array, dims: Any, unbiased: bool, correction: Any, keepdim: bool) -> Array:
        ddof = int(unbiased) if correction is None else correction
        function = np.var if name == "var" else np.std
        return evaluate(
            lambda v: function(v, _axes(x, dims), ddof=ddof, keepdims=keepdim), x.dtype, x
        )

    def convert(
        g: Site,
        x: Value,
        dim: list[int] | None,
        unbiased: bool = True,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> Replacement:
        ddof = int(unbiased) if correction is None else correction

        def make(v: Value) -> Value:
            centred = g.Sub(v, reduce(g, "ReduceMean", v, dim, True))
            total = reduce(g, "ReduceSumSquare", centred, dim, keepdim)
            variance = g.Div(total, g.Max(g.Sub(_count(g, v, dim), ddof), 0))
            return variance if name == "var" else g.Sqrt(variance)

        if g.rank(x) == 0:
            raise Decline("its input has rank 0")
        return write(g, make, g.dtype(x), x)

    return aten(name, reference)(convert)


def softmax_of(x: Array, dim: int) -> Array:
    powers = np.exp(x - x.max(dim, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(dim, keepdims=True))


def _log_softmax_of(x: Array, dim: int) -> Array:
    shifted = x - x.max(dim, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(dim, keepdims=True)))


def along_axis(g: Site, op_type: str, x: Value, dim: int) -> Value:
    """Softmax or LogSoftmax, which before opset 13 also span all the later axes."""
    if g.shape(x) == ():
        return g.scalar(along_axis(g, op_type, g.Unsqueeze(x, [0]), dim))
    if op_type == "LogSoftmax" and g.dtype(x) == dtypes.FLOAT64:
        # onnxruntime's float64 kernel gives -inf beside an infinity, where PyTorch gives NaN.
        shifted = g.Sub(x, reduce(g, "ReduceMax", x, [dim], True))
        return g.Sub(shifted, g.Log(reduce(g, "ReduceSum", g.Exp(shifted), [dim], True)))
    if g.opset >= 13:
        return g.multi(op_type, 1, x, axis=dim)[0]
    (result,) = g.multi(op_type, 1, swap_axes(g, x, dim, -1), axis=g.rank(x) - 1)
    return swap_axes(g, result, dim, -1)


def _normalising(name: str, function: Callable[[Array, int], Array], op_type: str) -> Rule:
    def reference(x: Array, dim: int, code: int | None) -> Array:
        dtype = scalar_type(code, x.dtype)
        return evaluate(lambda wide: function(wide, dim), dtype, to_array(x, dtype))

    def convert(g: Site, x: Value, dim: int, dtype: int | None) -> Replacement:
        return along_axis(g, op_type, g.cast(x, scalar_type(dtype, g.dtype(x))), dim)

    return aten(name, reference)(convert)


def _cumsum(x: Array, dim: int, code: int | None) -> Array:
    dtype = scalar_type(code, _sum_type(x.dtype))
    return evaluate(lambda wide: np.cumsum(wide, dim).reshape(x.shape), dtype, to_array(x, dtype))


@aten("cumsum", _cumsum)
def cumsum(g: Site, x: Value, dim: int, dtype: int | None) -> Replacement:
    result = scalar_type(dtype, _sum_type(g.dtype(x)))
    x = g.cast(x, result)
    return x if g.shape(x) == () else write(g, lambda wide: g.CumSum(wide, dim), result, x)


def _vector_norm(x: Array, order: float, dims: Any, keepdim: bool, code: int | None) -> Array:
    options: Any = {"axis": _axes(x, dims), "keepdims": keepdim, "ord": order}
    return evaluate(lambda v: np.linalg.vector_norm(v, **options), scalar_type(code, x.dtype), x)


@aten("linalg_vector_norm", _vector_norm)
def vector_norm(
    g: Site, x: Value, order: float, dim: list[int] | None, keepdim: bool, dtype: int | None
) -> Replacement:
    if order not in (1, 2) or g.shape(x) == ():
        raise Decline("only the norms of order 1 and 2 along axes are known")
    result = scalar_type(dtype, g.dtype(x))
    return write(g, lambda v: reduce(g, f"ReduceL{order:.0f}", v, dim, keepdim), result, x)


RULES = [
    _totalling("sum", np.sum, _sum),
    _totalling("mean", np.mean, _mean),
    _quantifier("any", np.any),
    _quantifier("all", np.all),
    *_extremes("max", np.max, np.argmax, np.maximum),
    *_extremes("min", np.min, np.argmin, np.minimum),
    _spread("var"),
    _spread("std"),
    _normalising("softmax", softmax_of, "Softmax"),
    _normalising("log_softmax", _log_softmax_of, "LogSoftmax"),
]
