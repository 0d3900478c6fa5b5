"""Inputs and outputs on disk: .npz, .npy and ONNX's .pb."""

import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from opwright.models import dtypes, files
from opwright.models.dtypes import Array, Data
from opwright.models.errors import InputError
from opwright.models.graphs import required_inputs
from opwright.models.inputs import conform

SUFFIXES = (".npz", ".npy", ".pb")


def read_inputs(sources: Sequence[str], graph: ir.Graph) -> dict[str, Data]:
    """Read inputs from files, `NAME=FILE` pairs or folders of `input_N.pb`.

    Tensors that carry no input's name go to the remaining inputs, in order.
    """
    names = [value.name or "" for value in graph.inputs]
    feeds: dict[str, Data] = {}
    unnamed: list[Data] = []
    for source in sources:
        name, _, file = source.partition("=")
        if not file or Path(source).exists():
            name, file = "", source
        for path in _files_in(Path(file)):
            for stored_name, data in _read(path, graph, name, len(feeds) + len(unnamed)):
                if name or stored_name:
                    feeds[name or stored_name] = data
                else:
                    unnamed.append(data)
    waiting = [value.name or "" for value in required_inputs(graph) if value.name not in feeds]
    if len(unnamed) > len(waiting):
        raise InputError(f"more tensors were given than the model has inputs ({', '.join(names)})")
    return conform(feeds | dict(zip(waiting, unnamed, strict=False)), graph)


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if re.fullmatch(r"input_\d+\.pb", file.name)]
    if not found:
        raise InputError(f"{path} holds no input_0.pb")
    return sorted(found, key=lambda file: int(file.stem.removeprefix("input_")))


def _read(path: Path, graph: ir.Graph, name: str, position: int) -> list[tuple[str, Data]]:
    suffix = _suffix(path)
    try:
        if suffix == ".pb":
            inputs = {value.name: value for value in graph.inputs}
            likely = inputs.get(name) or next(iter(required_inputs(graph)[position:]), None)
            is_sequence = likely is not None and isinstance(likely.type, ir.SequenceType)
            stored_name, data = read_protobuf(path, is_sequence)
            return [(stored_name if stored_name in inputs else "", data)]
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [("", loaded)]
        with loaded:
            # np.savez calls its positional arguments arr_0, arr_1 and so on.
            return [("" if re.fullmatch(r"arr_\d+", key) else key, loaded[key]) for key in loaded]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy, zipfile, zlib, protobuf and ONNX each have their own
        # NumPy's message goes on to suggest unpickling the file.
        cause = "it is pickled or in another format" if "pickle" in str(error) else error
        raise InputError(
            f"{path} is not a {suffix} file of plain tensors: {cause}; "
            "save arrays of numbers or text with numpy.save"
        ) from error


def read_protobuf(path: Path, is_sequence: bool = False) -> tuple[str, Data]:
    """The name and the contents of a TensorProto or a SequenceProto."""
    if is_sequence:
        sequence = onnx.SequenceProto.FromString(path.read_bytes())
        return sequence.name, numpy_helper.to_list(sequence)
    tensor = onnx.load_tensor(path, format="protobuf")
    return tensor.name, numpy_helper.to_array(tensor, str(path.parent))


def write_outputs(
    outputs: Mapping[str, Data], path: Path, model_files: Collection[Path] = ()
) -> list[Path]:
    """Write one .npz, or one .npy or .pb per output, numbered if there are several.

    Nothing is written if that would replace one of `model_files`.
    """
    suffix = _suffix(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".npz":
            _spare(model_files, [path])
            _write_archive(flattened(outputs), path)
            return [path]
        leaves = (
            each
            for data in outputs.values()
            for each in (data if isinstance(data, list) else [data])
        )
        is_whole = suffix == ".pb" and all(isinstance(each, np.ndarray) for each in leaves)
        items = outputs if is_whole else flattened(outputs)
        paths = [path.with_stem(f"{path.stem}_{index}") for index in range(len(items))]
        paths = [path] if len(items) == 1 else paths
        _spare(model_files, paths)
        for (name, data), destination in zip(items.items(), paths, strict=True):
            with files.replacing(destination) as scratch, scratch.open("wb") as file:
                if isinstance(data, list):
                    file.write(numpy_helper.from_list(data, name).SerializeToString())
                elif suffix == ".pb":
                    file.write(numpy_helper.from_array(data, name).SerializeToString())
                else:
                    np.save(file, _storable(data))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    return paths


def _spare(model_files: Collection[Path], destinations: Sequence[Path]) -> None:
    for destination in destinations:
        if destination.exists() and any(map(destination.samefile, model_files)):
            raise InputError(f"{destination} holds the model; choose another name for the outputs")


def _write_archive(arrays: Mapping[str, Array], path: Path) -> None:
    # np.savez takes names as keywords, so it cannot store an output that is called "file".
    with files.replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array))


def flattened(outputs: Mapping[str, Data]) -> dict[str, Array]:
    """A sequence gives its items, a map its keys and its values, and an absent output nothing."""
    arrays: dict[str, Array] = {}
    for name, data in outputs.items():
        if isinstance(data, list):
            arrays |= flattened({f"{name}[{index}]": item for index, item in enumerate(data)})
        elif isinstance(data, dict):
            arrays[f"{name}.keys"], arrays[f"{name}.values"] = map(
                np.array, ([*data], [*data.values()])
            )
        elif data is not None:
            arrays[name] = data
    return arrays


def _storable(array: Array) -> Array:
    """NumPy's format pickles objects and has no bfloat16, so use text and float32: both exact."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a tensor file must end in one of {', '.join(SUFFIXES)}")
    return path.suffix.lower()
