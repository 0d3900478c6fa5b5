"""Quantized pretrained encoders. With `-s`, it prints their distances from the float model."""

import numpy as np
import pytest

import opwright
from opwright.models import loading
from opwright.tools.benchmarks import pretrained
from opwright.tools.benchmarks.whole_models import Entry
from opwright.tools.mutants.subjects import prose_tokens
from opwright.verification.running import open_runner
from tests.support import op_types

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
pytest.importorskip("transformers")

# The error is a sum of chance roundings, so even an equally good result is off by this much.
CHANCE = 1.02


@pytest.mark.parametrize("ignore_padding", [False, True])
@pytest.mark.parametrize(
    ("name", "form", "products"),
    [("model.onnx", "optimised-int8", 24), ("cross-encoder", "int8", 25)],
)
def test_every_large_product_fuses_and_verifies(name, form, products, ignore_padding):
    path = pretrained.model_file(name, form)
    result = opwright.rewrite(path, fuse=True, ignore_padding=ignore_padding)
    assert result.report.verification.status == "verified"
    assert op_types(result).count("IntegerLinear") == products
    assert ("CumSum" in op_types(result)) == ignore_padding


@pytest.mark.parametrize(
    ("name", "form"), [("model_quantized.onnx", ""), ("e5", "uint8"), ("distilbert", "int8")]
)
def test_a_packed_model_is_no_further_from_the_float_one(name, form, tmp_path):
    entry = Entry(name, tmp_path, form)
    floats = pretrained.model_file("model.onnx" if entry.is_published else name, "torchscript")
    paths = floats, entry.original, entry.fused(), entry.fused(ignore_padding=True)
    runners, rows = [open_runner(loading.load(path)) for path in paths], []
    for batch, length in ((4, 24), (8, 40), (16, 32), (8, 64), (4, 128), (3, 200)):
        feeds = entry.inputs(batch, length)
        tokens = prose_tokens(pretrained.MODELS[entry.source].repository, batch, length)
        feeds["input_ids"] = tokens * feeds["attention_mask"]
        rows.append([run(feeds)[0][feeds["attention_mask"] > 0] for run in runners])
    truth, *results = map(np.concatenate, zip(*rows, strict=True))
    assert {(each.dtype, each.shape) for each in results} == {(truth.dtype, truth.shape)}
    original, fused, packed = (np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in results)
    print(f"\n{name} {form}: original {original:.4f}, fused {fused:.4f}, packed {packed:.4f}")
    assert max(fused, packed) <= original * CHANCE
