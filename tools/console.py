"""Printing. Names come from files, so they are never taken for markup or terminal codes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO


def _plain(text: str) -> str:
    return "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )


def print_text(text: str, file: TextIO | None = None) -> None:
    print(_plain(text), file=file)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(heading), overflow="fold") for heading in headings), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*(Text(_plain(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a pipe has no right edge
    console.print(table)
