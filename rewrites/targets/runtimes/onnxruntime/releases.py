"""The table of one release: what its registry claims and a run confirms, less the last one's."""

import tomllib
from collections import defaultdict
from typing import Any

from opwright.graph import schemas
from opwright.models.errors import InputError, RunError
from opwright.rewrites.targets import adapter, registries
from opwright.rewrites.targets.adapter import Survey
from opwright.rewrites.targets.kernels import Kernel

_ML = "ai.onnx.ml"
_DOMAINS = ("", _ML, "com.microsoft")


def names() -> list[str]:
    """Oldest first."""
    return [name for name in adapter.tables() if name.startswith("onnxruntime@")]


def nearest(version: str) -> str:
    """The newest table that is no newer than a version such as "1.31.1"."""
    return [name for name in names() if _number(name) <= _number(version)][-1]


def _number(text: str) -> list[int]:
    return [int(part) for part in text.rpartition("@")[2].split(".")[:2]]


def ops_of(name: str) -> dict[str, Any]:
    """As the files spell them. Each of their entries replaces the inherited one whole."""
    data = tomllib.loads(adapter.tables()[name].read_text("utf-8"))
    ops = (ops_of(data["extends"]) if "extends" in data else {}) | data["ops"]
    return {op: entry for op, entry in ops.items() if entry}


def differences(ops: dict[str, Any], base: str) -> dict[str, Any]:
    old = ops_of(base)
    return {op: ops.get(op, []) for op in sorted(old | ops) if ops.get(op) != old.get(op)}


def limits(survey: Survey) -> dict[str, Any]:
    loads = survey.process.load
    return {
        "opsets": [1, registries.newest_opset(loads)],
        "ir_version": registries.newest_ir_version(loads),
    }


def table(survey: Survey) -> dict[str, Any]:
    if "@" not in survey.target:
        raise InputError("name the release, as in onnxruntime@1.17")
    settings = {
        "description": f"the CPU provider of {survey.process.version}, probed by running it",
        **limits(survey),
        "faults": faults_shown(survey),
    }
    ops = survey.confirm(_claimed(survey), settings["opsets"][1])
    if older := [name for name in names() if _number(name) < _number(survey.target)]:
        return {"extends": older[-1], **settings, "ops": differences(ops, older[-1])}
    return {**settings, "folds_constants": True, "expands_functions": True, "ops": ops}


def faults_shown(survey: Survey) -> list[str]:
    quirks = survey.process.adapter.quirks
    return [
        each.fault.name for each in quirks if each.fault and not survey.passes(each.fault.example)
    ]


def _claimed(survey: Survey) -> dict[str, Any]:
    try:
        records, own_schemas = survey.process.call("registry")
    except RunError as error:
        raise InputError(f"cannot read the registry: {error}") from error
    newest_ml = registries.newest_opset(survey.process.load, _ML)
    kernels = defaultdict(list)
    for domain, op_type, versions, constraints in records:
        kernel = registries.kernel_of(domain, op_type, versions, constraints)
        stop = newest_ml + 1 if domain == _ML else kernel.opsets.stop
        # It runs float16 nodes as float32, between casts of its own.
        types = {
            name: each | {"float16"} if "float32" in each else each
            for name, each in kernel.types.items()
            if not any(one.startswith("sparse_") for one in each)
        }
        if domain in _DOMAINS and (domain, op_type) in schemas.own_schemas():
            opsets = range(kernel.opsets.start, min(stop, kernel.opsets.stop))
            kernels[domain, op_type].append(Kernel(opsets, types=types))
    ops = {}
    for (domain, op_type), found in sorted(kernels.items()):
        entry = registries.entry_of(domain, op_type, found)
        name = f"{domain}::{op_type}".removeprefix("::")
        if schemas.find(op_type, schemas.NEWEST_OPSET, domain) is None:
            types = {} if entry is True else {"types": entry}
            entry = [types | _since_added(domain, op_type, *own_schemas[name])]
        ops[name] = entry
    return {op: entry for op, entry in ops.items() if entry}


def _since_added(
    domain: str, op_type: str, attributes: list[str], inputs: list[int], outputs: list[int]
) -> dict[str, Any]:
    """onnxruntime's own ops gain attributes and inputs with no change of version."""
    newest = schemas.own_schemas()[domain, op_type]
    limits: dict[str, Any] = {}
    if added := sorted(newest.attributes.keys() - set(attributes)):
        limits["attributes"] = {name: [] for name in added}
    if inputs != [newest.min_input, newest.max_input]:
        limits["inputs"] = inputs
    if outputs != [newest.min_output, newest.max_output]:
        limits["outputs"] = outputs
    return limits
