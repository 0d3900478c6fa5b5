"""What a build of onnxruntime says of itself: its records of kernels, and its newest versions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

from opwright.graph import schemas
from opwright.models.errors import RunError
from opwright.rewrites.targets.kernels import EVERY_OPSET, Kernel, schemas_of, type_name

# Raises RunError if it refuses the model.
Load = Callable[[onnx.ModelProto], object]

_NO_LAST_VERSION = 2**31 - 1


def kernel_of(
    domain: str, op_type: str, versions: Sequence[int], constraints: Mapping[str, Sequence[str]]
) -> Kernel:
    types = {name: frozenset(map(type_name, allowed)) for name, allowed in constraints.items()}
    return Kernel(_opsets_of(domain, op_type, *versions), types=types)


def _opsets_of(domain: str, op_type: str, first: int, last: int) -> range:
    """A kernel with no last version serves only the version of the op that it was written for."""
    if schemas.find(op_type, schemas.NEWEST_OPSET, domain) is None:
        return EVERY_OPSET
    served = range(first, (first if last == _NO_LAST_VERSION else last) + 1)
    opsets = [
        opset
        for opset in range(first, schemas.NEWEST_OPSET + 1)
        # LayerNormalization, for one, was onnxruntime's before it was ONNX's.
        if getattr(schemas.find(op_type, opset, domain), "since_version", first) in served
    ]
    return range(opsets[0], opsets[-1] + 1) if opsets else range(0)


def entry_of(domain: str, op_type: str, kernels: list[Kernel]) -> Any:
    """The registry has a record for each version and type. Join those that differ in one type."""
    versions = schemas_of(op_type, domain)
    if not versions:
        first = schemas.own_schemas()[domain, op_type].inputs[:1]
        types = [kernel.types.get(each.typeStr) for kernel in kernels for each in first]
        return sorted(set[str]().union(*filter(None, types))) if types and all(types) else True
    variables = {each.type_param_str for one in versions for each in one.type_constraints}
    merged: list[tuple[range, dict[str, frozenset[str]]]] = []
    for kernel in sorted(kernels, key=lambda each: each.opsets.start):
        new = {name: types for name, types in kernel.types.items() if name in variables}
        for opsets, old in merged:
            is_alike = opsets == kernel.opsets and old.keys() == new.keys()
            if is_alike and sum(old[name] != new[name] for name in old) <= 1:
                old.update({name: old[name] | new[name] for name in old})
                break
        else:
            merged += [(kernel.opsets, new)] if kernel.opsets else []
    joined: list[dict[str, Any]] = []
    for opsets, by_variable in merged:
        listed = {name: sorted(types) for name, types in sorted(by_variable.items())}
        for entry in joined:
            if entry["types"] == listed and entry["opsets"][1] + 1 == opsets.start:
                entry["opsets"][1] = opsets[-1]
                break
        else:
            joined.append({"opsets": [opsets[0], opsets[-1]], "types": listed})
    return joined


def newest_opset(load: Load, domain: str = "") -> int:
    tried = range(schemas.NEWEST_OPSET, 0, -1)
    return next(opset for opset in tried if _loads(load, 8, {"": 13, domain: opset}))


def newest_ir_version(load: Load) -> int:
    return next(each for each in range(onnx.IR_VERSION, 0, -1) if _loads(load, each, {"": 13}))


def _loads(load: Load, ir_version: int, opsets: Mapping[str, int]) -> bool:
    imports = ", ".join(f'"{domain}": {opset}' for domain, opset in opsets.items())
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    try:
        load(onnx.parser.parse_model(header + "g (float x) => (float x) {}"))
    except RunError:
        return False
    return True
