"""Bounds on a model's structure, past which work on it would crash or never end."""

import graphlib
from collections.abc import Sized

import onnx_ir as ir

from opwright.models.errors import InputError
from opwright.models.graphs import nested_graphs, subgraphs

HIGHEST_RANK = 64  # NumPy's
DEEPEST_NESTING = 30  # a few more, and protobuf cannot read the file
MOST_CALLED_NODES = 2_000_000


def check_rank(name: str | None, shape: Sized | None) -> None:
    if shape is not None and len(shape) > HIGHEST_RANK:
        raise InputError(f"{name!r} has {len(shape)} axes, and the limit is {HIGHEST_RANK}")


def check_nesting(model: ir.Model) -> None:
    level = [model.graph, *(function.graph for function in model.functions.values())]
    for _ in range(DEEPEST_NESTING + 1):
        level = [body for graph in level for node in graph for body in subgraphs(node)]
    if level:
        raise InputError(f"subgraphs are nested over {DEEPEST_NESTING} deep, which is the limit")


def check_calls(model: ir.Model) -> None:
    """Refuse recursion, and functions whose nested calls expand to a vast graph."""
    if not model.functions:
        return
    bodies = {key: _ops_in(function.graph) for key, function in model.functions.items()}
    callees = {key: [op for op in body if op in bodies] for key, body in bodies.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            sizes[key] = sum(1 + sizes.get(op, 0) for op in bodies[key])
    except graphlib.CycleError as error:
        _, name, _ = error.args[1][0]
        raise InputError(
            f"the function {name!r} is recursive, which ONNX forbids; write it as a Loop"
        ) from error
    if sum(sizes.get(op, 0) for op in _ops_in(model.graph)) > MOST_CALLED_NODES:
        raise InputError(
            f"the calls of functions expand to over {MOST_CALLED_NODES:,} nodes, which is the limit"
        )


def _ops_in(root: ir.Graph) -> list[ir.OperatorIdentifier]:
    return [node.op_identifier() for graph in nested_graphs(root) for node in graph]
