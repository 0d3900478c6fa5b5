from pathlib import Path
from typing import Annotated

import typer

from opwright.models.errors import InputError
from opwright.tools import console, options


def main(
    op: Annotated[str, typer.Argument(help="An op, such as tensor_split, hsplit or MaskedFill.")],
    shape: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Of the input, such as 7,4.")
    ] = None,
    sections: Annotated[int | None, typer.Option(help="Split into this many pieces.")] = None,
    indices: Annotated[
        str | None, typer.Option(metavar="LIST", help="Split at these, such as 2,5.")
    ] = None,
    axis: Annotated[int | None, typer.Option(help="Split along this. [default: 0]")] = None,
    mask_shape: Annotated[
        str | None, typer.Option(metavar="SIZES", help="Of a fill's mask.")
    ] = None,
    value: Annotated[float | None, typer.Option(help="Fill with this.")] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="LIST", help="The row of each sparse entry.")
    ] = None,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Lower for unknown sizes.")] = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw into this file.")] = None,
    ops: options.Ops = None,
) -> None:
    """Draw which element goes where, and print the standard nodes that an op lowers to."""
    from opwright.tools.figures import examples, terminal
    from opwright.tools.figures.figure import figure_of
    from opwright.tools.figures.listing import listing_of
    from opwright.tools.figures.svg import svg_of

    choices = examples.Choices(
        shape=_integers("--shape", shape),
        sections=sections,
        indices=_integers("--indices", indices),
        axis=axis,
        mask_shape=_integers("--mask-shape", mask_shape),
        value=value,
        rows=_integers("--rows", rows),
    )
    example = examples.named(op, choices)
    if svg is None:
        terminal.show(figure_of(example))
    else:
        _write(svg_of(figure_of(example)), svg)
    console.print_text(f"\nIn standard ONNX:\n{listing_of(example, dynamic)}")


def _integers(option: str, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = text.strip("[]() ").replace(",", " ").split()
    if not all(part.removeprefix("-").isdecimal() and len(part) < 19 for part in parts):
        raise InputError(f"{option} takes integers, such as 2,5, not {text!r}")
    return tuple(map(int, parts))


def _write(text: str, path: Path) -> None:
    from opwright.models import files

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    console.print_text(f"Wrote {path}.")
