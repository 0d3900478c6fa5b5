"""Writing a model without ever damaging one that is already there."""

import filecmp
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from opwright.models import files
from opwright.models.errors import InputError
from opwright.models.graphs import all_graphs, stored_tensors

# Protobuf stops at 2 GiB, and the nodes need some of that.
_LARGEST_INLINE_WEIGHTS = 1800 << 20
# Runtimes read shapes and axes while they check a model, before they open its data file.
_SMALLEST_EXTERNAL_TENSOR = 1024


def needs_data_file(model: ir.Model) -> bool:
    inline_bytes = 0
    for tensor in stored_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            return True
        inline_bytes += tensor.nbytes
    return inline_bytes > _LARGEST_INLINE_WEIGHTS


def save(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Write `model`, with a data file beside it if it came with one or is too large without."""
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = stored_tensors(model) if needs_data_file(model) else ()
        large = {id(tensor): tensor for tensor in stored if _belongs_outside(tensor)}
        moved = dict(zip(large, _write_data_file(list(large.values()), path), strict=True))
        with files.replacing(path) as scratch:
            onnx.save(to_proto(model, moved), scratch)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def to_proto(model: ir.Model, moved: Mapping[int, ir.TensorProtocol] = {}) -> onnx.ModelProto:
    """With every weight inside it, bar those whose ids `moved` maps to a place in a data file."""
    moved = dict(moved)
    for tensor in stored_tensors(model):
        if id(tensor) not in moved and isinstance(tensor, ir.ExternalTensor):
            moved[id(tensor)] = ir.external_data.convert_tensors_from_external([tensor])[0]
    originals = _swap_tensors(model, moved)
    try:
        return ir.serde.serialize_model(model)
    finally:
        _swap_tensors(model, originals)


def _belongs_outside(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _SMALLEST_EXTERNAL_TENSOR


def _write_data_file(tensors: list[ir.TensorProtocol], path: Path) -> list[ir.TensorProtocol]:
    if not tensors:
        return []
    with files.scratch_beside(path) as scratch:
        written = ir.external_data.convert_tensors_to_external(tensors, path.parent, scratch.name)
        data_path = path.with_name(f"{path.name}.data")
        # Some model reads a file that is already there, so other data takes another name.
        if data_path.exists() and not filecmp.cmp(scratch, data_path, shallow=False):
            with scratch.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            data_path = path.with_name(f"{path.name}.{digest[:16]}.data")
        files.publish(scratch, data_path)
    return [
        ir.ExternalTensor(
            data_path.name,
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
            base_dir=path.parent,
        )
        for tensor in written
    ]


def _swap_tensors(
    model: ir.Model, replacements: Mapping[int, ir.TensorProtocol]
) -> dict[int, ir.TensorProtocol]:
    """Returns the replacements that undo these."""
    if not replacements:
        return {}
    undoing = {
        id(replacements[id(tensor)]): tensor
        for tensor in stored_tensors(model)
        if id(tensor) in replacements
    }
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            value.const_value = replacements.get(id(value.const_value), value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if id(attribute.value) in replacements:
                    node.attributes[name] = ir.AttrTensor(name, replacements[id(attribute.value)])
    return undoing
