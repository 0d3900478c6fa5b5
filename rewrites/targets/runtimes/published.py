"""The tables that runtimes publish, as the [ops] of ours."""

import re
from collections.abc import Iterator
from typing import Any

import onnx

from opwright.graph.schemas import own_schemas
from opwright.models.errors import InputError
from opwright.rewrites.targets import onnxruntime_cpu, registries
from opwright.rewrites.targets.table_files import schemas_of

_CUDA = "CUDAExecutionProvider"
_TENSORRT_TYPES = {
    "FP32": "float32",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP8": "float8e4m3fn",
    "INF64": "int64",  # a misprint in the table
}
_FLOATS = ["bfloat16", "float16", "float32"]
# The limits that the tables give in prose, other than that an input must be constant.
_TENSORRT_LIMITS: dict[str, dict[str, Any]] = {
    "AveragePool": {"ranks": [4, 5]},
    "DequantizeLinear": {"symmetric": True},
    "GridSample": {"ranks": [4, 4]},
    "LSTM": {"attributes": {"input_forget": [0], "layout": [0]}},
    "MaxPool": {"ranks": [4, 5]},
    "QuantizeLinear": {
        "types": {"T2": ["float8e4m3fn", "int4", "int8"], "T1": _FLOATS},
        "symmetric": True,
    },
    "Resize": {"attributes": {"mode": ["linear", "nearest"], "antialias": [0]}},
    "ScatterND": {"attributes": {"reduction": ["none"]}},
    "TopK": {"attributes": {"sorted": [1]}},
}
_COREML_LIMITS: dict[str, dict[str, Any]] = {
    "And": {"types": ["bool"]},
    "Conv": {"ranks": [3, 4], "constant_inputs": ["B"]},
    "ConvTranspose": {
        "constant_inputs": ["W", "B"],
        "attributes": {"auto_pad": ["NOTSET", "VALID"]},
    },
    "GatherND": {"attributes": {"batch_dims": [0]}},
    "Gemm": {"constant_inputs": ["B"]},
    "Pow": {"types": ["float32"]},
    "Slice": {"constant_inputs": ["starts", "ends", "axes", "steps"]},
    "Split": {"constant_inputs": ["split"]},
    "Where": {"types": ["float16", "float32"]},
    **{
        op: {"ranks": [4, 4]}
        for op in ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "GridSample", "MaxPool")
    },
}


def cuda_ops() -> dict[str, Any]:
    if not (registered := onnxruntime_cpu.registry(_CUDA)):
        raise InputError("this needs onnxruntime-gpu and its CUDA libraries")
    entries = {}
    for domain, op_type in sorted(registered):
        is_known = domain == "" and (domain, op_type) in own_schemas()
        if domain == "com.microsoft" or is_known:
            kernels = onnxruntime_cpu.registered_kernels(_CUDA, domain, op_type)
            entries[f"{domain}::{op_type}".removeprefix("::")] = registries.entry_of(
                domain, op_type, kernels
            )
    return entries


def _rows(markdown: str) -> Iterator[list[str]]:
    for line in markdown.splitlines():
        if line.startswith("|"):
            yield [cell.strip() for cell in line.strip("| ").split("|")] + ["", "", ""]


def tensorrt_release(markdown: str) -> tuple[str, list[int]]:
    """Its name and its opsets."""
    found = re.search(r"(TensorRT [\d.]+) supports .*? opset (\d+) to opset (\d+)", markdown)
    if found is None:
        raise InputError("this is not docs/operators.md of onnx-tensorrt")
    return found[1], [int(found[2]), int(found[3])]


def tensorrt_ops(markdown: str) -> dict[str, Any]:
    entries = {}
    for op, supported, listed, notes, *_ in _rows(markdown):
        if supported != "Y" or not (versions := schemas_of(op)):
            continue
        types = {_TENSORRT_TYPES.get(name, name.lower()) for name in re.findall(r"\w+", listed)}
        if op == "DequantizeLinear":  # whose row has the types of its input alone
            types.update(_FLOATS)
        inputs = {each.name for schema in versions for each in schema.inputs}
        constants = re.findall(r"`(\w+)` must be an? (?:initializer|build-time|constant)", notes)
        entry = {"types": sorted(types), **_TENSORRT_LIMITS.get(op, {})}
        if constants := [name for name in constants if name in inputs]:
            entry["constant_inputs"] = constants
        entries[op] = entry
    return entries


def coreml_ops(markdown: str) -> dict[str, Any]:
    # The table misspells the case of some names.
    spellings = {each.name.lower(): each.name for each in onnx.defs.get_all_schemas()}
    entries = {}
    for name, *_ in _rows(markdown):
        domain, _, op_type = name.partition(":")
        if domain == "ai.onnx":
            op = spellings[op_type.lower()]
            entries[op] = _COREML_LIMITS.get(op, True)
        elif domain == "com.microsoft":
            entries[f"{domain}::{op_type}"] = True
    return entries
