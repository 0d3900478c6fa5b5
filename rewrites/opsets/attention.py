"""Attention's wholly masked rows, on which onnxruntime's kernel and ONNX's body differ."""

import math

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.facts import constant_of
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name
from opwright.models.providers import CPU_PROVIDER
from opwright.rewrites.targets.onnxruntime_cpu import registered_kernels

_MASKED_SCORES_MODE = 2


def hides_at_lowest(node: ir.Node, opset: int) -> bool:
    """Whether a query gives zeros if its mask is the dtype's lowest number for every key.

    That is so on onnxruntime's kernel. Without one, it runs ONNX's body, which gives an average.
    """
    query, _, _, mask = (*node.inputs, None, None, None, None)[:4]
    return (
        element_type(mask) in (dtypes.FLOAT32, dtypes.FLOAT16)
        and element_type(mask) == element_type(query)
        and any(opset in each.opsets for each in registered_kernels(CPU_PROVIDER, "", "Attention"))
    )


def is_lowest(g: Builder, mask: Value) -> Value:
    lowest = np.finfo(g.dtype(mask)).min
    return g.Less(mask, np.nextafter(lowest, np.zeros_like(lowest)))


def with_infinite_lowest(g: Builder, mask: Value) -> Value:
    """For float32, whose next number is so much higher that the lowest has no weight beside it."""
    return g.Where(is_lowest(g, mask), -math.inf, mask)


def loses_its_zeros(node: ir.Node, source: int, opset: int) -> bool:
    """Whether such rows would become averages at the new opset."""
    if op_name(node) != "Attention" or hides_at_lowest(node, opset):
        return False
    if not hides_at_lowest(node, source):
        return False
    known = constant_of(node.inputs[3])
    return known is None or bool((known == np.finfo(known.dtype).min).any())


def takes_an_infinite_mask(node: ir.Node) -> bool:
    """Whether -inf in place of the lowest number changes nothing but those rows."""
    mode = node.attributes.get_int("qk_matmul_output_mode")
    gives_masked_scores = len(node.outputs) > 3 and mode == _MASKED_SCORES_MODE
    return element_type(node.inputs[3]) == dtypes.FLOAT32 and not gives_masked_scores
