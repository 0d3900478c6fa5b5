"""Each way of installing the committed source gives a package that works outside the checkout."""

import subprocess
import sys

import pytest

from tests.support import CASES, ROOT

CASE = CASES / "exports/torch_dynamo_attention_nanogpt"


def run(*command, cwd):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_package(source, tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, opwright = tmp_path / "env/bin/pip", tmp_path / "env/bin/opwright"
    requirement = f"git+file://{tmp_path}/clone"
    if source != "git":
        run(sys.executable, "-m", "build", f"--{source}", "--outdir", "dist", "clone", cwd=tmp_path)
        (requirement,) = (tmp_path / "dist").iterdir()
    run(pip, "install", "--quiet", requirement, cwd=tmp_path)
    run("rm", "-rf", "clone", cwd=tmp_path)

    report = run(opwright, "rewrite", CASE / "model.onnx", "-o", "out.onnx", "--fuse", cwd=tmp_path)
    assert "fuse-masked-attention" in report
    assert "Verified on" in report
    assert "float32" in run(
        opwright, "run", "out.onnx", "-i", CASE / "test_data_set_0", cwd=tmp_path
    )
    assert "openvino" in run(opwright, "targets", cwd=tmp_path)
    run(opwright, "check", "out.onnx", "--target", "cpu", cwd=tmp_path)
