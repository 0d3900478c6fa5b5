"""Writing a model without ever damaging one that is already there."""

import contextlib
import filecmp
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from opwright.models import data_files, files, loading, map_types
from opwright.models.data_files import Replacements, external_tensors, relocated
from opwright.models.errors import InputError, root_cause
from opwright.models.graphs import all_nodes, stored_tensors

# Protobuf stops at 2 GiB, and the nodes need some of that.
_LARGEST_INLINE_WEIGHTS = 1800 << 20
# Runtimes read shapes and axes while they check a model, before they open its data file.
_SMALLEST_EXTERNAL_TENSOR = 1024
_DIGEST_LENGTH = 16


def fits_one_message(model: ir.Model) -> bool:
    """Whether protobuf can hold the weights that are in no data file yet."""
    inline = (each for each in stored_tensors(model) if not isinstance(each, ir.ExternalTensor))
    return sum(tensor.nbytes for tensor in inline) <= _LARGEST_INLINE_WEIGHTS


def save(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Write `model`, with a data file beside it if it came with one or is too large without."""
    path = Path(path)
    try:
        files.check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        _save(model, path.parent.resolve() / path.name)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _save(model: ir.Model, path: Path) -> None:
    sources = {Path(tensor.path) for tensor in external_tensors(model)}
    if path in sources:
        raise InputError(f"{path} holds the model's weights; choose another name for the output")
    earlier = _data_files_of(path)
    ours = sorted(file for file in earlier if _is_named_after(file, path))
    has_data_file = bool(sources) or not fits_one_message(model)
    stored = stored_tensors(model) if has_data_file else ()
    large = list({id(tensor): tensor for tensor in stored if _belongs_outside(tensor)}.values())
    staying = [
        relocated(tensor, Path(tensor.path), path.parent)
        for tensor in large
        if isinstance(tensor, ir.ExternalTensor) and Path(tensor.path) in earlier
    ]
    with files.scratch_beside(path) as new_model, files.scratch_beside(path) as new_data:
        outside = (
            staying if len(staying) == len(large) else _write_data(large, new_data, path, ours)
        )
        moved = _with_the_rest_loaded(model, dict(zip(map(id, large), outside, strict=True)))
        _write_model(_serialize(model, moved), new_model)
        if new_data.exists():
            files.publish(new_data, Path(outside[0].path))
        files.publish(new_model, path)
    for file in set(ours) - {Path(tensor.path) for tensor in outside}:
        if not data_files.is_in_use(file):
            if file in sources:
                data_files.swap_tensors(model, moved)  # so that it can be saved again
            with contextlib.suppress(OSError):  # the new model is whole all the same
                file.unlink()


def to_proto(model: ir.Model, moved: Replacements | None = None) -> onnx.ModelProto:
    """The model with its weights inline, except those that `moved` places in a data file."""
    return _serialize(model, _with_the_rest_loaded(model, moved or {}))


def _serialize(model: ir.Model, replacements: Replacements) -> onnx.ModelProto:
    originals = data_files.swap_tensors(model, replacements)
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model cannot be stored as ONNX: {root_cause(error)}") from error
    finally:
        data_files.swap_tensors(model, originals)
    map_types.put_back(proto.graph)
    return proto


def to_proto_and_folder(model: ir.Model) -> tuple[onnx.ModelProto, Path | None]:
    """With its weights left in their data files, and the folder in which to look for those."""
    large = list(filter(_belongs_outside, external_tensors(model)))
    if not large:
        return to_proto(model), None
    folder = Path(os.path.commonpath({tensor.base_dir for tensor in large}))
    moved = {id(tensor): relocated(tensor, Path(tensor.path), folder) for tensor in large}
    return to_proto(model, moved), folder


def _with_the_rest_loaded(model: ir.Model, moved: Replacements) -> Replacements:
    rest = [tensor for tensor in external_tensors(model) if id(tensor) not in moved]
    loaded = ir.external_data.convert_tensors_from_external(rest)
    return {**moved, **dict(zip(map(id, rest), loaded, strict=True))}


def _belongs_outside(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _SMALLEST_EXTERNAL_TENSOR


def _data_files_of(path: Path) -> set[Path]:
    """The data files of the model at `path`, which is about to be replaced."""
    if not data_files.mentions(path, "location"):  # the key by which a tensor names its file
        return set()
    try:
        named = {Path(tensor.path) for tensor in external_tensors(loading.read(path))}
    except InputError:
        return set()
    return {file for file in named if file.is_relative_to(path.parent)}


def _is_named_after(file: Path, path: Path) -> bool:
    pattern = rf"{re.escape(str(path))}(\.[0-9a-f]{{{_DIGEST_LENGTH}}})?\.data"
    return re.fullmatch(pattern, str(file)) is not None


def _write_model(proto: onnx.ModelProto, scratch: Path) -> None:
    if (form := loading.format_of(scratch)) != "onnxtxt":
        onnx.save(proto, scratch, form)
        return
    model = ir.serde.deserialize_model(proto)
    for node in all_nodes(model):
        for attribute in node.attributes.values():
            if isinstance(attribute.value, ir.serde.TensorProtoTensor):
                attribute.value.name = None  # ONNX prints this name but cannot parse it
    onnx.save(proto, scratch, form)
    with contextlib.suppress(InputError):
        if _weights_in(loading.read(scratch)) == _weights_in(model):
            return
    raise InputError(f"{scratch.suffix} text cannot hold this model exactly; write an .onnx file")


def _weights_in(model: ir.Model) -> list[object]:
    return [
        list(tensor.string_data()) if isinstance(tensor, ir.StringTensor) else tensor.tobytes()
        for tensor in stored_tensors(model)
        if not isinstance(tensor, ir.ExternalTensor)
    ]


def _write_data(
    tensors: Sequence[ir.TensorProtocol], scratch: Path, path: Path, earlier: Collection[Path]
) -> list[ir.ExternalTensor]:
    """Fill `scratch`, and return the tensors as they will be once it has its final name."""
    written = ir.external_data.convert_tensors_to_external(tensors, path.parent, scratch.name)
    name = _name_for(scratch, path, earlier)
    return [relocated(tensor, name, path.parent) for tensor in written]


def _name_for(scratch: Path, path: Path, earlier: Collection[Path]) -> Path:
    """A name for the data file. An existing file is never overwritten: a model may need it."""
    usual = path.with_name(f"{path.name}.data")
    for file in (*earlier, usual):
        if file.is_file() and filecmp.cmp(scratch, file, shallow=False):
            return file
    if not os.path.lexists(usual):
        return usual
    with scratch.open("rb") as contents:
        digest = hashlib.file_digest(contents, "sha256").hexdigest()
    return path.with_name(f"{path.name}.{digest[:_DIGEST_LENGTH]}.data")
