"""A figure as SVG: the inputs, an arrow, and the outputs under it."""

from collections.abc import Sequence
from xml.etree import ElementTree

from opwright.tools.figures.figure import Figure, Grid

_MARGIN, _GAP, _WIDEST = 20, 28, 880
_CHARACTER, _ROW, _SLAB_GAP, _CAPTION = 8, 26, 10, 42
_INK, _FAINT, _RULE = "#1f2328", "#59636e", "#8c959f"


def svg_of(figure: Figure) -> str:
    canvas = _Canvas()
    y = canvas.band(figure.inputs, _MARGIN)
    canvas.arrow(_MARGIN + 14, y + 14, y + 50)
    canvas.text(figure.call, _MARGIN + 34, y + 37, weight="bold")
    y = canvas.band(figure.outputs, y + 62)
    if figure.legend:
        y += 28
        canvas.text(figure.legend, _MARGIN, y, colour=_FAINT)
    return canvas.finished(figure.call, y + _MARGIN)


class _Canvas:
    def __init__(self) -> None:
        self._elements: list[ElementTree.Element] = []
        self._right = 0

    def band(self, grids: Sequence[Grid], top: int) -> int:
        """Draw grids side by side, on as many lines as it takes, and return where they end."""
        x, bottom = _MARGIN, top
        for grid in grids:
            longest = max((len(cell.text) for row in grid.rows for cell in row), default=0)
            cell_width = max(30, _CHARACTER * longest + 12)
            columns = max(map(len, grid.rows), default=0)
            captions = (grid.name, grid.shape, "" if grid.rows else "empty")
            width = max(columns * cell_width, _CHARACTER * max(map(len, captions)))
            if x > _MARGIN and x + width > _WIDEST:
                x, top = _MARGIN, bottom + _GAP // 2
            bottom = max(bottom, self._grid(grid, x, top, cell_width))
            self._right = max(self._right, x + width)
            x += width + _GAP
        return bottom

    def _grid(self, grid: Grid, left: int, top: int, cell_width: int) -> int:
        self.text(grid.name, left, top + 14, weight="bold")
        self.text(grid.shape, left, top + 32, colour=_FAINT)
        y = top + _CAPTION
        if not grid.rows:
            self.text("empty", left, y + 17, colour=_FAINT)
            return y + _ROW
        for row in grid.rows:
            for column, cell in enumerate(row):
                x, stripe = left + column * cell_width, cell_width / len(cell.colours)
                for index, colour in enumerate(cell.colours if len(cell.colours) > 1 else ()):
                    self._add(
                        "rect", x=x + index * stripe, y=y, width=stripe, height=_ROW, fill=colour
                    )
                fill = cell.colours[0] if len(cell.colours) == 1 else "none"
                self._add("rect", x=x, y=y, width=cell_width, height=_ROW, fill=fill, stroke=_RULE)
                place = {"x": x + cell_width // 2, "y": y + 18}
                self._add("text", **place, text_anchor="middle").text = cell.text
            y += _ROW if row else _SLAB_GAP
        return y

    def text(self, text: str, x: int, y: int, colour: str = _INK, weight: str = "normal") -> None:
        self._add("text", x=x, y=y, fill=colour, font_weight=weight).text = text
        self._right = max(self._right, x + _CHARACTER * len(text))

    def arrow(self, x: int, top: int, bottom: int) -> None:
        path = f"M{x} {top}V{bottom}m-7 -9l7 9l7 -9"
        self._add("path", d=path, fill="none", stroke=_INK, stroke_width=2)

    def finished(self, title: str, height: int) -> str:
        width = self._right + _MARGIN
        root = _element(
            "svg",
            xmlns="http://www.w3.org/2000/svg",
            width=width,
            height=height,
            viewBox=f"0 0 {width} {height}",
            font_family="'DejaVu Sans Mono', Menlo, Consolas, monospace",
            font_size=13,
            fill=_INK,
        )
        ElementTree.SubElement(root, "title").text = title
        # A background of its own keeps it legible on a dark page.
        root.append(_element("rect", width=width, height=height, rx=6, fill="#ffffff"))
        root.extend(self._elements)
        ElementTree.indent(root, "")
        return ElementTree.tostring(root, "unicode") + "\n"

    def _add(self, tag: str, **attributes: object) -> ElementTree.Element:
        self._elements.append(_element(tag, **attributes))
        return self._elements[-1]


def _element(tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.Element(
        tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    )
