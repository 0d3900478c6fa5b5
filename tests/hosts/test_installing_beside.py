"""Installing beside an older onnxruntime, and with no C compiler."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, snippets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd, status=0, **environment):
    options = {"capture_output": True, "text": True, "timeout": 900}
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, **options)
    assert done.returncode == status, (command, done.stdout[-3000:] + done.stderr[-3000:])
    return done.stdout + done.stderr


def install(folder, *packages, **environment):
    """The committed source, into an environment that already holds `packages`."""
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    pip = [folder / "env/bin/pip", "install", "--quiet", "--no-compile"]
    run(*pip, *packages, cwd=folder)
    run(*pip, "./clone", cwd=folder, **environment)
    return folder / "env/bin", folder / "clone"


@pytest.mark.parametrize("release", ["1.20.1", "1.23.2"])
def test_an_older_onnxruntime_stays_and_the_readme_works(release, tmp_path):
    packages = f"onnxruntime=={release}", "onnx==1.23.*", "pytest", "pytest-timeout", "hypothesis"
    programs, clone = install(tmp_path, *packages)
    assert f"onnxruntime=={release}\n" in run(programs / "pip", "freeze", cwd=clone)
    lines = [line for snippet in snippets("README.md", "sh") for line in snippet.splitlines()]
    for line in (each for each in lines if each.startswith("opwright ")):
        arguments = shlex.split(line, comments=True)[1:]
        run(programs / "opwright", *arguments, cwd=clone, status=int("refuses" in line))
    for script in snippets("README.md", "python"):
        run(programs / "python", "-c", script, cwd=clone)
    tests = "tests/ops/test_runtime.py", "tests/ops/test_library.py"
    run(programs / "pytest", "-q", "--tb=short", "-k", "not cache", *tests, cwd=clone)
    # bfloat16 takes another way into a session, since NumPy lacks it.
    tests = "tests/ops/test_op_check.py", "tests/api/test_stored_models.py"
    run(programs / "pytest", "-q", "--tb=short", "-k", "Fill-bfloat16 or named", *tests, cwd=clone)


def test_without_a_compiler_everything_but_the_kernels_works(tmp_path):
    programs, clone = install(tmp_path, "onnxruntime", CC="no-such-compiler")
    opwright, model = programs / "opwright", "models/examples/masked_fill.onnx"
    report = run(opwright, "rewrite", model, "-o", "fast.onnx", "--fuse", cwd=clone)
    assert "kernels were not run" in " ".join(report.split())
    run(opwright, "check", "fast.onnx", "--target", "cpu", cwd=clone)
    run(opwright, "verify", model, "fast.onnx", cwd=clone)
    assert "compiler" in run(opwright, "run", "fast.onnx", cwd=clone, status=1)
