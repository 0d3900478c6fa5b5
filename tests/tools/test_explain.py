import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import opwright
from opwright.ops import catalog
from opwright.tools.cli import application
from opwright.tools.figures import pages
from tests.support import cli

PAGES = Path(__file__).parents[2] / "docs" / "ops"


def explain(*arguments):
    return CliRunner().invoke(
        application(), ["explain", *map(str, arguments)], catch_exceptions=False
    )


def drawn(path):
    """The text and the colour of each cell, by its grid's name."""
    grids, cells, previous = {}, [], None
    for element in ElementTree.parse(path).getroot():
        if element.get("font-weight") == "bold":
            cells = grids[element.text] = []
        elif element.get("text-anchor"):
            cells.append((element.text, previous.get("fill")))
        previous = element
    return grids


@pytest.mark.parametrize(
    ("arguments", "shape", "split"),
    [
        ("tensor_split --sections 3", (7, 4), lambda x: np.array_split(x, 3)),
        ("TensorSplit --indices 1,-1,9 --axis -1", (2, 5), lambda x: np.split(x, [1, -1, 9], -1)),
        ("hsplit --indices 1,4", (6,), lambda x: np.hsplit(x, [1, 4])),
        ("hsplit --sections 3", (2, 6), lambda x: np.hsplit(x, 3)),
        ("vsplit --sections 2", (4, 3), lambda x: np.vsplit(x, 2)),
        ("dsplit --sections 2", (2, 2, 4), lambda x: np.dsplit(x, 2)),
    ],
)
def test_each_element_has_the_colour_of_its_piece(arguments, shape, split, tmp_path):
    explain(*arguments.split(), "--shape", ",".join(map(str, shape)), "--svg", tmp_path / "f.svg")
    grids, colours = drawn(tmp_path / "f.svg"), []
    for index, piece in enumerate(split(np.arange(np.prod(shape)).reshape(shape))):
        cells = grids[f"pieces[{index}]"]
        assert [int(text) for text, _ in cells] == piece.reshape(-1).tolist()
        assert set(cells) <= set(grids["x"])
        colours += {colour for _, colour in cells}
    assert len(colours) == len(set(colours))


def test_a_fill_is_told_apart_from_an_element_of_equal_value(tmp_path):
    explain("masked_fill", "--shape", "2,2", "--value", "0", "--svg", tmp_path / "f.svg")
    grids = drawn(tmp_path / "f.svg")
    assert grids["y"] == [grids["x"][0], *grids["value"], *grids["x"][2:]]
    assert grids["y"][0] != grids["y"][1]


def test_filled_rows_stand_out(tmp_path):
    explain(
        "sparse_fill_empty_rows", "--shape", "4,3", "--rows", "2,0", "--svg", tmp_path / "f.svg"
    )
    grids = drawn(tmp_path / "f.svg")
    (first, second), (default,) = grids["values"], grids["default_value"]
    assert grids["output_values"] == [second, default, first, default]


def test_the_command_draws_in_the_terminal_and_prints_the_graph():
    done = cli("explain", "tensor_split", "--shape", "7,4", "--sections", "3")
    assert done.returncode == 0
    assert re.search(r"0 +1 +2 +3 +12 +13 +14 +15 +20 +21 +22 +23", done.stdout)
    assert "Split(x, [3, 2, 2], axis=0)" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing", "there is no op 'nothing'"),
        ("tensor_split --sections 0", "from 1 to 64"),
        ("tensor_split --sections 2 --indices 1", "not both"),
        ("tensor_split --axis 2", "axis 2 is out of range"),
        ("tensor_split --shape 7,x", "takes integers"),
        ("tensor_split --shape 9999,9999", "cannot draw"),
        ("dsplit --shape 4,4", "at least 3 axes"),
        ("hsplit --axis 0", "--axis does not apply"),
        ("masked_fill --mask-shape 3", "do not broadcast"),
        ("sparse_fill_empty_rows --rows 9", "row 9 of 5"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, cause):
    with pytest.raises(opwright.InputError, match=cause):
        explain(*arguments.split())


def test_the_commands_in_the_index_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        r"^opwright explain (.*)", (PAGES / "README.md").read_text(), re.MULTILINE
    )
    assert commands
    for command in commands:
        assert "In standard ONNX" in explain(*shlex.split(command)).stdout


def test_the_pages_are_current():
    # Other tests define ops of their own.
    built_in = [op for op in catalog.all_ops() if op.reference.__module__.startswith("opwright.")]
    written = {path.name: path.read_text(encoding="utf-8") for path in PAGES.iterdir()}
    assert written == pages.pages_of(built_in), f"run `{pages.COMMAND}`"
