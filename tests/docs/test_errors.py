"""Every message that docs/errors.md quotes is one that the runtime of its section gives."""

import importlib.util
import re

import numpy as np
import onnx
import pytest

from opwright.tools.targets.environments import process_of
from tests.hosts.releases import RELEASES, run_on
from tests.support import CASES, ROOT, data_sets, parse

RELU = "g (float[2] x) => (float[2] y) {y = Relu(x)}"
FEEDS = {"x": np.ones(2, np.float32)}
FLAWED = [
    parse(RELU, ir_version=99),
    parse(RELU, opset=21, ir_version=9),
    parse("g (float[2] x) => (float[3] y) {y = Relu(x)}"),
    parse("g (float[2] x) => (float[2] y) {[a] t = Relu(x) [a] y = Neg(t)}"),
    parse("g (float[2] x) => (int64[2] y) <int64 k = {0}> {b = IsNaN(x) y = CumSum(b, k)}"),
]


def jobs(*patterns):
    cases = [case for pattern in patterns for case in sorted(CASES.glob(pattern))]
    given = [(onnx.load(case / "model.onnx"), next(data_sets(case))[0]) for case in cases]
    return given + [(model, FEEDS) for model in FLAWED]


def messages_of(run, given):
    for model, feeds in given:
        try:
            run(model, feeds)
        except Exception as error:
            yield str(error)


def on(runtime):
    return lambda model, feeds: process_of(runtime).load(model)(feeds)


def assert_quotes_are_among(heading, messages):
    page = (ROOT / "docs/errors.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    said = " ".join(" ".join(messages).split())
    assert quotes
    assert [quote for quote in quotes if quote not in said] == []


def test_onnxruntime():
    given = jobs("exports/*", "field/*", "invalid/*", "reports/*", "user_ops/*")
    assert_quotes_are_among("onnxruntime", messages_of(on("cpu"), given))


def test_the_checker():
    given = jobs("field/simplified_*", "invalid/*", "reports/*")
    messages = messages_of(lambda model, _: onnx.checker.check_model(model, True), given)
    assert_quotes_are_among("ONNX's checker", messages)


@pytest.mark.slow
def test_older_onnxruntime():
    outcomes = run_on(RELEASES[0], jobs("reports/argmax_*", "reports/ir10_*"))
    messages = [each for each in outcomes if isinstance(each, str)]
    assert_quotes_are_among("Older onnxruntime", messages)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino")
def test_openvino():
    given = jobs("exports/torch_aten_*scalar", "field/[at]*", "invalid/*", "reports/concat_*")
    assert_quotes_are_among("OpenVINO", messages_of(on("openvino"), given))


@pytest.mark.slow
def test_webgpu():
    pytest.importorskip("onnxruntime_ep_webgpu")
    if list(messages_of(on("webgpu"), [(parse(RELU), FEEDS)])):
        pytest.skip("there is no WebGPU device")
    messages = messages_of(on("webgpu"), jobs("field/conv_float64", "reports/argmax_*"))
    assert_quotes_are_among("onnxruntime's WebGPU provider", messages)
