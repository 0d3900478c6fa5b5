"""The forms of onnxruntime's own ops that another runtime was found to get right.

These ops gain inputs and attributes without a new version, and other runtimes ignore what they do
not know. So a node is taken only if every part of it is listed.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from opwright.models.graphs import op_name
from opwright.rewrites.targets.quirks import (
    Quirk,
    attribute_of,
    input_at,
    is_computed,
    limit,
    size_at,
)

ANY = object()
"""In place of an attribute's values, if it may have any or be absent."""
GIVEN = object()
"""The same, if it must not be absent."""

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT)
WINDOW = dict.fromkeys(("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"), ANY)


@dataclass(frozen=True)
class Form:
    inputs: str
    """A word for each: "x" is anything, "c" stored in the file, "-" absent. "?" means optional."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The values that each may have, with None if it may be absent."""
    outputs: str = "x"
    holds: Callable[[ir.Node], bool] = lambda node: True

    def fits(self, node: ir.Node) -> bool:
        values = [each for each in (*node.inputs, *node.outputs) if each and each.name]
        floats = {each.dtype for each in values if each.dtype and each.dtype.is_floating_point()}
        return (
            any(floats <= {dtype} for dtype in _FLOATS)
            and _fit(self.inputs, node.inputs)
            and _fit(self.outputs, node.outputs)
            and node.attributes.keys() <= self.attributes.keys()
            and all(
                _is_among(attribute_of(node, name), each) for name, each in self.attributes.items()
            )
            and self.holds(node)
        )


def _fit(words: str, values: Sequence[ir.Value | None]) -> bool:
    for word, value in itertools.zip_longest(words.split(), values):
        if value is None or not value.name:
            if word in ("x", "c"):
                return False
        elif word in (None, "-") or (word[0] == "c" and is_computed(value)):
            return False
    return True


def _is_among(value: Any, allowed: Collection[Any]) -> bool:
    return allowed is ANY or (value is not None if allowed is GIVEN else value in allowed)


def by_op(forms: Mapping[str, Form | list[Form]]) -> dict[str, list[Form]]:
    """With the domain on each name, but on the one op that onnxruntime put in ONNX's."""
    return {
        op if op == "SimplifiedLayerNormalization" else f"com.microsoft::{op}": (
            each if isinstance(each, list) else [each]
        )
        for op, each in forms.items()
    }


def other_forms(runtime: str, forms: Mapping[str, Sequence[Form]]) -> Quirk:
    return limit(
        " ".join(forms),
        f"{runtime} is not known to be right with these inputs, attributes and shapes",
        lambda node: not any(form.fits(node) for form in forms[op_name(node)]),
    )


def has_whole_bytes_of_zero_points(node: ir.Node) -> bool:
    """Of a GatherBlockQuantized, whose rows are otherwise padded."""
    points, blocks = input_at(node, 3), size_at(input_at(node, 2), -1)
    if points is None or points.dtype != ir.DataType.UINT8:
        return True
    return blocks is not None and blocks * node.attributes.get_int("bits", 4) % 8 == 0


GATHER_BLOCK_QUANTIZED = dict.fromkeys(("bits", "block_size"), ANY) | {
    "gather_axis": (None, 0),
    "quantize_axis": (None, 1),
}
MATMUL_NBITS = dict.fromkeys(("K", "N", "accuracy_level", "block_size"), ANY) | {"bits": (2, 4, 8)}
ACTIVATIONS = {
    "BiasGelu": Form("x x"),
    "FastGelu": Form("x x?"),
    "Gelu": Form("x"),
    "QuickGelu": Form("x", {"alpha": ANY}),
}
