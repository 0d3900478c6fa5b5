"""Scan and optional values, for targets without them."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

_MOST_TURNS = 128


@rule(Stage.LOWER, "Scan")
def unroll_scan(g: Site, node: ir.Node) -> Replacement:
    """Unroll a short Scan."""
    if g.opset < 9:  # where it has a batch axis
        return None
    body, count = node.attributes["body"].as_graph(), node.attributes["num_scan_inputs"].as_int()
    inputs = operands(node, len(node.inputs))
    states, scanned = inputs[:-count], inputs[-count:]

    def layout(side: str, size: int) -> list[tuple[int, int]]:
        """The axis of each input or output that is scanned, and whether it runs backwards."""
        axes, directions = (
            node.attributes.get_ints(f"scan_{side}_{name}") or [0] * size
            for name in ("axes", "directions")
        )
        return list(zip(axes, directions, strict=True))

    reading, writing = layout("input", count), layout("output", len(body.outputs) - len(states))
    turns = g.dim(scanned[0], reading[0][0])
    if not isinstance(turns, int) or not 0 < turns <= _MOST_TURNS:
        raise Decline(f"its number of turns is not a constant from 1 to {_MOST_TURNS}")
    collected: list[list[Value]] = [[] for _ in writing]
    for turn in range(turns):
        items = [
            g.Gather(value, turns - 1 - turn if is_reversed else turn, axis=axis)
            for value, (axis, is_reversed) in zip(scanned, reading, strict=True)
        ]
        results = g.inline(body, [*states, *items])
        for pieces, result, (axis, _) in zip(
            collected, results[len(states) :], writing, strict=True
        ):
            pieces.append(g.Unsqueeze(result, [axis]))
        states = results[: len(states)]
    stacked = [
        g.Concat(*pieces[:: -1 if is_reversed else 1], axis=axis)
        for pieces, (axis, is_reversed) in zip(collected, writing, strict=True)
    ]
    return [*states, *stacked]


@rule(Stage.LOWER, "OptionalGetElement", "OptionalHasElement")
def resolve_optional(g: Site, node: ir.Node) -> Replacement:
    """Fold OptionalHasElement and OptionalGetElement when presence is known in advance."""
    value = (*node.inputs, None)[0]
    if value is not None and (value.type is None or isinstance(value.type, ir.OptionalType)):
        return None
    return value if node.op_type == "OptionalGetElement" else g.const(np.array(value is not None))
