"""SmolLM2-135M, fused, in each way that chat models are run. The oracle is the original."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.tools.benchmarks import chat_models
from opwright.tools.benchmarks.chat_models import WithBinding, WithGenai, WithRun, generate
from opwright.tools.benchmarks.suites.memory import peak_bytes
from tests.support import op_types, python, snippets

genai = pytest.importorskip("onnxruntime_genai")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

STORY = (
    "The lighthouse keeper wrote down the weather every morning, and every evening he counted "
    "the ships that had passed the point. "
)
# Too short for the tiles, and long enough for the keys to be split between threads.
PROMPTS = ("Once upon a time, there was a", 12 * STORY + "One winter, however,")
TOKENS = 24


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By precision: the original, and the fused copy, which was verified without inputs."""
    made = {}

    def folders_for(precision):
        if precision not in made:
            original, folder = chat_models.built(precision), tmp_path_factory.mktemp(precision)
            fused = chat_models.fused_copy(original, folder / "fused", verify=True)
            nodes = op_types(onnx.load(fused / "model.onnx", load_external_data=False))
            assert nodes.count("CachedAttention") == 30
            opwright.build(fused / "model.onnx", fused / chat_models.LIBRARY_FILE)
            made[precision] = original, fused
        return made[precision]

    return folders_for


def prompts_for(folder):
    tokenizer = genai.Tokenizer(genai.Model(str(folder)))
    return [tokenizer.encode(text).tolist() for text in PROMPTS]


def generated(decoder, prompts):
    return [generate(decoder, prompt, TOKENS) for prompt in prompts]


@pytest.mark.parametrize("interface", [WithRun, WithBinding])
@pytest.mark.parametrize("with_kernels", [True, False])
def test_the_float32_model_generates_the_same_tokens(folders, interface, with_kernels):
    original, fused = folders("fp32")
    prompts = prompts_for(original)
    expected = generated(WithRun(original, False), prompts)
    assert all(len(set(tokens)) > TOKENS // 2 for tokens in expected)
    assert generated(interface(fused, with_kernels), prompts) == expected


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_onnxruntime_genai_runs_the_library(folders, precision):
    """In int4 a last bit can change a token, so there the interfaces are held to one another."""
    original, fused = folders(precision)
    prompts = prompts_for(original)
    oracle = WithGenai(original, False) if precision == "fp32" else WithBinding(fused, True)
    assert generated(WithGenai(fused, True), prompts) == generated(oracle, prompts)


def test_the_examples_in_the_manual(folders):
    _, fused = folders("int4")
    code = "\n".join(snippets("docs/chat-models.md", "python"))
    done = python(f"import os, sys; os.chdir(sys.argv[1])\n{code}", fused.parent)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wednesday, Thursday, Friday, Saturday") == 2


@pytest.mark.parametrize("host", ["library", "python"])
@pytest.mark.parametrize(("tokens", "past"), [(1, 32), (1, 1000), (1000, 0)])
def test_a_session_takes_little_more_memory(folders, host, tokens, past, tmp_path):
    original, fused = folders("int4")
    layers, heads, size = chat_models.cache_layout(original)
    cache = {
        f"past_key_values.{layer}.{part}": np.zeros((1, heads, past, size), np.float32)
        for layer in range(layers)
        for part in ("key", "value")
    }
    mask, inputs = np.ones((1, past + tokens), np.int64), tmp_path / "inputs.npz"
    np.savez(inputs, input_ids=np.arange(tokens)[None], attention_mask=mask, **cache)
    stock = peak_bytes(original / "model.onnx", inputs, with_kernels=False, processes=1)
    kernels = fused / chat_models.LIBRARY_FILE if host == "library" else True
    ours = peak_bytes(fused / "model.onnx", inputs, kernels, processes=1)
    assert ours <= 1.1 * stock
