"""The snippets in the guides to ops and rules, run as a reader would run them."""

import re
import shutil

import numpy as np
import onnx
import pytest

from tests.support import (
    CASES,
    assert_same,
    cli,
    data_sets,
    op_types,
    parse,
    python,
    run_stock,
    snippets,
)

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


def follow_the_rule_guide(model, folder, norms):
    """Run the guide's commands, and give the fused model and what `rewrite` printed."""
    save_files("writing-a-rule.md", folder)
    (folder / "model.onnx").symlink_to(model)
    (commands,) = snippets("docs/writing-a-rule.md", "sh")
    listing, rewriting, _ = runs = [
        cli(*command.split()[1:], cwd=folder) for command in commands.splitlines()
    ]
    assert [(done.returncode, done.stderr) for done in runs] == [(0, "")] * 3
    assert "fuse-rms-norm" in listing.stdout
    assert "Verified on" in rewriting.stdout
    fused = folder / "fused.onnx"
    assert op_types(fused).count("RMSNorm") == norms

    again = folder / "again.onnx"
    options = ["--fuse", "--no-verify", "--ops", "any_rms_norm.py"]
    assert cli("rewrite", "model.onnx", "-o", again, *options, cwd=folder).returncode == 0
    assert op_types(again).count("RMSNorm") == norms
    return fused, rewriting.stdout


def run_on_the_guides_kernel(folder, feeds, script=""):
    np.savez(folder / "feeds.npz", **feeds)
    done = python(f"""
import os, sys
import numpy as np, opwright
os.chdir({str(folder)!r}); sys.path.insert(0, os.getcwd())
import rms_norm
session = opwright.InferenceSession("fused.onnx")
np.savez("results.npz", *session.run(None, dict(np.load("feeds.npz"))))
{script}
""")
    assert done.returncode == 0, done.stderr
    return list(np.load(folder / "results.npz").values())


def test_writing_a_rule(tmp_path):
    def norm(x, y, power="two", inverse="Reciprocal("):
        return f"""{y}1 = Pow({x}, {power})  {y}2 = ReduceMean({y}1, last)  {y}3 = Add({y}2, tiny)
            {y}4 = Sqrt({y}3)  {y}5 = {inverse}{y}4)  {y}6 = Mul({x}, {y}5)
            {y} = Mul(scale, {y}6)"""

    model = parse(f"""llama (float[b, t, 20] x) => (float[b, t, 20] y, float[b, t, 20] odd)
        <float one = {{1}}, float two = {{2}}, float four = {{4}}, float tiny = {{1e-6}},
         int64[1] last = {{-1}}> {{
        {norm("x", "n")}  keys = Transpose<perm = [0, 2, 1]>(n)  scores = MatMul(n, keys)
        weights = Softmax(scores)  attended = MatMul(weights, n)  h = Add(x, attended)
        {norm("h", "m", inverse="Div(one, ")}  gate = Sigmoid(m)  silu = Mul(m, gate)
        y = Add(h, silu)
        {norm("x", "odd", power="four")} }}""")
    random = np.random.default_rng(0)
    scale = onnx.numpy_helper.from_array(random.standard_normal(20, np.float32), "scale")
    model.graph.initializer.append(scale)
    onnx.save(model, tmp_path / "llama.onnx")

    fused, report = follow_the_rule_guide(tmp_path / "llama.onnx", tmp_path, norms=2)
    assert "takes 4, not 2" in " ".join(report.split())
    feeds = {"x": random.standard_normal((2, 7, 20), np.float32)}
    script = save_files("writing-a-rule.md", tmp_path)
    for results in (run_on_the_guides_kernel(tmp_path, feeds, script), run_stock(fused, feeds)):
        assert_same(results, run_stock(model, feeds), 1e-5)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_the_guides_rule_fuses_t5(exporter, tmp_path):
    pytest.importorskip("transformers")
    from opwright.tools.benchmarks import pretrained

    model = pretrained.exported("t5", exporter)
    _, report = follow_the_rule_guide(model, tmp_path, norms=32)
    assert "skip-padded-rows" in report.partition("left")[0]
    feeds = pretrained.MODELS["t5"].inputs(2, 31)
    assert_same(run_on_the_guides_kernel(tmp_path, feeds), run_stock(model, feeds), 1e-4)
