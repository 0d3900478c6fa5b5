"""A copy of a model that errs as far as a runtime that adds before it rounds to integers."""

import onnx_ir as ir

from opwright.graph.matching import made_by
from opwright.models.graphs import op_name

# Two sines of this frequency are as good as random, and change wholly with noise in the last bits.
_FREQUENCY = 1234.5
# A sine of this height has the spread of a rounding, which is even over half a step each way.
_HEIGHT = 0.41


def with_unrounded_addends(model: ir.Model) -> ir.Model:
    """Each sum of two quantized tensors moves by what rounding does to the coarser of them."""
    copy = model.clone()
    for node in list(copy.graph):
        if step := _coarser_step(node):
            (total,), readers = node.outputs, tuple(node.outputs[0].uses())
            tape = ir.tape.Tape()
            per_step, frequency, height = (
                tape.op("Constant", [], {"value": ir.tensor(each, ir.DataType.FLOAT)})
                for each in (_FREQUENCY / step, _FREQUENCY, _HEIGHT * step)
            )
            wave = tape.op("Sin", [tape.op("Mul", [total, per_step])])
            wave = tape.op("Sin", [tape.op("Mul", [wave, frequency])])
            moved = tape.op("Add", [total, tape.op("Mul", [wave, height])])
            for number, each in enumerate(tape.nodes):
                each.name = each.outputs[0].name = f"{total.name}#unrounded_{number}"
            copy.graph.insert_after(node, tape.nodes)
            for reader, position in readers:
                reader.replace_input_with(position, moved)
    return copy


def _coarser_step(node: ir.Node) -> float | None:
    if op_name(node) != "Add":
        return None
    steps: list[float] = []
    for value in node.inputs:
        source = made_by(value, "DequantizeLinear")
        operand = source.inputs[1] if source else None
        scale = None if operand is None else ir.convenience.get_const_tensor(operand)
        if scale is None or scale.dtype != ir.DataType.FLOAT or scale.size != 1:
            return None
        steps.append(abs(scale.numpy().item()))
    return max(steps)
