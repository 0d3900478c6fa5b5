"""Finding where two models that give different results first part ways."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from opwright.models.dtypes import Data
from opwright.models.errors import RunError
from opwright.models.graphs import describe, nested_graphs, subgraphs
from opwright.rewrites.engine.editing import RULE_KEY
from opwright.verification.difference import measure, value_difference
from opwright.verification.outcome import Divergence, finite
from opwright.verification.steps import Steps, computed_values


def locate(steps: Steps, feeds: Mapping[str, Data]) -> Divergence | None:
    """None if the difference goes away once every value is an output and nothing can be fused."""
    graph = steps.other.graph
    try:
        expected, actual = steps.in_original(feeds), steps.in_other(feeds)
    except RunError:
        return None
    values = computed_values(graph)
    differences = {
        values[name]: value_difference(actual[name], expected[name], steps.tolerance)
        for name in steps.names
    }
    # Only what leads to a wrong output counts: two exports may give one name to different things.
    wrong_outputs = [value for value in graph.outputs if differences.get(value)]
    leading = set(_upstream(wrong_outputs, lambda value: differences.get(value, "") is not None))
    first = next((value for value in differences if differences[value] and value in leading), None)
    if first is None:
        return None
    name = first.name or ""
    error = measure(actual[name], expected[name], steps.tolerance).largest
    return divergence_at(first, steps, differences[first] or "", error)


def divergence_at(value: ir.Value, steps: Steps, difference: str, error: float) -> Divergence:
    """`value` is the other model's. The rule is the nearest since a value that both models have."""
    node, shared = value.producer(), set(steps.names)
    assert node is not None
    step = (each.producer() for each in _upstream([value], lambda each: each.name not in shared))
    rules = (each.metadata_props.get(RULE_KEY) for each in step if each)
    rule = next(filter(None, rules), None) or _rule_inside(node)
    return Divergence(value.name or "", describe(node), rule, difference, finite(error))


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
