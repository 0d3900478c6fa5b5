"""Every attention layer of real pretrained models fuses, and the results stay."""

import collections

import pytest

import opwright
from opwright.models import loading
from opwright.tools.benchmarks import pretrained
from opwright.verification.running import open_runner
from tests.support import assert_same, op_types

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
pytest.importorskip("transformers")


def fused_layers(result):
    counts = collections.Counter(op_types(result))
    assert counts["Softmax"] == counts["MaskedSoftmax"] == 0
    assert result.report.verification
    return counts["MaskedAttention"] + counts["CachedAttention"]


def assert_check_finds_nothing(path):
    checked = opwright.check(path, "cpu")
    assert (checked.findings, checked.repairs) == ([], [])


@pytest.mark.parametrize("exporter", pretrained.EXPORTERS)
@pytest.mark.parametrize("name", pretrained.MODELS)
def test_torch_exports(name, exporter):
    if (name, exporter) == ("whisper", "torchscript"):
        pytest.skip("this exporter has no aten::diff")
    path, model = pretrained.exported(name, exporter), pretrained.MODELS[name]
    assert_check_finds_nothing(path)
    result = opwright.rewrite(path, fuse=True)
    assert fused_layers(result) == model.attention_layers
    feeds = model.inputs(2, 131)
    expected = open_runner(loading.load(path), with_kernels=False)(feeds)
    scale = max(abs(output).max() for output in expected)
    actual = open_runner(result.model)(feeds)
    assert_same([each / scale for each in actual], [each / scale for each in expected], 1e-4)


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_published_files(file):
    assert_check_finds_nothing(pretrained.published(file))
    assert fused_layers(opwright.rewrite(pretrained.published(file), fuse=True)) == 6
