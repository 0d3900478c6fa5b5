"""Finding where two models that give different results first part ways.

A rule's result takes over the name of the value that it replaces, so values are paired by name.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.compare import first_difference
from opwright.models.dtypes import Data
from opwright.models.errors import RunError
from opwright.models.graphs import describe, nested_graphs, subgraphs
from opwright.models.verification import Divergence
from opwright.rewrites.editing import RULE_KEY

# A model, and a function that runs it or a copy of it on the failing inputs and any further ones.
Side: TypeAlias = tuple[ir.Model, Callable[[ir.Model, Mapping[str, Data]], Sequence[Data]]]
_NOISE = 1e-5


def agree_at_every_step(original: Side, result: Side) -> bool:
    """Whether each value of the result is right, given the original's values for those before it.

    Then the outputs differ only because the model magnifies rounding, as quantized ones do.
    """
    known, model = _computed(original[0].graph), result[0].clone()
    shared = {name: value for name, value in _computed(model.graph).items() if name in known}
    try:
        expected = _observe(original, list(shared))
        given: dict[str, Data] = {}
        for name, value in shared.items():
            data, node = expected[name], value.producer()
            is_float = isinstance(data, np.ndarray) and dtypes.is_float(data.dtype)
            if isinstance(data, np.ndarray) and is_float and node and node.op_type != "Constant":
                kind = ir.TensorType(ir.DataType.from_numpy(data.dtype))
                stand_in = ir.Value(name=f"{name}#given", type=kind, shape=ir.Shape(data.shape))
                for reader, position in value.uses():
                    reader.replace_input_with(position, stand_in)
                model.graph.inputs.append(stand_in)
                given[f"{name}#given"] = data
        actual = _observe((model, result[1]), list(shared), given)
    except RunError:
        return False
    settled = [_without_noise(actual[name], expected[name]) for name in shared]
    return not first_difference(settled, list(expected.values()))


def _without_noise(actual: Data, expected: Data) -> Data:
    """An activation that is mostly off has a tiny median, yet the rounding of its large sums."""
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return actual
    if actual.shape != expected.shape or {actual.dtype, expected.dtype} != {dtypes.FLOAT32}:
        return actual
    with np.errstate(all="ignore"):
        scale = min(np.abs(expected).max(initial=0), 1)  # so that a mask's fill hides nothing
        return np.where(np.abs(actual - expected) <= _NOISE * scale, expected, actual)


def locate(original: Side, result: Side, tolerance: float | None) -> Divergence | None:
    """None if the difference goes away once every value is an output and nothing can be fused."""
    graph = result[0].graph
    known = _computed(original[0].graph)
    shared = {name: value for name, value in _computed(graph).items() if name in known}
    try:
        expected, actual = (_observe(side, list(shared)) for side in (original, result))
    except RunError:
        return None
    differences = {
        value: first_difference([actual[name]], [expected[name]], (), tolerance)
        for name, value in shared.items()
    }
    # Only what leads to a wrong output counts: two exports may give one name to different things.
    wrong_outputs = [value for value in graph.outputs if differences.get(value)]
    leading = set(_upstream(wrong_outputs, lambda value: differences.get(value, "") is not None))
    first = next((value for value in differences if differences[value] and value in leading), None)
    if first is None or (node := first.producer()) is None:
        return None
    since_agreement = _upstream([first], lambda value: value not in differences)
    writers = (
        each.metadata_props.get(RULE_KEY) for value in since_agreement if (each := value.producer())
    )
    name = first.name or ""
    return Divergence(
        name,
        describe(node),
        next(filter(None, writers), None) or _rule_inside(node),
        (differences[first] or "").removeprefix("value 0: "),
        _largest_error(actual[name], expected[name]),
    )


def _computed(graph: ir.Graph) -> dict[str, ir.Value]:
    return {value.name: value for node in graph for value in node.outputs if value.name}


def _observe(
    side: Side, names: Sequence[str], further: Mapping[str, Data] | None = None
) -> Mapping[str, Data]:
    model, run = side[0].clone(), side[1]
    values = _computed(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    return dict(zip(names, run(model, further or {}), strict=True))


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [each for body in subgraphs(node) for graph in nested_graphs(body) for each in graph]


def _rule_inside(node: ir.Node) -> str | None:
    """Subgraphs cannot be observed, so every rule that wrote in them is a suspect."""
    rules = {each.metadata_props.get(RULE_KEY, "") for each in _inner_nodes(node)} - {""}
    return " or ".join(sorted(rules)) or None


def _upstream(
    starts: Sequence[ir.Value], follows: Callable[[ir.Value], bool]
) -> Iterator[ir.Value]:
    """`starts`, then what they are computed from, nearest first, as far as `follows` allows."""
    queue, seen = list(starts), set(starts)
    for value in queue:
        yield value
        if (node := value.producer()) is None:
            continue
        for reader in (node, *_inner_nodes(node)):
            for source in reader.inputs:
                is_outer = source is not None and source.graph is node.graph
                if source is not None and is_outer and source not in seen and follows(source):
                    seen.add(source)
                    queue.append(source)


def _largest_error(actual: Data, expected: Data) -> float | None:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return None
    if actual.shape != expected.shape or dtypes.STRING in (actual.dtype, expected.dtype):
        return None
    with np.errstate(all="ignore"):
        errors = np.atleast_1d(np.abs(actual.astype(np.float64) - expected.astype(np.float64)))
    return float(errors[np.isfinite(errors)].max(initial=0)) or None
