"""SmolLM2-135M in int4 predicts a fixed text as well when it is fused."""

import numpy as np
import onnxruntime
import pytest

import opwright
from opwright.tools.benchmarks import chat_models
from tests.support import ROOT

genai = pytest.importorskip("onnxruntime_genai")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# On a few hundred tokens, last bits alone move this model's perplexity by more than the bound.
TOKENS = 2000


def perplexity(session, tokens, step):
    """The model reads `step` tokens in each run."""
    pasts = [each.name for each in session.get_inputs() if each.name.startswith("past")]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    cache, losses = [np.zeros((1, 3, 0, 64), np.float32)] * len(pasts), []
    for start in range(0, TOKENS, step):
        feeds = dict(zip(pasts, cache, strict=True))
        feeds["input_ids"] = tokens[None, start : start + step]
        feeds["attention_mask"] = np.ones((1, start + step), np.int64)
        (logits,), *cache = session.run(outputs, feeds)
        chosen = logits[np.arange(step), tokens[start + 1 : start + 1 + step]]
        losses.extend(np.log(np.exp(logits, dtype=np.float64).sum(-1)) - chosen)
    return np.exp(np.mean(losses))


@pytest.mark.parametrize("step", [1000, 4], ids=["many rows", "few rows"])
def test_perplexity_is_within_half_a_percent(step, tmp_path):
    original = chat_models.built("int4")
    fused = chat_models.fused_copy(original, tmp_path / "fused")
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = genai.Tokenizer(genai.Model(str(original))).encode(text).astype(np.int64)
    expected = perplexity(onnxruntime.InferenceSession(original / "model.onnx"), tokens, step)
    actual = perplexity(opwright.InferenceSession(fused / "model.onnx"), tokens, step)
    print(f"{expected=} {actual=}")
    assert expected < 20
    assert actual == pytest.approx(expected, rel=0.005)
