"""The files beside a model that hold its weights."""

import functools
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from opwright.models.errors import InputError
from opwright.models.graphs import all_graphs, stored_tensors

LARGEST_MODEL_FILE = (2 << 30) - 1  # protobuf's limit
# Maps the id of a tensor to what stands in for it.
Replacements = Mapping[int, ir.TensorProtocol]


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in stored_tensors(model) if isinstance(tensor, ir.ExternalTensor))


def relocated(tensor: ir.ExternalTensor, path: Path, folder: Path) -> ir.ExternalTensor:
    """The tensor as stored in `path`, with its location relative to a model in `folder`."""
    return ir.ExternalTensor(
        path.relative_to(folder).as_posix(),
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
        base_dir=folder,
    )


def swap_tensors(model: ir.Model, replacements: Replacements) -> Replacements:
    """Put other tensors into the model, and return the replacements that would undo that."""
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


def resolve(model: ir.Model) -> None:
    """Check each external tensor, and give it the real path of its file."""
    find = functools.cache(_find)
    resolved = {}
    for tensor in external_tensors(model):
        path, folder, size = find(os.fspath(tensor.base_dir), os.fspath(tensor.location))
        offset = tensor.offset or 0
        if offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
            raise InputError(
                f"the offset or length of {tensor.name!r} does not fit its shape; "
                "export the model again"
            )
        if size < offset + tensor.nbytes:
            raise InputError(
                f"the data file {tensor.path} is cut short: {tensor.name!r} lies past its end; "
                "download it again, with `git lfs pull` if it is a Git LFS pointer"
            )
        resolved[id(tensor)] = relocated(tensor, path, folder)
    swap_tensors(model, resolved)


def _find(base: str, location: str) -> tuple[Path, Path, int]:
    """The real path of a data file, the folder that may hold it, and its size."""
    folder, named = Path(base).resolve(), Path(base, location)
    if "\0" in location:
        raise InputError(f"{location!r} cannot name a data file; export the model again")
    path = Path(os.path.realpath(named))
    if Path(location).is_absolute() or ".." in Path(location).parts:
        homes = []
    else:
        # A Hugging Face cache links REPOSITORY/snapshots/REVISION/FILE to REPOSITORY/blobs/HASH.
        snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
        homes = [folder, *(parent.with_name("blobs") for parent in snapshots)]
    if (home := next(filter(path.is_relative_to, homes), None)) is None:
        raise InputError(
            f"the data file {location} leads outside the model's folder; "
            "keep the file itself beside the model"
        )
    try:
        status = path.stat()
        if not path.is_file():
            raise InputError(f"{named} is not a plain file; keep the data file beside the model")
        path.open("rb").close()
    except FileNotFoundError as error:
        raise InputError(f"the data file {named} is missing; keep it beside the model") from error
    except OSError as error:
        raise InputError(f"cannot read the data file {named}: {error.strerror}") from error
    if status.st_nlink > 1:
        raise InputError(f"ONNX refuses the data file {named}, a hard link; use a copy of it")
    return path, home, status.st_size


def is_in_use(data_file: Path) -> bool:
    """Whether a file beside it, or a model in a folder above, may refer to it."""
    try:
        above = [path for folder in data_file.parents[1:] for path in folder.glob("*.onnx")]
        others = (path for path in [*data_file.parent.iterdir(), *above] if path != data_file)
        return any(_refers_to(path, data_file) for path in others if path.is_file())
    except OSError:
        return True


def _refers_to(path: Path, data_file: Path) -> bool:
    return path.samefile(data_file) or (path.suffix != ".data" and mentions(path, data_file.name))


def mentions(path: Path, text: str) -> bool:
    """Whether a file that may be a model holds `text`. Much quicker than parsing it."""
    if not path.is_file() or not 0 < path.stat().st_size <= LARGEST_MODEL_FILE:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(os.fsencode(text)) >= 0
