import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import opwright
from opwright.rewrites.engine.rule import Stage, rule
from tests.support import cli, parse, run_stock

CHAIN = """
    g (float[n, 3] x) => (float[n, 3] fine, float[n, 3] y) <float step = {{{step}}}> {{
        aside = {aside}(x)
        fine = Abs(aside)
        before = Tanh(x)
        shifted = Add(before, step)
        after = Exp(shifted)
        y = Neg(after)
    }}"""


def chain(step=1.0, aside="Neg"):
    return parse(CHAIN.format(step=step, aside=aside))


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_the_first_value_on_the_way_to_the_wrong_output_is_named():
    models = chain(), chain(1.25, aside="Identity")
    outcome = opwright.verify(*models)
    assert (outcome.divergence.value, outcome.divergence.rule) == ("shifted", None)
    assert outcome.divergence.largest_error == pytest.approx(0.25, abs=1e-6)
    feeds = dict(np.load(outcome.failing_inputs))
    assert not np.allclose(run_stock(models[0], feeds)[1], run_stock(models[1], feeds)[1])


def test_models_that_agree_leave_no_file(temporary_folder):
    assert opwright.verify(chain(), chain(aside="Identity")).failing_inputs is None
    assert not list(temporary_folder.iterdir())


BRANCH = """
    g (float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] p) { p = Tanh(x) },
                   else_branch = b () => (float[3] q) { q = Tanh(x) }>
    }"""


@pytest.mark.parametrize(
    ("model", "value"), [(chain(), "before"), (parse(BRANCH), "y")], ids=["flat", "If"]
)
def test_a_wrong_rule_is_named(model, value):
    @rule(Stage.RECOGNIZE, "Tanh")
    def careless(g, node):
        return g.Neg(g.Sigmoid(node.inputs[0]))

    with pytest.raises(opwright.MismatchError, match=f"differs is '{value}'.* rule careless wrote"):
        opwright.rewrite(model)


@pytest.mark.parametrize(
    "text",
    [
        "g (bfloat16[n] x) => (float[n] y) {{ wide = Cast<to = 1>(x) \n y = {}(wide) }}",
        """g (seq(float[2]) s, float[2] x) => (float[m] y) {{
            wide = ConcatFromSequence<axis = 0>(s) \n y = {}(wide) }}""",
    ],
    ids=["bfloat16", "sequence"],
)
def test_the_command_takes_the_saved_inputs_back(text, tmp_path, temporary_folder):
    for op in ("Abs", "Neg"):
        onnx.save(parse(text.format(op)), tmp_path / f"{op}.onnx")
    first = json.loads(cli("verify", "Abs.onnx", "Neg.onnx", "--json", cwd=tmp_path).stdout)
    assert first["divergence"]["value"] == "y"
    assert temporary_folder in Path(first["failing_inputs"]).parents
    again = cli("verify", "Abs.onnx", "Neg.onnx", "-i", first["failing_inputs"], cwd=tmp_path)
    assert again.returncode == 1
    assert first["divergence"]["difference"] in again.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"Abs.onnx", "Neg.onnx", "temporary"}
