"""A figure in the terminal. Without colours, the numbers still show what goes where."""

from rich.columns import Columns
from rich.console import Console
from rich.text import Text

from opwright.tools.figures.figure import Figure, Grid


def show(figure: Figure) -> None:
    console = Console(highlight=False)
    console.print(Columns(map(_text_of, figure.inputs), padding=(1, 4)))
    console.print(Text(f"\n  | {figure.call}\n  v\n", "bold"))
    console.print(Columns(map(_text_of, figure.outputs), padding=(1, 4)))
    if figure.legend and console.color_system:
        console.print(Text(f"\n{figure.legend}", "dim"))


def _text_of(grid: Grid) -> Text:
    text = Text.assemble((grid.name, "bold"), f" {grid.shape}", overflow="fold")
    width = max((len(cell.text) for row in grid.rows for cell in row), default=0)
    for row in grid.rows:
        text.append("\n")
        for cell in row:
            padded = f" {cell.text:>{width}} "
            for index, character in enumerate(padded):
                colour = cell.colours[index * len(cell.colours) // len(padded)]
                text.append(character, f"#000000 on {colour}")
    return text if grid.rows else text.append("\n empty", "dim")
