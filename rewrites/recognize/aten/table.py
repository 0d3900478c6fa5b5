"""An ATen operator is one entry: its name, its NumPy meaning and how to write it in ONNX.

Both functions take the operator's arguments as PyTorch declares them. Exporters pass those as
inputs or, in older files, as attributes, which arrive as constants under their names.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.models.graphs import attribute_values, to_array
from opwright.ops.graph.builder import Decline
from opwright.rewrites.rule import Replacement, Rule, Site, Stage

_BOOKKEEPING = ("operator", "overload_name", "_outputs")


def aten(name: str, reference: Callable[..., Any]) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of `convert(g, *arguments)`, for the operator and for its in-place form.

    A reference returns an array, a tuple of outputs, or a list for one output that is a sequence.
    """

    def make(convert: Callable[..., Replacement]) -> Rule:
        signature = inspect.signature(convert)

        def apply(g: Site, node: ir.Node) -> Replacement:
            keywords = {key: g.const(value) for key, value in _keywords(node).items()}
            try:
                signature.bind(g, *node.inputs, **keywords)
            except TypeError as error:
                raise Decline(f"its arguments are not those of aten::{name}: {error}") from error
            return convert(g, *node.inputs, **keywords)

        def evaluate(node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
            result = reference(*inputs, **_keywords(node))
            return result if isinstance(result, tuple) else [result]

        roots = (f"aten::{name}", f"aten::{name}_")
        summary = f"Recognise PyTorch's {name}."
        return Rule(
            f"aten-{name.replace('_', '-')}", summary, Stage.RECOGNIZE, roots, apply, evaluate
        )

    return make


def _keywords(node: ir.Node) -> dict[str, Any]:
    return {
        key: to_array(value) if isinstance(value, ir.TensorProtocol) else np.asarray(value)
        for key, value in attribute_values(node).items()
        if key not in _BOOKKEEPING
    }
