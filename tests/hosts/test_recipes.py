"""The recipes in docs/deployment.md, as a reader would follow them."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest

from opwright.tools.benchmarks.host import runtime_in
from tests.hosts.machines import require
from tests.hosts.releases import environment, interpreter
from tests.support import assert_same, run_stock, snippets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PAGE = "docs/deployment.md"
RECIPES = {recipe.split()[1]: recipe for recipe in snippets(PAGE, "python")}
# Without their dependencies, which pip takes too long to resolve. The rest are this environment's.
PACKAGES = """--no-deps sentence-transformers==5.1.2 optimum==2.1.0 optimum-onnx==0.1.0
    fastembed==0.10.1 transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1 loguru mmh3
    py-rust-stemmers scikit-learn scipy joblib threadpoolctl narwhals pillow requests urllib3
    charset-normalizer certifi idna cloudpickle""".split()
TOKENS = np.array([[101, 7592, 2088, 102]])
FEEDS = {"input_ids": TOKENS, "attention_mask": TOKENS * 0 + 1, "token_type_ids": TOKENS * 0}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    hub = pytest.importorskip("huggingface_hub")
    require("cc")
    folder = tmp_path_factory.mktemp("recipes")
    names = "config.json tokenizer.json tokenizer_config.json special_tokens_map.json vocab.txt"
    for name in (*names.split(), "onnx/model.onnx"):
        (copy := folder / "minilm" / name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)).read_bytes())
    for line in snippets(PAGE, "sh")[0].splitlines():
        program, *arguments = shlex.split(line)
        run(Path(sysconfig.get_path("scripts"), program), *arguments, cwd=folder)
    fused = onnx.load(folder / "minilm/onnx/fused.onnx")
    del fused.functions[:]  # so that only the kernels can give an answer
    onnx.save(fused, folder / "minilm/onnx/fused.onnx")
    return folder


@pytest.fixture(scope="module")
def states(folder):
    return run_stock(folder / "minilm/onnx/model.onnx", FEEDS)[0][0]


@pytest.mark.parametrize("name", RECIPES)
def test_python_libraries(name, folder, states):
    python = environment("recipes", PACKAGES)
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(np.__file__).parents[1]))
    ending = "import numpy; numpy.save('embedding.npy', embedding.astype('float32'))"
    run(python, "-c", RECIPES[name] + ending, cwd=folder)
    pair = np.load(folder / "embedding.npy"), states.mean(axis=0)
    actual, expected = (each / np.linalg.norm(each) for each in pair)
    assert_same([actual], [expected], 1e-5)


def test_an_environment_with_only_onnxruntime(folder, states):
    script = f"""import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./kernels.so")
feeds = { ({name: data.tolist() for name, data in FEEDS.items()}) }
session = onnxruntime.InferenceSession("minilm/onnx/fused.onnx", options)
numpy.save("states.npy", session.run(None, feeds)[0][0])"""
    run(interpreter("1.23.2"), "-c", script, cwd=folder)
    assert_same([np.load(folder / "states.npy")], [states], 2e-5)


@pytest.mark.skipif("ONNXRUNTIME_INCLUDE" not in os.environ, reason="set ONNXRUNTIME_INCLUDE")
def test_cpp(folder, states):
    require("c++")
    (folder / "main.cpp").write_text(*snippets(PAGE, "cpp"))
    (folder / "libonnxruntime.so.1").symlink_to(runtime_in())
    options = "-std=c++17", f"-I{os.environ['ONNXRUNTIME_INCLUDE']}", f"-Wl,-rpath,{folder}"
    run("c++", *options, "main.cpp", runtime_in(), "-o", "main", cwd=folder)
    assert float(run(folder / "main", cwd=folder)) == pytest.approx(states[0, 0], abs=2e-5)
