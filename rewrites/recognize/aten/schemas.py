"""PyTorch's operator schemas, read from a table because PyTorch need not be installed."""

import ast
import functools
import re
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

_ALIAS_ANNOTATION = re.compile(r"(?<=[\w\]])\([^)]*\)")
_ARGUMENT = re.compile(r"([\w?[\]]+) (\w+)(?:=(\[.*?\]|[^,]+))?")


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    """As PyTorch spells it, without the question mark of an optional argument."""
    is_required: bool
    default: Any


@dataclass(frozen=True)
class Schema:
    text: str
    operator: str
    overload: str
    arguments: tuple[Argument, ...]
    result_count: int | None
    """None for a list, which exporters may unpack into any number of outputs."""
    is_handled: bool

    def __str__(self) -> str:
        return f"{self.operator}.{self.overload}"


def parse_schema(text: str, is_handled: bool = True) -> Schema:
    name, _, rest = text.partition("(")
    operator, _, overload = name.partition(".")
    declared, _, results = _ALIAS_ANNOTATION.sub("", rest).partition(") -> ")
    arguments = tuple(
        Argument(
            key,
            kind.removesuffix("?"),
            is_required=not default and not kind.endswith("?"),
            default=ast.literal_eval(default or "None"),
        )
        for kind, key, default in _ARGUMENT.findall(declared)
    )
    count = None if results.endswith("[]") else results.count(",") + 1
    return Schema(text, operator, overload or "default", arguments, count, is_handled)


@functools.cache
def all_schemas() -> dict[str, list[Schema]]:
    """The overloads of each operator, in the table's order."""
    table = tomllib.loads((resources.files(__package__) / "tables/schemas.toml").read_text())
    found: dict[str, list[Schema]] = {}
    for group, texts in table.items():
        for text in texts:
            schema = parse_schema(text, group == "handled")
            found.setdefault(schema.operator, []).append(schema)
    return found
