from typing import Annotated, Any

import typer

from opwright.tools import console, options


def main(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME|FILE]...", help="[default: every built-in target]"),
    ] = None,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """List the targets, or read your own TOML file as one."""
    from opwright.rewrites import targets

    rows: list[dict[str, Any]] = [
        {
            "target": runtime.name,
            "aliases": [alias for alias, name in targets.ALIASES.items() if name == runtime.name],
            "opsets": [runtime.opsets[0], runtime.opsets[-1]],
            "description": runtime.description,
        }
        for name in names or targets.built_in_names()
        for runtime in targets.find(name).runtimes
    ]
    if json:
        console.print_json(rows)
        return
    cells = [
        (", ".join([name, *aliases]), f"{first} to {last}", description)
        for name, aliases, (first, last), description in (tuple(row.values()) for row in rows)
    ]
    console.print_table(("Target", "Opsets", "What it is"), cells)
