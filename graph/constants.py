"""Which values a runtime can work out while it loads a model."""

import weakref

import onnx_ir as ir

from opwright.graph.facts import Facts
from opwright.models.graphs import RANDOM_OPS, subgraphs

_ANSWERS: weakref.WeakKeyDictionary[Facts, dict[ir.Value, bool]] = weakref.WeakKeyDictionary()


def is_constant(value: ir.Value | None, facts: Facts) -> bool:
    """Whether it depends on weights and static shapes alone. An absent input is constant."""
    if value is None:
        return True
    answers = _ANSWERS.setdefault(facts, {})
    pending = [value]
    while pending:  # not by recursion, because a model may be thousands of nodes deep
        sources = _sources(pending[-1])
        if sources is None or not all(answers.get(each, True) for each in sources):
            answers[pending.pop()] = False
        elif unknown := [each for each in sources if each not in answers]:
            pending.append(unknown[0])
        else:
            answers[pending.pop()] = True
    return answers[value]


def _sources(value: ir.Value) -> list[ir.Value] | None:
    """The values that must be constant for this one to be. None if it cannot be."""
    if value.const_value is not None:
        return []
    node = value.producer()
    if node is None or node.domain or node.op_type in RANDOM_OPS or subgraphs(node):
        return None
    inputs = [each for each in node.inputs if each is not None]
    if node.op_type == "Shape" and inputs and inputs[0].shape and inputs[0].shape.is_static():
        return []
    return inputs
