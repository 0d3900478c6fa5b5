import re
from typing import Any

import onnx
import onnx_ir as ir

from opwright.graph import schemas
from opwright.models.graphs import all_nodes, nested_graphs, op_name, required_inputs
from opwright.models.inputs import is_fixed
from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.runtimes.tract.quirks import QUIRKS

_NUMPY_TYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
# From tract's importer. The probes miss an optional input, and cannot tell that one which fails as
# an input of the model may be a formula of the inputs' sizes.
_CONSTANT_INPUTS = {
    **{op: [] for op in ("Expand", "Reshape", "Tile")},
    "DFT": ["dft_length", "axis"],
    "BatchNormalization": ["scale", "B", "input_mean", "input_var", "mean", "var"],
    "DequantizeLinear": ["x_scale", "x_zero_point"],
    "Pad": ["pads", "constant_value", "axes"],
    "Resize": ["scales"],
    "Slice": ["axes", "steps"],
    "Split": ["split"],
}
# These fail in an older version only because the probes keep other inputs constant there.
_IN_EVERY_OPSET = ("BatchNormalization", "DequantizeLinear")
_PROBES = ("() => (float[2] y) <int64[1] s = {2}> {y = ConstantOfShape<value = float[1] {1}>(s)}",)


def _table(survey: Survey) -> dict[str, Any]:
    ops = survey.probe(more=_PROBES)
    for op in ops.keys() & _IN_EVERY_OPSET:
        ops[op] = {key: value for key, value in ops[op][-1].items() if key != "opsets"}
    if "QuantizeLinear" in ops:  # in most opsets T2 is the type of the result
        types = ops["QuantizeLinear"]["types"]
        types["T2"] += types["T3"]
    if "OneHot" in ops:  # the probes' depths are too small once they are integers
        del ops["OneHot"]["types"]["T2"]
    for op in ops.keys() & _CONSTANT_INPUTS:
        ops[op]["constant_inputs"] = _CONSTANT_INPUTS[op]
    return {
        "description": f"{survey.process.version}, probed by running it",
        "opsets": [1, schemas.NEWEST_OPSET],
        "interface_types": _NUMPY_TYPES.split(),
        "ops": ops,
    }


def _with_integer_outputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """The sizes that these ops give cannot leave a model until CastLike has made them integers."""
    probe = ir.from_proto(model)
    (result, *_), node = probe.graph.outputs, probe.graph[-1]
    if node.op_type not in ("Cast", "Shape", "Size") or result.dtype != ir.DataType.INT64:
        return model
    zero = ir.node("Constant", [], {"value": ir.tensor(0, ir.DataType.INT64)})
    cast = ir.node("CastLike", [result, zero.outputs[0]])
    probe.graph.extend([zero, cast])
    cast.outputs[0].type = result.type
    probe.graph.outputs[0] = cast.outputs[0]
    _leave_shapes_to_tract(probe)
    return ir.to_proto(probe)


def _leave_shapes_to_tract(model: ir.Model) -> None:
    """tract fails unless it can prove each declared size, and needs each input axis named."""
    inputs = [value for value in required_inputs(model.graph) if value.shape is not None]
    symbols = {str(dim): str(dim) for value in inputs for dim in value.shape or ()}
    symbols = {name: name for name in symbols if re.fullmatch(r"(?!None$)[A-Za-z_]\w*", name, re.A)}

    def symbol(dim: int | ir.SymbolicDim) -> int | str:
        if isinstance(dim, int) and is_fixed(dim):
            return dim
        fresh = f"axis_{len(symbols)}"
        while fresh in symbols:
            fresh += "_"
        is_named = not isinstance(dim, int) and dim.value not in (None, "", "?")
        return symbols.setdefault(str(dim) if is_named else fresh, fresh)

    for value in inputs:
        value.shape = ir.Shape(list(map(symbol, value.shape or ())))
    for graph in nested_graphs(model.graph):
        for value in (value for node in graph for value in node.outputs):
            if not value.is_graph_output():
                value.type = value.shape = None
            elif value.shape is not None:
                value.shape = ir.Shape([dim if is_fixed(dim) else None for dim in value.shape])


def _finish(model: ir.Model) -> None:
    _leave_shapes_to_tract(model)
    for node in all_nodes(model):
        if op_name(node) == "ConstantOfShape" and "value" not in node.attributes:
            # Without it, tract gives zeros in float64.
            node.attributes.add(ir.AttrTensor("value", ir.tensor([0.0], ir.DataType.FLOAT)))


ADAPTER = Adapter(
    "tract",
    _table,
    QUIRKS,
    requirements=lambda _: ["tract"],
    prepare_probe=_with_integer_outputs,
    finish=_finish,
)
