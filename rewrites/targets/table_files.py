"""Reading a target's TOML file. docs/targets.md describes the format."""

import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opwright.graph import schemas
from opwright.models.errors import InputError
from opwright.rewrites.targets import adapter
from opwright.rewrites.targets.kernels import (
    EVERY_OPSET,
    Kernel,
    data_variables,
    schemas_of,
    type_name,
)
from opwright.rewrites.targets.table import Table

FORMAT = 1
_KERNEL_KEYS = (
    "types",
    "opsets",
    "attributes",
    "refused_attributes",
    "constant_inputs",
    "ranks",
    "inputs",
    "outputs",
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


def read_table(path: Path, default_name: str, find_base: Callable[[str], Table]) -> Table:
    """`find_base` gives the table that this one extends."""
    try:
        return _table(tomllib.loads(path.read_text("utf-8-sig")), default_name, find_base)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, which TOML requires; save it as that") from error
    except (ValueError, InputError) as error:
        raise InputError(f"{path}: {error}") from error


def _table(data: dict[str, Any], default_name: str, find_base: Callable[[str], Table]) -> Table:
    extends = "extends" in data
    if "format" not in data and not extends:
        raise ValueError(f"it must start with `format = {FORMAT}`")
    if _typed(data.get("format", FORMAT), int, "format") != FORMAT:
        raise ValueError(f"it has format {data['format']}, and this opwright reads {FORMAT}")
    _require_known(data, _TABLE_KEYS, "key")
    if "ops" not in data and not extends:
        raise ValueError("it has no [ops] table")
    name = _typed(data.get("name", ""), str, "name") or default_name
    if extends:
        base = find_base(_typed(data["extends"], str, "extends"))
        base = replace(base, description=f"{base.name}, as changed by its own file")
    else:
        opsets, own = range(1, schemas.NEWEST_OPSET + 1), "described by its own file"
        base = Table(name, own, opsets, onnx.IR_VERSION, {}, adapter=adapter.find(name))
    settings = {
        field: read(data[key], key) for key, (field, read) in _SETTINGS.items() if key in data
    }
    table = replace(base, name=name, **settings)
    if "faults" in data:
        quirks = table.adapter.quirks if table.adapter else ()
        _require_known(table.faults, [each.fault.name for each in quirks if each.fault], "fault")
    kernels = dict(base.kernels)
    if "types" in data:
        kernels = {op: [_within(op, each, table) for each in kernels[op]] for op in kernels}
    entries = _typed(data.get("ops", {}), dict, "ops")
    for op, entry in entries.items():
        kernels[op] = _kernels(op, entry, table.default_types, kernels.get(op, ()))
    removed = {op for op, entry in entries.items() if entry is False and extends}
    return replace(table, kernels=kernels, removed=base.removed - entries.keys() | removed)


def _opsets(entry: Any, where: str) -> range:
    opsets = _range(entry, where)
    if not 1 <= opsets[0] <= schemas.NEWEST_OPSET:
        raise ValueError(f"the first of the opsets must be from 1 to {schemas.NEWEST_OPSET}")
    return range(opsets[0], min(opsets[-1], schemas.NEWEST_OPSET) + 1)


def _adapter(entry: Any, where: str) -> adapter.Adapter | None:
    _require_known([_typed(entry, str, where)], adapter.names(), where)
    return adapter.find(entry)


def _highest_rank(entry: Any, where: str) -> int:
    if _typed(entry, int, where) < 1:
        raise ValueError(f"{where} must be 1 or more, not {entry}")
    return int(entry)


def _data_variables_of(op: str) -> set[str]:
    domain, _, op_type = op.rpartition("::")
    return {name for schema in schemas_of(op_type, domain) for name in data_variables(schema)}


def _within(op: str, kernel: Kernel, table: Table) -> Kernel:
    """An inherited kernel, with no type of data but those that the table lists for every op."""
    allowed, data = table.default_types or frozenset(), _data_variables_of(op)
    return replace(
        kernel,
        data_types=allowed if kernel.data_types is None else allowed & kernel.data_types,
        types={
            name: each & allowed if name in data else each for name, each in kernel.types.items()
        },
    )


def _kernels(
    op: str, entry: Any, types: frozenset[str] | None, inherited: Sequence[Kernel]
) -> list[Kernel]:
    domain, _, op_type = op.rpartition("::")
    is_standard = schemas.find(op_type, schemas.NEWEST_OPSET) is not None
    if not domain and not is_standard and ("", op) not in schemas.own_schemas():
        standard = [each.name for each in onnx.defs.get_all_schemas() if not each.domain]
        _require_known([op], standard, "ONNX op")
    unlimited = Kernel(data_types=types)
    if isinstance(entry, bool):
        return [unlimited] * entry
    if entry == []:
        return []
    if isinstance(entry, list) and not any(isinstance(each, dict) for each in entry):
        entry = {"types": entry}
    if isinstance(entry, dict):
        return [_changed(each, op, entry) for each in inherited or [unlimited]]
    if not isinstance(entry, list):
        raise ValueError(f"{op} must be true, a list of types or a table, not {entry!r}")
    return [_changed(unlimited, op, _typed(each, dict, op)) for each in entry]


def _changed(kernel: Kernel, op: str, entry: dict[str, Any]) -> Kernel:
    """The kernel with the entry's limits, and its own where the entry has none."""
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
    if is_plain:
        data = _data_variables_of(op) if kernel.types else set()
        others = {name: each for name, each in kernel.types.items() if name not in data}
        kernel = replace(kernel, data_types=_type_names(entry["types"], op), types=others)
    types = {name: _type_names(each, f"{op}.types.{name}") for name, each in by_variable.items()}
    spans: dict[str, Any] = {
        key: _range(entry[key], f"{op}.{key}")
        for key in ("ranks", "inputs", "outputs")
        if key in entry
    }
    opsets = _range(entry["opsets"], f"{op}.opsets") if "opsets" in entry else EVERY_OPSET
    return replace(
        kernel,
        opsets=range(max(opsets.start, kernel.opsets.start), min(opsets.stop, kernel.opsets.stop)),
        types={**kernel.types, **types},
        attributes={**kernel.attributes, **allowed},
        refused_attributes={**kernel.refused_attributes, **refused},
        constant_inputs=kernel.constant_inputs | set(constants),
        **spans,
        is_symmetric=_flag(entry.get("symmetric", kernel.is_symmetric), f"{op}.symmetric"),
    )


def _type_names(entry: Any, where: str) -> frozenset[str]:
    texts = [_typed(each, str, f"each type of {where}") for each in _typed(entry, list, where)]
    names = [text if "(" in text else type_name(f"tensor({text})") for text in texts]
    elements = [re.sub(r"^((seq|optional)\()+(\w+)\)+$", r"\3", name) for name in names]
    plain = [each for each in elements if "map(" not in each]
    _require_known(plain, _ELEMENT_TYPES, f"type (in {where})")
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


def _texts(entry: Any, where: str) -> frozenset[str]:
    return frozenset(_typed(each, str, f"each of {where}") for each in _typed(entry, list, where))


def _flag(entry: Any, where: str) -> bool:
    return bool(_typed(entry, bool, where))


# For each key, the table's field and how it is read.
_SETTINGS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "description": ("description", lambda entry, where: _typed(entry, str, where)),
    "runtime": ("adapter", _adapter),
    "faults": ("faults", _texts),
    "opsets": ("opsets", _opsets),
    "ir_version": ("newest_ir_version", lambda entry, where: _typed(entry, int, where)),
    "highest_rank": ("highest_rank", _highest_rank),
    "static_shapes": ("needs_static_shapes", _flag),
    "types": ("default_types", _type_names),
    "interface_types": ("interface_types", _type_names),
    "folds_constants": ("folds_constants", _flag),
    "expands_functions": ("expands_functions", _flag),
}
_TABLE_KEYS = ("format", "name", "extends", "ops", *_SETTINGS)
