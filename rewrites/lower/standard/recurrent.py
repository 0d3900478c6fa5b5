"""Recurrent layers whose batch axis comes first."""

import onnx_ir as ir

from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

# X and the initial states.
_BATCHED_INPUTS = (0, 5, 6)
_SWAP = [1, 0, 2]


@rule(Stage.LOWER, "GRU", "LSTM", "RNN")
def recurrence_with_time_first(g: Site, node: ir.Node) -> Replacement:
    """Run a batch-first recurrent layer between transposes."""
    if not node.attributes.get_int("layout", 0):
        return None
    inputs = [
        g.Transpose(value, perm=_SWAP) if value and position in _BATCHED_INPUTS else value
        for position, value in enumerate(node.inputs)
    ]
    attributes = [each for each in node.attributes.values() if each.name != "layout"]
    steps, *states = g.emit("", node.op_type, inputs, attributes, len(node.outputs))
    return [g.Transpose(steps, perm=[2, 0, 1, 3]), *(g.Transpose(s, perm=_SWAP) for s in states)]
