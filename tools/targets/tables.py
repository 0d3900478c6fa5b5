"""`make table`: write the table of one built-in target again."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from opwright.models.errors import InputError
from opwright.rewrites import targets
from opwright.rewrites.targets import adapter, table_files
from opwright.rewrites.targets.running.process import Process
from opwright.tools.targets import confirming, environments, probing
from opwright.tools.targets.templates import from_text, templates


@dataclass(frozen=True)
class _Survey:
    target: str
    environment: Path | None
    only: str

    @property
    def process(self) -> Process:
        return environments.process_of(self.target, self.environment)

    def probe(self, with_onnxruntime_ops: bool = False, more: Sequence[str] = ()) -> dict[str, Any]:
        found = templates(with_onnxruntime_ops, more)
        chosen = {op: tests for op, tests in found.items() if re.search(self.only, op)}
        return probing.probe(self.process, chosen)

    def confirm(self, claimed: dict[str, Any], newest_opset: int) -> dict[str, Any]:
        return confirming.confirm(self.process, claimed, newest_opset)

    def passes(self, text: str) -> bool:
        return probing.passes(self.process, from_text(text))


def _toml(value: Any) -> str:
    """On one line, so that a change to an op is a change to one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(_entry(*pair) for pair in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value)


def _entry(key: str, value: Any) -> str:
    spelled = key if re.fullmatch(r"\w+", key) else json.dumps(key)
    return f"{spelled} = {_toml(value)}"


def main(
    name: str,
    environment: environments.Option = None,
    only: Annotated[str, typer.Option(help="Print the ops that match, and write nothing.")] = "",
) -> None:
    runtime, _, version = name.partition("@")
    if (found := adapter.find(runtime)) is None:
        raise typer.BadParameter(f"{runtime} is none of {', '.join(adapter.names())}")
    try:
        written = found.write_table(_Survey(name, environment, only))
    except InputError as error:
        raise typer.BadParameter(str(error)) from error
    table = {"format": table_files.FORMAT, "runtime": runtime, **written}
    ops: Any = table.pop("ops")
    lines = [
        f"# Written by `make table TARGET={name}`.",
        *(_entry(*pair) for pair in table.items()),
        "\n[ops]",
        *(_entry(*pair) for pair in ops.items()),
    ]
    if only:
        print(*lines, sep="\n")
        return
    path = found.folder / f"{version or 'table'}.toml"
    path.write_text("\n".join([*lines, ""]))
    adapter.tables.cache_clear()
    targets.find(path)
    print(f"Wrote {len(ops)} ops to {path}.")


if __name__ == "__main__":
    typer.run(main)
