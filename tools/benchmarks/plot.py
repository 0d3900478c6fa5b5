"""Draws the geometric means in a Markdown page's tables: `python -m ... PAGE.md PICTURE`."""

import sys
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_SERIES = {"onnxruntime": "#9db4c8", "fastest peer": "#1f5f99"}


def geometric_means(page: str) -> dict[str, dict[str, float]]:
    means, title, headings = {}, "", []
    for line in page.splitlines():
        cells = [cell.strip(" *") for cell in line.split("|")[1:-1]]
        if line.startswith("#"):
            title = line.lstrip("# ")
        elif cells[:1] == ["Case"]:
            headings = cells
        elif cells[:1] == ["geometric mean"] and set(_SERIES) <= set(headings):
            means[title] = {name: float(cells[headings.index(name)][:-1]) for name in _SERIES}
    return means


def draw(means: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.55 * len(means)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in zip((-0.2, 0.2), _SERIES.items(), strict=True):
        ratios = [row[name] for row in means.values()]
        places = [index + offset for index in range(len(means))]
        label = "against stock onnxruntime" if name == "onnxruntime" else "against the fastest peer"
        axes.bar_label(axes.barh(places, ratios, 0.38, color=colour, label=label), fmt=" %.1fx")
    axes.set_yticks(range(len(means)), [textwrap.fill(title, 40) for title in means])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("opwright's speed (geometric mean)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opwright"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(geometric_means(Path(sys.argv[1]).read_text(encoding="utf-8")), Path(sys.argv[2]))
