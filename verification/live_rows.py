"""What a packed model must compute if it quantizes over the range of its live rows alone.

That is not what the original computes, whose padded rows widen each range. So the original is
given zeros in those rows, which leaves them out, since a range always holds zero. On the way, it
gets a packed twin of each value, and the two models can be compared step by step.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from opwright.graph import removal
from opwright.models.dtypes import Data
from opwright.models.runners import Runner
from opwright.rewrites.fuse.padding.packing import PACKED_ROWS, packed_name
from opwright.verification.running import STOCK, Engine
from opwright.verification.steps import computed_values

_PLACES = "packed#places"


def has_narrower_ranges(original: ir.Model, other: ir.Model) -> bool:
    before, after = (PACKED_ROWS in computed_values(each.graph) for each in (original, other))
    return after and not before


def without_padded_rows(original: ir.Model, other: ir.Model) -> ir.Model:
    """A copy with one more input, which `knowing_the_rows` feeds."""
    copy, packed = original.clone(), computed_values(other.graph)
    graph, places = copy.graph, ir.val(_PLACES, ir.DataType.INT64, [1, None, 2])
    values = (*graph.inputs, *computed_values(graph).values())
    twinned = {each: each.name for each in values if each.name and packed_name(each.name) in packed}
    # What reads the rows after the last layer still sees all of them, in case it needs them.
    inside: set[ir.Node] = set()
    for node in reversed(graph):
        if any(
            value in twinned or not inside.isdisjoint(value.consumers()) for value in node.outputs
        ):
            inside.add(node)
    graph.inputs.append(places)
    for value, name in twinned.items():
        readers = [use for use in value.uses() if use.node in inside]
        twin = _node("GatherND", packed_name(name), value, places)
        shape = _node("Shape", f"{name}#shape", value)
        zeros = _node("ConstantOfShape", f"{name}#zeros", *shape.outputs)
        live = _node("ScatterND", f"{name}#live", *zeros.outputs, places, *twin.outputs)
        graph.extend([twin, shape, zeros, live])
        for reader, position in readers:
            reader.replace_input_with(position, live.outputs[0])
    graph.sort()
    return copy


def _node(op: str, name: str, *inputs: ir.Value) -> ir.Node:
    return ir.node(op, inputs, outputs=[ir.Value(name=name)], name=name)


def knowing_the_rows(engine: Engine, other: ir.Model) -> Engine:
    """It asks `other` which rows are live.

    A wrong answer still shows: a key of zeros in the original is not the same as no key at all.
    """
    finder = other.clone()
    finder.graph.outputs[:] = [computed_values(finder.graph)[PACKED_ROWS]]
    removal.remove_unread(list(finder.graph))
    find_rows, names = STOCK.open(finder), {value.name for value in finder.graph.inputs}

    def open_model(model: ir.Model) -> Runner:
        run = engine.open(model)

        def run_with_places(feeds: Mapping[str, Data]) -> list[Data]:
            (is_live,) = find_rows({name: feeds[name] for name in feeds if name in names})
            return run({**feeds, _PLACES: np.argwhere(np.asarray(is_live))[None]})

        return run_with_places

    return Engine(engine.name, open_model)
