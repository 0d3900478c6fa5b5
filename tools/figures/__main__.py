"""Write the ops' reference pages."""

from pathlib import Path

import typer

from opwright.ops import catalog
from opwright.tools.figures.pages import pages_of


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in pages_of(catalog.all_ops()).items():
        (folder / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
