"""Printing. Names come from files, so they are never taken for markup or terminal codes."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO


def _plain(text: str) -> str:
    return "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )


def print_text(text: str, file: TextIO | None = None) -> None:
    print(_plain(text), file=file)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


@contextmanager
def working(activity: str) -> Iterator[None]:
    """On a terminal, show `activity` and the time that it has taken until the block ends."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as progress:
        progress.add_task(_plain(activity), total=None)
        yield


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
