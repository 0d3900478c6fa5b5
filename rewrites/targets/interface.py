"""What a target has against a model's inputs and outputs, which no rule may change."""

import shlex
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from opwright.graph import schemas
from opwright.models.graphs import required_inputs
from opwright.models.inputs import is_fixed
from opwright.rewrites.targets.kernels import type_name
from opwright.rewrites.targets.target import Target


def objections(
    graph: ir.Graph, target: Target, known_shapes: Sequence[Mapping[str, Sequence[int]]] = ()
) -> list[str]:
    """`known_shapes` are those of inputs that the user gave, for the option that is suggested."""
    found = []
    for runtime in target.runtimes:
        if runtime.needs_static_shapes and (option := _static_option(graph, known_shapes)):
            found.append(f"{runtime.name} needs static shapes: give {option}, or your own sizes")
        if runtime.interface_types is None:
            continue
        for side, values in (("input", required_inputs(graph)), ("output", graph.outputs)):
            types = {
                each.name: type_name(schemas.type_text(each.type)) for each in values if each.type
            }
            found += [
                f"{runtime.name} takes no {side} of type {kind}, which {name!r} is"
                for name, kind in types.items()
                if kind not in runtime.interface_types
            ]
    return found


def _static_option(graph: ir.Graph, known: Sequence[Mapping[str, Sequence[int]]]) -> str | None:
    words = []
    for value in required_inputs(graph):
        if value.shape is None or not all(map(is_fixed, value.shape)):
            guess = [dim if is_fixed(dim) else 1 for dim in value.shape or [1]]
            sizes = next((each[value.name or ""] for each in known if value.name in each), guess)
            words += ["--shape", f"{value.name}={','.join(map(str, sizes))}"]
    return shlex.join(["--static", *words]) if words else None
