"""Pretrained models in each form of onnxruntime's quantizer. `pytest -s` prints the figures."""

import importlib.util

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import opwright
from opwright.models.runners import OnnxRuntimeRunner
from opwright.tools.mutants.subjects import SUBJECTS
from opwright.tools.targets.environments import process_of
from opwright.verification.difference import Tolerance
from opwright.verification.noise import draw, with_noise
from tests.rewrites.lower.quantized_models import FORMS, input_sets, quantized

pytestmark = pytest.mark.slow
INPUT_SETS = 8


def first_outputs(proto, target, sets):
    if target == "portable":
        runner = OnnxRuntimeRunner(proto)
        return [runner(feeds)[0] for feeds in sets]
    run = process_of(target).load(proto)
    return [run(feeds)[0] for feeds in sets]


def relative_errors(actual, expected):
    assert [(each.dtype, each.shape) for each in actual] == [(e.dtype, e.shape) for e in expected]
    pairs = zip(actual, expected, strict=True)
    return np.array(
        [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["resnet", "minilm"])
@pytest.mark.parametrize("target", ["portable", "openvino"])
def test_stays_small_and_as_near_the_float_model(target, name, form):
    pytest.importorskip("transformers")
    if target == "openvino" and importlib.util.find_spec("openvino") is None:
        pytest.skip("OpenVINO is not installed")
    path, sets = quantized(name, form), input_sets(name, INPUT_SETS, seed=1)
    assert opwright.check(path, "cpu")
    original, proto = onnx.load(path), opwright.rewrite(path, target).to_proto()
    floats = first_outputs(onnx.load(SUBJECTS[name].path()), "portable", sets)
    before = relative_errors(first_outputs(original, "portable", sets), floats)
    after = relative_errors(first_outputs(proto, target, sets), floats)
    # The noise is how far the original's error on one input moves when its last bits change.
    noisy = ir.to_proto(with_noise(ir.load(path), Tolerance()))
    drawn = [feeds | draw(number) for number, feeds in enumerate(sets)]
    moved = relative_errors(first_outputs(noisy, "portable", drawn), floats) - before
    noise = np.sqrt(np.mean(moved**2))
    growth = proto.ByteSize() / original.ByteSize() - 1
    print(f"{name} {form} {target}: {growth:+.1%}", end=" ")
    print(f"{before.mean():.3f} ± {noise:.3f} becomes {after.mean():.3f}")
    assert growth <= 0.1
    assert after.mean() <= before.mean() + noise
