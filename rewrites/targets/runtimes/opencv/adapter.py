import itertools
from typing import Any

import onnx_ir as ir

from opwright.graph import schemas
from opwright.models.graphs import all_nodes, op_name
from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.runtimes.opencv.quirks import QUIRKS

_WITH_INDEPENDENT_OUTPUTS = ("GRU", "LSTM", "LayerNormalization", "RNN", "Unique")
_FIRST_OPSET_TO_COUNT_PADDING = 7
_NUMPY_TYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"


def _table(survey: Survey) -> dict[str, Any]:
    ops = survey.probe()
    if "QuantizeLinear" in ops:  # in most opsets T2 is the type of the result
        types = ops["QuantizeLinear"]["types"]
        types["T2"] += types["T3"]
    return {
        "description": f"the dnn module of {survey.process.version}, probed by running it",
        "opsets": [1, schemas.NEWEST_OPSET],
        "interface_types": _NUMPY_TYPES.split(),
        "ops": ops,
    }


def _finish(model: ir.Model) -> None:
    _name_every_output(model)
    for node in all_nodes(model):
        # Without it, OpenCV counts the padding if PyTorch wrote the file.
        is_unsaid = op_name(node) == "AveragePool" and "count_include_pad" not in node.attributes
        if is_unsaid and model.opset_imports[""] >= _FIRST_OPSET_TO_COUNT_PADDING:
            node.attributes.add(ir.AttrInt64("count_include_pad", 0))
        # OpenCV reads a `value_int` or a `value_float` as a vector.
        if op_name(node) == "Constant" and node.attributes.keys() & {"value_int", "value_float"}:
            tensor = ir.convenience.get_const_tensor(node.outputs[0])
            if tensor is not None:
                node.attributes.clear()
                node.attributes.add(ir.AttrTensor("value", tensor))


def _name_every_output(model: ir.Model) -> None:
    """OpenCV stores an output that has no name, and reads it back as each absent input."""
    values = [
        value for node in all_nodes(model) for value in (*node.inputs, *node.outputs) if value
    ]
    taken = {value.name for value in values}
    names = (name for number in itertools.count() if (name := f"unread_{number}") not in taken)
    for node in all_nodes(model):
        if node.op_type in _WITH_INDEPENDENT_OUTPUTS:
            for value in node.outputs:
                value.name = value.name or next(names)


ADAPTER = Adapter(
    "opencv",
    _table,
    QUIRKS,
    requirements=lambda _: ["opencv-python-headless"],
    finish=_finish,
)
