import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "exporting.md"
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "function",
    [
        "verify",
        pytest.param("export_torch", marks=pytest.mark.slow),
        pytest.param("export_paddle", marks=pytest.mark.slow),
    ],
)
def test_the_snippet_runs(function, tmp_path):
    if function == "export_paddle" and not find_spec("paddle2onnx"):
        pytest.skip("paddle2onnx is not installed")
    (snippet,) = [each for each in SNIPPETS if f"opwright.{function}(" in each]
    # Paddle reads a layer's source, so it needs a file.
    (tmp_path / "snippet.py").write_text(snippet)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "snippet.py"], cwd=tmp_path, env=environment, check=True)


def test_no_snippet_is_left_out():
    assert len(SNIPPETS) == 3
