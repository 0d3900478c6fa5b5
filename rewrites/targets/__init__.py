"""Targets: which nodes a runtime can run."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnxruntime

from opwright.models.errors import InputError
from opwright.rewrites.targets import adapter
from opwright.rewrites.targets.onnxruntime_cpu import OnnxRuntimeCpu
from opwright.rewrites.targets.runtimes.onnxruntime import releases
from opwright.rewrites.targets.table import Table
from opwright.rewrites.targets.table_files import read_table
from opwright.rewrites.targets.target import CPU, Runtime, Target

__all__ = ["CPU", "PORTABLE", "Names", "Runtime", "Target", "built_in_names", "find"]

# The name of a built-in target or the path of a TOML file, or several of those.
Names: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

PORTABLE = "portable"
# OpenVINO's CPU back end is built on oneDNN.
ALIASES = {"onednn": "openvino"}


def built_in_names() -> list[str]:
    return [PORTABLE, CPU, *adapter.tables()]


def find(names: Names, fuse: bool = False, **options: Any) -> Target:
    """`options` are the other fields of `Target`."""
    listed = [names] if isinstance(names, str | os.PathLike) else names
    texts = dict.fromkeys(os.fspath(each) for each in listed or [CPU if fuse else PORTABLE])
    target = Target(tuple(map(_runtime, texts)), fuse, **options)
    if not target.opsets:
        raise InputError(f"{target.name} have no opset in common")
    return target


def _runtime(text: str) -> Runtime:
    name = text.lower()
    return _installed(name) if name in (PORTABLE, CPU) else _table(text)


@functools.cache
def _installed(name: str) -> Runtime:
    return OnnxRuntimeCpu(name, standard_only=name == PORTABLE)


def _table(text: str, extended_by: tuple[Path, ...] = ()) -> Table:
    if text.lower().endswith(".toml"):
        path = extended_by[-1].parent / text if extended_by else Path(text)
        if path.resolve() in map(Path.resolve, extended_by):
            raise InputError(f"{path} extends itself")
        return read_table(path, path.stem, lambda base: _table(base, (*extended_by, path)))
    name = ALIASES.get(text.lower(), text.lower())
    if name in (PORTABLE, CPU):  # as the base of a file
        return _installed_as_table(name)
    name = re.sub(r"(@\d+\.\d+)\.\d+$", r"\1", name)  # a patch release has the same kernels
    if name == "mkldnn":
        raise InputError("MKL-DNN is now called oneDNN: use the target onednn")
    if name not in adapter.tables():
        oldest, *_, newest = versions = releases.names()
        others = [each for each in built_in_names() if each not in versions]
        known = ", ".join([*others, *ALIASES, f"{oldest} to {newest}"])
        raise InputError(f"there is no target {text!r}; give one of {known}, or a .toml file")
    return _built_in(name)


def _installed_as_table(name: str) -> Table:
    table = _built_in(releases.nearest(onnxruntime.__version__))
    kernels = {
        op: each
        for op, each in table.kernels.items()
        if name == CPU or onnx.defs.has(op) or op.startswith("ai.onnx.ml::")
    }
    return dataclasses.replace(table, name=name, kernels=kernels, release=None)


@functools.cache
def _built_in(name: str) -> Table:
    table = read_table(adapter.tables()[name], name, _table)
    return dataclasses.replace(table, release=name.partition("@")[2] or None)
