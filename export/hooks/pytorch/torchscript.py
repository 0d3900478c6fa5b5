"""Capture under TorchScript's tracer, the exporter of `dynamo=False`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opwright.export.hooks.pytorch import calls
from opwright.export.hooks.pytorch.calls import Fill, Split
from opwright.export.hooks.pytorch.capture import NUMPY_TYPES, Capture, Cuts, scalar
from opwright.export.hooks.pytorch.views import Views
from opwright.models.dtypes import FLOAT32, ONNX_CODES
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.quantized_masked_fill.definition import QUANTIZED_MASKED_FILL
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT


class TorchScriptCapture(Capture):
    def __init__(self, keeps_views: bool) -> None:
        super().__init__(keeps_views)
        self._views = Views()

    def __torch_function__(
        self, function: calls.Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return super().__torch_function__(function, types, *self._views.current((args, kwargs)))

    def call(self, function: calls.Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            self._views.note(args[0], result, lambda other: function(other, *args[1:], **kwargs))
        return result

    def finish(self, outputs: Any) -> Any:
        return self._views.current(outputs)

    def masked_fill(self, fill: Fill) -> torch.Tensor:
        if fill.x.is_quantized:
            value = scalar(fill.value, torch.float32)
            return _traced(torch.masked_fill, _write_quantized_fill, fill.x, fill.mask, value)

        def write(g: Any, x: Any, mask: Any, value: Any) -> Any:
            result = g.op(MASKED_FILL.qualified_name, x, mask, value)
            return result.setType(g.op("Where", mask, value, x).type())

        value = scalar(fill.value, fill.x.dtype)
        return _traced(torch.masked_fill, write, fill.x, fill.mask, value)

    def overwrite(self, tensor: torch.Tensor, contents: torch.Tensor) -> torch.Tensor:
        return self._views.write(tensor, contents)

    def tensor_split(self, split: Split, cuts: Cuts) -> Sequence[torch.Tensor]:
        axis, count = split.axis, len(cuts.indices) + 1
        is_literal = all(isinstance(each, int) for each in _listed(split.cuts))
        indices = [int(index) for index in cuts.indices]
        length = int(split.x.shape[axis])
        sizes = [len(piece) for piece in np.array_split(np.arange(length), indices)]

        def compute(x: torch.Tensor, operand: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(piece.clone() for piece in x.tensor_split(indices, axis))

        def write(g: Any, x: Any, operand: Any) -> Any:
            shape = x.type().varyingSizes() or [None] * split.x.dim()
            is_static = is_literal and shape[axis] is not None
            if is_static:
                operand = g.op("Constant", value_t=torch.tensor(indices, dtype=torch.int64))
            name = TENSOR_SPLIT.qualified_name
            pieces = g.op(name, x, operand, axis_i=axis, outputs=count)
            # The exporter cannot translate many operators without their input's rank and dtype.
            for piece, size in zip(_listed(pieces), sizes, strict=True):
                dims = [*shape[:axis], size if is_static else None, *shape[axis + 1 :]]
                piece.setType(x.type().with_dtype(split.x.dtype).with_sizes(dims))
            return pieces

        return _listed(_traced(compute, write, split.x, cuts.operand))

    def piece_count(self, split: Split) -> int | None:
        if split.name == "unbind":  # the exporter's Split would fix the length
            return None
        return len(getattr(split.x, split.name)(int(split.cuts), split.axis))

    def number(self, tensor: torch.Tensor) -> Any:
        return tensor


def _write_quantized_fill(g: Any, x: Any, mask: Any, value: Any) -> Any:
    """The exporter holds a quantized tensor as a tuple of its integers, scale and zero point."""
    levels, scale, zero_point, *_ = parts = list(x.node().inputs())
    result = g.op(
        QUANTIZED_MASKED_FILL.qualified_name,
        levels,
        mask,
        value,
        g.op("Cast", scale, to_i=ONNX_CODES[FLOAT32]),
        g.op("Cast", zero_point, to_i=ONNX_CODES[NUMPY_TYPES[levels.type().dtype()]]),
        torch_rounding_i=int("fbgemm" in torch.backends.quantized.supported_engines),
    )
    result.setType(g.op("Where", mask, levels, levels).type())
    return g.op("prim::TupleConstruct", result, *parts[1:])


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else [value]


def _traced(compute: Callable[..., Any], write: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """`compute(*inputs)`, which the exporter will translate by calling `write`."""

    class Captured(torch.autograd.Function):  # type: ignore[misc]
        symbolic = staticmethod(write)

        @staticmethod
        def forward(context: Any, *inputs: torch.Tensor) -> Any:
            return compute(*inputs)

    return Captured.apply(*inputs)
