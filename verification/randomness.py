"""Making a model that draws random numbers draw the same ones on every run, to compare it."""

from collections.abc import Callable

import onnx_ir as ir

from opwright.models.graphs import RANDOM_OPS, all_nodes, op_name
from opwright.models.runners import Runner


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model) if op_name(node) in RANDOM_OPS and _may_draw(node)]


def draws_random_numbers(model: ir.Model) -> bool:
    return bool(_random_nodes(model))


def _may_draw(node: ir.Node) -> bool:
    """Dropout draws only in training."""
    if node.op_type != "Dropout":
        return True
    if len(node.inputs) < 3 or (training := node.inputs[2]) is None:
        return False
    known = ir.convenience.get_const_tensor(training)
    return known is None or bool(known.numpy().any())


def repeatable(model: ir.Model, open_model: Callable[[ir.Model], Runner]) -> Runner:
    """Without a seed, onnxruntime takes one from the node's position, which a rewrite changes."""
    if not draws_random_numbers(model):
        return open_model(model)
    seeded = model.clone()
    for node in _random_nodes(seeded):
        seed = ir.AttrInt64("seed", 1) if node.op_type == "Dropout" else ir.AttrFloat32("seed", 1)
        node.attributes.setdefault("seed", seed)
    unused = [open_model(seeded)]
    # A session's generators carry on from one run to the next.
    return lambda feeds: (unused.pop() if unused else open_model(seeded))(feeds)
