"""Carrying map types, such as a ZipMap's output has, which onnx-ir cannot hold.

While the model is loaded, such a value has no type, and its metadata keeps the one that it had.
"""

import onnx

_KEY = "opwright.type"


def _values(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [*graph.input, *graph.value_info, *graph.output]


def _holds_a_map(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _holds_a_map(getattr(type_, kind).elem_type)
    return bool(kind == "map_type")


def put_away(graph: onnx.GraphProto) -> None:
    for value in _values(graph):
        if _holds_a_map(value.type):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def put_back(graph: onnx.GraphProto) -> None:
    for value in _values(graph):
        for entry in [each for each in value.metadata_props if each.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
