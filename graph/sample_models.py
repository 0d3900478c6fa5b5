"""A model that makes one call of an op."""

from collections.abc import Collection

import onnx
from onnx import helper, numpy_helper

from opwright.models.dtypes import ONNX_CODES, Array
from opwright.ops.record import DOMAIN_VERSION, NUM_OUTPUTS, Op, Sample

_OPSET, _IR_VERSION = 18, 10
_ATTRIBUTE_TYPES = {
    "int": onnx.AttributeProto.INT,
    "ints": onnx.AttributeProto.INTS,
    "float": onnx.AttributeProto.FLOAT,
    "floats": onnx.AttributeProto.FLOATS,
    "str": onnx.AttributeProto.STRING,
}


def sample_model(
    op: Op,
    sample: Sample,
    *,
    dynamic: bool = False,
    constants: Collection[str] = (),
    opset: int = _OPSET,
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model and its inputs. Those named in `constants` become initializers instead."""
    given = {
        operand.name: data
        for operand, data in zip(op.inputs, sample.inputs, strict=False)
        if data is not None
    }
    feeds = {name: data for name, data in given.items() if name not in constants}
    binding = op.bind([None if data is None else data.dtype for data in sample.inputs])
    output_types = op.output_types(binding, sample.attributes.get(NUM_OUTPUTS, len(op.outputs)))
    node = helper.make_node(
        op.name,
        [operand.name * (operand.name in given) for operand in op.inputs[: len(sample.inputs)]],
        [f"output_{index}" for index in range(len(output_types))],
        name=op.name,
        domain=op.domain,
    )
    node.attribute.extend(
        helper.make_attribute(
            each.name,
            float(value) if each.kind == "float" else value,
            attr_type=_ATTRIBUTE_TYPES[each.kind],
        )
        for each in op.attributes
        if (value := sample.attributes.get(each.name)) is not None
    )

    def declare(name: str, data: Array) -> onnx.ValueInfoProto:
        shape = [f"{name}_{axis}" for axis in range(data.ndim)] if dynamic else data.shape
        return helper.make_tensor_value_info(name, ONNX_CODES[data.dtype], shape)

    graph = helper.make_graph(
        [node],
        op.name,
        [declare(name, data) for name, data in feeds.items()],
        [
            helper.make_tensor_value_info(name, ONNX_CODES[dtype], None)
            for name, dtype in zip(node.output, output_types, strict=True)
        ],
        [numpy_helper.from_array(data, name) for name, data in given.items() if name in constants],
    )
    imports = [
        helper.make_opsetid(*pair) for pair in {op.domain: DOMAIN_VERSION, "": opset}.items()
    ]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION), feeds
