"""Exports of well-known architectures, rewritten for each runtime and run on it."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.tools.targets.environments import process_of
from tests.rewrites.targets import architectures
from tests.support import assert_same, run_stock

pytestmark = pytest.mark.slow
EVERY_TARGET = pytest.mark.parametrize(
    "target", ["onnxruntime@1.17", "wasm", "opencv", "tract", "qnn", "openvino"]
)


@pytest.fixture(autouse=True)
def _needs_transformers():
    pytest.importorskip("transformers")


def results(path, name, target):
    """Pairs of the target's outputs and the original's. `rewrite` verifies on the target too."""
    process = process_of(target)
    sizes = [(2, 12)] if target == "qnn" else [(2, 12), (1, 7), (3, 1)]
    sets = [architectures.inputs(name, *each) for each in sizes]
    shapes = {key: data.shape for key, data in sets[0].items()}
    static = {"static": True, "shapes": shapes} if target == "qnn" else {}
    result = opwright.rewrite(path, target, runtime_env=process.environment, **static)
    assert result.report.on_targets[0].ran_on == process.version
    run = process.load(result.to_proto())
    return [(run(feeds), run_stock(onnx.load(path), feeds)) for feeds in sets]


@EVERY_TARGET
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "gpt2", "vit"])
def test_a_transformer_matches(name, exporter, target):
    for actual, expected in results(architectures.exported(name, exporter, "sdpa"), name, target):
        assert_same(actual, expected, 4e-2 if target == "qnn" else 1e-4)


@EVERY_TARGET
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_resnet_matches(form, per_channel, target):
    path = architectures.quantized_resnet(form, per_channel)
    for actual, expected in results(path, "resnet", target):
        # These two round some sums otherwise, which moves the result by a few of its 255 steps.
        share = 0.1 if target in ("openvino", "qnn") else 0
        assert_same(actual, expected, share * np.abs(expected[0]).max())


@pytest.mark.parametrize("target", ["opencv", "tract"])
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_a_packed_model_runs_once_it_is_unfused(exporter, target):
    path = architectures.exported("bert", exporter, "sdpa")
    fused = opwright.rewrite(path, fuse=True, ignore_padding=True, verify=False)
    assert "skip-padded-rows" in {change.rule for change in fused.report.changes}
    run = process_of(target).load(
        opwright.rewrite(fused.to_proto(), target, verify=False).to_proto()
    )
    for sizes in ((3, 12), (1, 7), (2, 1)):
        feeds = architectures.inputs("bert", *sizes)
        is_live = feeds["attention_mask"].astype(bool)
        (actual,), (expected,) = run(feeds), run_stock(onnx.load(path), feeds)
        assert actual.shape == expected.shape
        assert_same([actual[is_live]], [expected[is_live]], 1e-4)
