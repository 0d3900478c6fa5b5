"""Writing fixed sizes into a model."""

import re
import shlex
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from opwright.graph.facts import Facts, is_tensor, shape_of
from opwright.models.errors import InputError
from opwright.models.graphs import required_inputs
from opwright.models.inputs import check_shape, is_fixed
from opwright.ops.shapes import Dim


def pin_inputs(model: ir.Model, pins: Mapping[str, int | Sequence[int]]) -> None:
    """`pins` has the shapes of inputs and the sizes of named axes. No axis may be left open."""
    inputs = {value.name or "": value for value in required_inputs(model.graph)}
    given = {name: [size] if isinstance(size, int) else list(size) for name, size in pins.items()}
    for name, sizes in given.items():
        if min(sizes, default=0) < 0:
            raise InputError(f"the sizes of {name!r} cannot be negative: {sizes}")
        if name in inputs and not is_tensor(inputs[name]):
            raise InputError(f"the input {name!r} is not a tensor, so it has no shape to pin")
    axes = _sizes_of_axes(inputs, given)
    for name, value in inputs.items():
        if name in given:
            value.shape = ir.Shape(given[name])
        elif (shape := shape_of(value)) is not None:
            value.shape = ir.Shape([_pinned(dim, axes) for dim in shape])
    if options := _missing_options(model.graph):
        raise InputError(f"--static needs the size of every axis of the inputs: add {options}")


def _missing_options(graph: ir.Graph) -> str:
    """The `--shape` options that would fix the inputs' open axes. Empty if there are none."""
    options: dict[str, None] = {}
    for value in filter(is_tensor, required_inputs(graph)):
        shape = shape_of(value)
        open_axes = [dim for dim in shape or () if not _is_size(dim)]
        if shape is None:
            options[f"{value.name}=SIZES"] = None
        elif all(isinstance(dim, str) and dim.isidentifier() for dim in open_axes):
            options |= dict.fromkeys(f"{dim}=N" for dim in open_axes)
        else:
            sizes = ",".join(str(dim) if _is_size(dim) else "N" for dim in shape)
            options[f"{value.name}={sizes}"] = None
    return " ".join(f"--shape {shlex.quote(option)}" for option in options)


def _is_size(dim: Dim) -> bool:
    return isinstance(dim, int) and is_fixed(dim)


def _sizes_of_axes(
    inputs: Mapping[str, ir.Value], given: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    dims = (dim for value in inputs.values() for dim in shape_of(value) or ())
    names = {dim for dim in dims if isinstance(dim, str)} - {"", "?"}
    axes: dict[str, int] = {}
    for name, sizes in given.items():
        if name in inputs:
            check_shape(sizes, inputs[name])
        elif name not in names or len(sizes) != 1:
            raise InputError(f"{name!r} is neither an input nor one of their dynamic axes")
        shape = shape_of(inputs[name]) if name in inputs else (name,)
        for dim, size in zip(shape or (), sizes, strict=False):
            if dim in names and (earlier := axes.setdefault(str(dim), size)) != size:
                raise InputError(f"the axis {dim!r} is pinned to both {earlier} and {size}")
    return axes


def _pinned(dim: Dim, axes: Mapping[str, int]) -> Dim:
    """An axis such as "past_length + length" follows from the ones that it names."""
    if not isinstance(dim, str):
        return dim
    if dim in axes:
        return axes[dim]
    total = 0
    for term in dim.split("+"):
        found = re.fullmatch(r"\s*(?:(\d+)\s*\*\s*)?(\w+)\s*", term)
        if found is None or not (found[2].isdecimal() or found[2] in axes):
            return dim
        total += int(found[1] or 1) * (int(found[2]) if found[2].isdecimal() else axes[found[2]])
    return total


def inferred_annotations(facts: Facts) -> dict[ir.Value, tuple[ir.TypeProtocol, ir.Shape]]:
    """What to declare of each computed tensor, since a runtime's own inference may know less."""
    found: dict[ir.Value, tuple[ir.TypeProtocol, ir.Shape]] = {}
    for node in facts.model.graph.all_nodes():
        for value in node.outputs:
            shape, is_output = shape_of(value), value.is_graph_output()
            if shape is None or not value.name or not isinstance(value.type, ir.TensorType):
                continue
            sizes = ir.Shape([dim if isinstance(dim, int) else None for dim in shape])
            # What the file promises of an output whose size the data decide stands.
            if sizes.is_static() if is_output else node.op_type != "Constant":
                found[value] = value.type, sizes
    return found
