"""Mending nodes whose types break ONNX's rules, where the file leaves one way to do so."""

import functools
import itertools

import onnx_ir as ir

from opwright.graph.facts import infer_everything, shape_of
from opwright.models import dtypes
from opwright.models.flaws import OPENVINO, Flaw
from opwright.models.graphs import describe
from opwright.rewrites.recognize.aten.promotion import common_type
from opwright.rewrites.repairs import promotion
from opwright.rewrites.repairs.casting import Caster
from opwright.rewrites.repairs.element_types import (
    Tie,
    Types,
    declared,
    expected_of,
    heirs_of,
    in_order,
    typing_of,
)
from opwright.rewrites.repairs.promotion import BOOL, INT64
from opwright.rewrites.repairs.stale_casts import repair_stale_casts
from opwright.rewrites.repairs.wording import flaw_of, grouped, name_of

_NUMBERS = frozenset(map(ir.DataType.from_numpy, dtypes.NUMBERS_AND_BOOL))


def repair_types(model: ir.Model) -> list[Flaw]:
    """Edits the model. What is neither repaired nor ambiguous is left for the target to judge."""
    opset = model.opset_imports.get("", 0)
    types: Types = {}
    is_sound = True
    for node in in_order(model.graph, types):
        results, broken = typing_of(node, types, opset)
        is_sound = is_sound and not broken
        for value, made in zip(node.outputs, results, strict=True):
            label = declared(value)
            types[value] = made or label
            is_sound = is_sound and (label is None or made is None or label == made)
    if is_sound:
        return []
    caster = Caster(model)
    flaws = repair_stale_casts(list(in_order(model.graph, {})), types, opset, caster)
    if all(flaw.is_repaired for flaw in flaws):
        flaws += _Mender(model, caster).mend()
    return grouped(flaws)


class _Mender:
    def __init__(self, model: ir.Model, caster: Caster) -> None:
        self._model, self._caster, self._opset = model, caster, model.opset_imports.get("", 0)
        self._types: Types = {}
        self._counts: set[ir.Value] = set()

    def mend(self) -> list[Flaw]:
        flaws: list[Flaw] = []
        for node in in_order(self._model.graph, self._types):
            for tie in typing_of(node, self._types, self._opset).broken:
                flaws += filter(None, [self._mend_operands(node, tie)])
                if flaws and not flaws[-1].is_repaired:
                    return flaws  # the types after it are anyone's guess
            results = typing_of(node, self._types, self._opset).results
            for value, made in zip(node.outputs, results, strict=True):
                self._types[value] = made or declared(value)
                flaws += filter(None, [self._mend_label(node, value)])
        return flaws

    def _mend_operands(self, node: ir.Node, tie: Tie) -> Flaw | None:
        operands = [value for place in tie.inputs if (value := node.inputs[place])]
        given = [dtype for value in operands if (dtype := self._types.get(value)) in _NUMBERS]
        if len(given) < len(operands):
            return None
        names = " and ".join(map(name_of, dict.fromkeys(given)))
        if len(set(given)) > 1 and len(tie.allowed) > 1:
            choices = promotion.promoted(node.op_type, given, lambda: self._ranks_of(operands))
            return self._settle(node, tie, f"{describe(node)} mixes {names}", choices)
        problem = f"{describe(node)} reads {names}, which ONNX does not allow there"
        expected = expected_of(node.outputs[0], self._opset)
        if node.op_type in ("And", "Or") and not self._counts.isdisjoint(operands):
            either = "either logic was meant, or the exporter took a count for a bool and it is "
            return flaw_of(
                node, problem, either + ("Mul" if node.op_type == "And" else "Add"), False
            )
        if given[0] == BOOL and node.op_type in promotion.COUNTING and expected in (None, BOOL):
            return self._mend_count(node, tie, problem)
        chosen = promotion.in_place_of_forbidden(node, given[0], tie.allowed, expected)
        if chosen is None or chosen not in tie.allowed:
            return None
        if given[0] == BOOL and node.op_type in promotion.LOGICAL and expected in (None, BOOL):
            self._cast_operands(node, tie, chosen)
            self._types[self._caster.cast_output(node, BOOL)] = BOOL
            return flaw_of(node, problem, "it now computes on 0 and 1, and gives bool")
        return self._settle(node, tie, problem, {chosen})

    def _mend_count(self, node: ir.Node, tie: Tie, problem: str) -> Flaw:
        """PyTorch counts in int64, and its exporter declares the operand's type all the same."""
        self._cast_operands(node, tie, INT64)
        remedy = "it now computes in int64"
        for value in heirs_of(node.outputs[0], self._opset):
            self._counts.add(value)
            if declared(value) == BOOL:
                value.type = ir.TensorType(INT64)
                remedy += f", and the output {value.name!r} is int64" * value.is_graph_output()
        return flaw_of(node, problem, remedy)

    def _settle(self, node: ir.Node, tie: Tie, problem: str, choices: set[ir.DataType]) -> Flaw:
        """Repair it if the exporter's rules and the file's declaration leave one type."""
        if tie.outputs and (expected := expected_of(node.outputs[tie.outputs[0]], self._opset)):
            choices = {expected} if _is_float_holding(expected, choices) else choices | {expected}
            problem += f", and its result is declared as {name_of(expected)}"
        if len(choices) > 1:
            either = " or in ".join(sorted(map(name_of, choices)))
            return flaw_of(node, problem, f"it could compute in {either}", is_repaired=False)
        (dtype,) = choices
        self._cast_operands(node, tie, dtype)
        return flaw_of(node, problem, f"it now computes in {name_of(dtype)}")

    def _mend_label(self, node: ir.Node, value: ir.Value) -> Flaw | None:
        """An output's type is a promise to the caller, so only an inner value's is changed."""
        made, label = self._types[value], declared(value)
        if made is None or label in (None, made) or not {made, label} <= _NUMBERS:
            return None
        problem = (
            f"{describe(node)} makes {name_of(made)}, but the file declares {value.name!r} as "
            f"{name_of(label)}"
        )
        if value.is_graph_output():
            either = f"either a Cast to {name_of(label)} is missing, or it is {name_of(made)}"
            return flaw_of(node, problem, either, is_repaired=False)
        value.type = ir.TensorType(made)
        return flaw_of(node, problem, f"it is now declared as {name_of(made)}", True, OPENVINO)

    def _cast_operands(self, node: ir.Node, tie: Tie, dtype: ir.DataType) -> None:
        for place in tie.inputs:
            if (value := node.inputs[place]) is not None and self._types[value] != dtype:
                self._types[self._caster.cast_input(node, place, dtype)] = dtype

    def _ranks_of(self, values: list[ir.Value]) -> list[int | None]:
        return [self._ranks.get(value.name) for value in values]

    @functools.cached_property
    def _ranks(self) -> dict[str | None, int]:
        nodes = infer_everything(self._model.clone()).model.graph.all_nodes()
        values = filter(None, itertools.chain.from_iterable(node.inputs for node in nodes))
        return {each.name: len(shape) for each in values if (shape := shape_of(each)) is not None}


def _is_float_holding(dtype: ir.DataType, choices: set[ir.DataType]) -> bool:
    if dtype not in choices or not dtype.is_floating_point():
        return False
    return common_type([each.numpy() for each in choices]) == dtype.numpy()
