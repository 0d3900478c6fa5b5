"""The snippets in the guides to ops and rules, run as a reader would run them."""

import re
import shutil

import numpy as np
import onnx

from tests.support import CASES, assert_same, cli, data_sets, python, run_stock, snippets

GRID_SAMPLER = CASES / "user_ops" / "vendor_grid_sampler"


def save_files(page, folder):
    """Save the snippets that start with a file's name, and return the others as one script."""
    scripts = []
    for snippet in snippets(f"docs/{page}", "python"):
        if named := re.match(r"# (\S+\.py)\n", snippet):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(snippet)
        else:
            scripts.append(snippet)
    assert scripts
    return "\n".join(scripts)


def test_writing_an_op(tmp_path, monkeypatch):
    script = save_files("writing-an-op.md", tmp_path)
    shutil.copy(GRID_SAMPLER / "model.onnx", tmp_path)
    monkeypatch.chdir(tmp_path)
    (commands,) = snippets("docs/writing-an-op.md", "sh")
    for command in commands.splitlines():
        done = cli(*command.split()[1:])
        assert done.returncode == 0, done.stderr
    done = python(script)
    assert done.returncode == 0, done.stderr

    portable, my_ops = onnx.load("portable.onnx"), {}
    assert [(entry.domain, entry.version) for entry in portable.opset_import] == [("", 16)]
    exec((tmp_path / "my_ops.py").read_text().partition("GRID_SAMPLER")[0], my_ops)
    for feeds, expected in data_sets(GRID_SAMPLER):
        assert_same(run_stock(portable, feeds), expected, 1e-5)
        assert_same([np.asarray(my_ops["reference"](**feeds))], expected, 1e-5)


def test_writing_a_rule(tmp_path):
    script = save_files("writing-a-rule.md", tmp_path)
    as_if_in_the_source_tree = f"""
import opwright.rewrites.recognize.aten
opwright.rewrites.recognize.__path__.append({str(tmp_path / "rewrites/recognize")!r})
opwright.rewrites.recognize.aten.__path__.append({str(tmp_path / "rewrites/recognize/aten")!r})
"""
    done = python(as_if_in_the_source_tree + script)
    assert done.returncode == 0, done.stderr
