"""Reading a model, with its weights left on disk."""

import contextlib
import copy
import os
import warnings
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from opwright.models import data_files, limits, map_types, repairs
from opwright.models.errors import InputError, root_cause
from opwright.models.flaws import Flaw
from opwright.models.graphs import all_graphs, all_nodes, describe, stored_tensors

ModelSource: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model

# What people most often hand over in place of a model, by how the file starts.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<": "a web page; download the raw file instead",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it to ONNX first",
    b"\x80": "a pickle, such as a PyTorch checkpoint; export it to ONNX first",
}
_EXPORT_AGAIN = "export the model again"


def load(source: ModelSource) -> ir.Model:
    """Return a checked, sorted model that shares nothing editable with `source`."""
    return load_with_flaws(source)[0]


def load_with_flaws(source: ModelSource) -> tuple[ir.Model, list[Flaw]]:
    """As `load`, with the flaws that were repaired on the way."""
    if isinstance(source, ir.Model):
        model = source.clone()
    elif isinstance(source, onnx.ModelProto):
        model = _deserialize(source, "the model")
    elif isinstance(source, str | os.PathLike):
        model = read(Path(source))
    else:
        raise InputError(f"expected a path, a ModelProto or an ir.Model, not {type(source)}")
    limits.check_nesting(model)
    _check_names(model)
    limits.check_calls(model)
    _check_tensors(model)
    data_files.resolve(model)
    flaws = [
        *_order_nodes(model),
        *repairs.rename_namesakes(model),
        *repairs.relabel_weights(model),
    ]
    repairs.wrap_string_constants(model)
    return model, flaws


def read(path: Path) -> ir.Model:
    """The model as the file has it, unchecked."""
    try:
        if path.stat().st_size > data_files.LARGEST_MODEL_FILE:
            raise ValueError("too large for protobuf")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The onnxtxt format is experimental")
            form = format_of(path)
            contents = path.read_bytes() if form == "protobuf" else path.read_text("utf-8-sig")
            proto = onnx.load_model_from_string(contents, form)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; name an ONNX file") from error
    except Exception as error:  # each of ONNX's formats has its own parse error
        raise InputError(f"{path} is {_what_else(path, error)}") from error
    if not proto.HasField("graph"):
        raise InputError(f"{path} is {_what_else(path)}")
    model = _deserialize(proto, str(path))
    folder = path.absolute().parent
    for tensor in data_files.external_tensors(model):
        tensor.base_dir = folder
    return model


def format_of(path: Path) -> str:
    """ONNX's name for the format that the file's extension stands for."""
    registry = onnx.serialization.registry
    return registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def _what_else(path: Path, error: Exception | None = None) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "empty; export or download it again"
    if start[4:8] == b"ORTM":
        return "in onnxruntime's .ort format; use the .onnx file that it was made from"
    known = (kind for magic, kind in _IMPOSTORS.items() if start.lstrip().startswith(magic))
    form, kind = format_of(path), next(known, None)
    if form == "onnxtxt" and b"ir_version" in start:  # which opens with "<", like a web page
        kind = None
    if kind is None and error and form != "protobuf":
        return f"not valid {form}, or is nested too deep; mend it: {error!s:.300}"
    return (
        kind or "not an ONNX model, is cut short or is nested too deep; export or download it again"
    )


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.HasField("graph"):
        raise InputError(f"{label} holds no graph: it is empty or not an ONNX model")
    no_sparse_tensors = InputError(
        f"{label} has sparse tensors, which are not supported; make them dense"
    )
    if proto.graph.sparse_initializer:
        raise no_sparse_tensors
    with contextlib.suppress(ir.serde.SerdeError):
        return ir.serde.deserialize_model(proto)
    proto = copy.deepcopy(proto)  # it may be the caller's
    map_types.put_away(proto.graph)
    repairs.forget_untyped_sequences(proto.graph)
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        if "Sparse tensors" in str(root_cause(error)):
            raise no_sparse_tensors from error
        raise InputError(f"{label} is malformed: {root_cause(error)}; {_EXPORT_AGAIN}") from error


def _check_names(model: ir.Model) -> None:
    """Protobuf hands over text that is not UTF-8 as bytes."""
    for node in all_nodes(model):
        values = (value.name for value in node.outputs)
        if bytes in map(type, (node.op_type, node.domain, node.name, *node.attributes, *values)):
            raise InputError(f"a node has a name that is not UTF-8; {_EXPORT_AGAIN}")


def _check_tensors(model: ir.Model) -> None:
    for value in model.graph.inputs:
        limits.check_rank(value.name, value.shape)
    for tensor in stored_tensors(model):
        limits.check_rank(tensor.name, tensor.shape)
        if not _is_whole(tensor):
            raise InputError(
                f"the data of the tensor {tensor.name!r} does not fit its type and its shape "
                f"{tensor.shape}; {_EXPORT_AGAIN}"
            )


def _is_whole(tensor: ir.TensorProtocol) -> bool:
    try:
        if tensor.dtype == ir.DataType.UNDEFINED or min(tensor.shape.numpy(), default=0) < 0:
            return False
        if isinstance(tensor, ir.StringTensor):
            return len(tensor.string_data()) == tensor.size
        return not isinstance(tensor, ir.serde.TensorProtoTensor) or tensor.numpy() is not None
    except (ValueError, TypeError, AssertionError):  # onnx_ir asserts that the right field is used
        return False


def _order_nodes(model: ir.Model) -> list[Flaw]:
    """Sort the nodes where they are out of order, and refuse values that nothing defines."""
    defined: set[ir.Value | None] = {None}
    in_order = True
    for graph in all_graphs(model):
        defined.update(graph.inputs, graph.initializers.values())
        for node in graph:
            for value in node.inputs:
                if value is None or value in defined:
                    continue
                if value.producer() is None:
                    raise InputError(
                        f"{describe(node)} reads {value.name!r}, which nothing defines; "
                        + _EXPORT_AGAIN
                    )
                in_order = False
            defined.update(node.outputs)
        for value in graph.outputs:
            if value not in defined and value.producer() is None:
                raise InputError(f"nothing defines the output {value.name!r}; {_EXPORT_AGAIN}")
    # The walk above cannot tell whether a subgraph reads an outer value too early.
    if in_order and len(list(all_graphs(model))) == 1:
        return []
    try:
        return repairs.sort_nodes(model)
    except ValueError as error:
        raise InputError(
            f"the graph has a cycle: a node depends on its own output; {_EXPORT_AGAIN}"
        ) from error
