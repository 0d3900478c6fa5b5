"""Reading a target's TOML file. docs/targets.md describes the format."""

import difflib
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opwright.graph import schemas
from opwright.models.errors import InputError
from opwright.rewrites.targets.kernels import EVERY_OPSET, Kernel, type_name
from opwright.rewrites.targets.table import Table

FORMAT = 1
_TABLE_KEYS = (
    "format",
    "name",
    "description",
    "opsets",
    "ir_version",
    "highest_rank",
    "types",
    "folds_constants",
    "expands_functions",
    "ops",
)
_KERNEL_KEYS = (
    "types",
    "opsets",
    "attributes",
    "refused_attributes",
    "constant_inputs",
    "ranks",
    "symmetric",
)
_ELEMENT_TYPES = [type_name(f"tensor({each.name.lower()})") for each in ir.DataType if each]
_KINDS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def read_table(path: Path) -> Table:
    try:
        return _table(tomllib.loads(path.read_text("utf-8-sig")), path.stem)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, which TOML requires; save it as that") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _table(data: dict[str, Any], default_name: str) -> Table:
    if "format" not in data:
        raise ValueError(f"it must start with `format = {FORMAT}`")
    if _typed(data["format"], int, "format") != FORMAT:
        raise ValueError(f"it has format {data['format']}, and this opwright reads {FORMAT}")
    _require_known(data, _TABLE_KEYS, "key")
    if "ops" not in data:
        raise ValueError("it has no [ops] table")
    opsets = _range(data.get("opsets", [1, schemas.NEWEST_OPSET]), "opsets")
    if not 1 <= opsets[0] <= schemas.NEWEST_OPSET:
        raise ValueError(f"the first of the opsets must be from 1 to {schemas.NEWEST_OPSET}")
    types = _type_names(data["types"], "types") if "types" in data else None
    return Table(
        _typed(data.get("name", ""), str, "name") or default_name,
        _typed(data.get("description", "described by its own file"), str, "description"),
        range(opsets[0], min(opsets[-1], schemas.NEWEST_OPSET) + 1),
        _typed(data.get("ir_version", onnx.IR_VERSION), int, "ir_version"),
        {op: _kernels(op, entry, types) for op, entry in _typed(data["ops"], dict, "ops").items()},
        _typed(data.get("folds_constants", False), bool, "folds_constants"),
        _typed(data.get("expands_functions", False), bool, "expands_functions"),
        highest_rank=_highest_rank(data.get("highest_rank")),
    )


def _highest_rank(entry: Any) -> int | None:
    if entry is not None and _typed(entry, int, "highest_rank") < 1:
        raise ValueError(f"highest_rank must be 1 or more, not {entry}")
    return None if entry is None else int(entry)


def _kernels(op: str, entry: Any, types: frozenset[str] | None) -> list[Kernel]:
    domain, _, op_type = op.rpartition("::")
    is_standard = schemas.find(op_type, schemas.NEWEST_OPSET) is not None
    if not domain and not is_standard and ("", op) not in schemas.own_schemas():
        standard = [each.name for each in onnx.defs.get_all_schemas() if not each.domain]
        _require_known([op], standard, "ONNX op")
    if isinstance(entry, bool):
        return [Kernel(data_types=types)] * entry
    if isinstance(entry, list) and not any(isinstance(each, dict) for each in entry):
        return [Kernel(data_types=_type_names(entry, op))]
    if not isinstance(entry, list | dict):
        raise ValueError(f"{op} must be true, a list of types or a table, not {entry!r}")
    alternatives = entry if isinstance(entry, list) else [entry]
    return [_kernel(op, _typed(each, dict, op), types) for each in alternatives]


def _kernel(op: str, entry: dict[str, Any], default_types: frozenset[str] | None) -> Kernel:
    _require_known(entry, _KERNEL_KEYS, f"key of {op}")
    by_variable = entry["types"] if isinstance(entry.get("types"), dict) else {}
    is_plain = "types" in entry and not isinstance(entry["types"], dict)
    allowed, refused = (
        {
            name: _typed(values, list, f"{op}.{key}.{name}")
            for name, values in _typed(entry.get(key, {}), dict, f"{op}.{key}").items()
        }
        for key in ("attributes", "refused_attributes")
    )
    constants = _typed(entry.get("constant_inputs", []), list, f"{op}.constant_inputs")
    constants = [_typed(name, str, f"each of {op}.constant_inputs") for name in constants]
    domain, _, op_type = op.rpartition("::")
    if versions := schemas_of(op_type, domain):
        variables = {each.type_param_str for one in versions for each in one.type_constraints}
        _require_known(by_variable, variables, f"type variable of {op}")
        names = {name for one in versions for name in one.attributes}
        _require_known([*allowed, *refused], names, f"attribute of {op}")
        inputs = {each.name for one in versions for each in one.inputs}
        _require_known(constants, inputs, f"input of {op}")
    return Kernel(
        _range(entry["opsets"], f"{op}.opsets") if "opsets" in entry else EVERY_OPSET,
        _type_names(entry["types"], f"{op}.types") if is_plain else default_types,
        {name: _type_names(each, f"{op}.types.{name}") for name, each in by_variable.items()},
        allowed,
        refused,
        frozenset(constants),
        _range(entry["ranks"], f"{op}.ranks") if "ranks" in entry else None,
        is_symmetric=_typed(entry.get("symmetric", False), bool, f"{op}.symmetric"),
    )


def schemas_of(op_type: str, domain: str = "") -> list[onnx.defs.OpSchema]:
    """Every version of an op, oldest first."""
    found = (schemas.find(op_type, opset, domain) for opset in range(1, schemas.NEWEST_OPSET + 1))
    return list({each.since_version: each for each in found if each is not None}.values())


def _type_names(entry: Any, where: str) -> frozenset[str]:
    texts = [_typed(each, str, f"each type of {where}") for each in _typed(entry, list, where)]
    names = [text if "(" in text else type_name(f"tensor({text})") for text in texts]
    elements = [re.sub(r"^((seq|optional)\()+(\w+)\)+$", r"\3", name) for name in names]
    _require_known(elements, _ELEMENT_TYPES, f"type (in {where})")
    return frozenset(names)


def _range(entry: Any, where: str) -> range:
    bounds = [_typed(each, int, f"each of {where}") for each in _typed(entry, list, where)]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError(f"{where} must be [first, last], not {entry}")
    return range(bounds[0], bounds[1] + 1)


def _typed(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{where} must be {_KINDS[kind]}, not {value!r}")
    return value


def _require_known(given: Collection[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = (
                f"did you mean {close[0]!r}?" if close else f"try {', '.join(sorted(known)[:30])}"
            )
            raise ValueError(f"{name!r} is no {kind}; {hint}")
