"""Recurrent layers in the forms that runtimes take."""

import onnx_ir as ir

from opwright.graph.matching import made_by, operands
from opwright.graph.sizes import size_of, size_vector
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again, count_to, is_asked_for, optional_inputs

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


@rule(Stage.LOWER, "GRU", "LSTM", "RNN")
def spell_out_initial_states(g: Site, node: ir.Node) -> Replacement:
    """Give a recurrent layer each of its initial states, as a tensor of its own."""
    if not is_asked_for(g, node, "spell-out-initial-states"):
        return None
    x, weights, recurrence = operands(node, 3)
    inputs = optional_inputs(node, 0, 8)
    layout = node.attributes.get_int("layout", 0)
    sizes = [size_of(g, weights, 0), size_of(g, x, 1 - layout)][:: -1 if layout else 1]
    shape = size_vector(g, [*sizes, size_of(g, recurrence, 2)])
    inputs[5] = hidden = inputs[5] or g.Expand(g.const(0, g.dtype(x)), shape)
    if node.op_type == "LSTM":
        cell = inputs[6] or g.Expand(g.const(0, g.dtype(x)), shape)
        # A copy by another op than the one that made the hidden state.
        if made_by(hidden, "Gather"):
            inputs[6] = g.Reshape(cell, shape)
        else:
            inputs[6] = g.Gather(cell, count_to(g, g.size(recurrence, 2)), axis=2)
    return again(g, node, inputs)
