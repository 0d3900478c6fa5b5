"""Fused files on older releases of onnxruntime, which these tests install: `make test-hosts`."""

import functools

import numpy as np
import onnx
import pytest

import opwright
from opwright.graph.sample_models import sample_model
from opwright.ops import catalog
from opwright.tools.benchmarks import pretrained
from tests.hosts.releases import RELEASES, run_on
from tests.support import CASES, assert_same, data_sets, op_types, parse, run_stock

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NEWEST_OPSETS = dict(zip(RELEASES, (20, 21, 23), strict=True))
EXPORTS = [
    ("cross-encoder", "torchscript"),
    ("cross-encoder", "dynamo"),
    ("vit", "torchscript"),
    ("distilgpt2", "torchscript"),
    ("distilgpt2-cache", "dynamo"),
]


def assert_right(outcome, expected, tolerance, what=None):
    assert not isinstance(outcome, str), (what, outcome)
    assert_same(outcome, expected, tolerance)


def assert_fused_like_the_original(path, feeds, tolerance=1e-4):
    original = onnx.load(path)
    fused = opwright.rewrite(path, fuse=True, verify=False).to_proto()
    assert {"MaskedAttention", "CachedAttention"} & set(op_types(fused))
    assert fused.ir_version == original.ir_version
    for release in RELEASES:
        expected, actual = run_on(release, [(original, feeds), (fused, feeds)])
        if release == RELEASES[0] and original.ir_version > 9:
            assert "Unsupported model IR version" in expected
            continue
        assert not isinstance(expected, str), (release, expected)
        assert_right(actual, expected, tolerance * max(abs(x).max() for x in expected), release)


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_pretrained_exports(name, exporter):
    pytest.importorskip("transformers")
    feeds = pretrained.MODELS[name].inputs(2, 37)
    assert_fused_like_the_original(pretrained.exported(name, exporter), feeds)


def test_a_published_file():
    pytest.importorskip("huggingface_hub")
    feeds = pretrained.text_inputs(3, 37)
    feeds["token_type_ids"] = np.zeros_like(feeds["input_ids"])
    assert_fused_like_the_original(pretrained.published("model.onnx"), feeds)


@functools.cache
def fused_samples(op, opset):
    """With the op's own NumPy reference's results. NumPy cannot pass bfloat16 to a session."""
    cases = []
    for binding in op.bindings():
        if any(dtype.name == "bfloat16" for dtype in binding.values()):
            continue
        samples = op.samples(np.random.default_rng(0), *binding.values())
        for number, sample in enumerate(each for each in samples if not each.raises):
            constants = [each.name for each in op.inputs[1:]] * (number % 2)
            model, feeds = sample_model(op, sample, dynamic=True, constants=constants, opset=opset)
            model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, True)
            fused = opwright.rewrite(model, fuse=True, verify=False).to_proto()
            if any(node.domain for body in fused.functions for node in body.node):
                continue  # the body is the original's own node, with that node's faults
            keywords = op.keywords(sample.attributes, len(model.graph.output))
            with np.errstate(all="ignore"):
                cases.append((fused, feeds, op.evaluate(sample.inputs, keywords), sample))
    return cases


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("op", catalog.all_ops(), ids=lambda op: op.name)
def test_every_body_for_every_dtype(op, release):
    cases = [*fused_samples(op, 11), *fused_samples(op, NEWEST_OPSETS[release])]
    outcomes = run_on(release, [case[:2] for case in cases])
    for outcome, (_, _, expected, sample) in zip(outcomes, cases, strict=True):
        assert_right(outcome, expected, 4e-3 if expected[0].dtype == np.float16 else 2e-4, sample)


@pytest.mark.parametrize("release", RELEASES)
def test_ir_versions_from_before_functions(release):
    text = """g (float[n, n] x, bool[n, n] m, float v) => (float[n, n] y) <float v = {-9}>
        { l = Where(m, v, x)  y = Softmax<axis = 1>(l) }"""
    feeds = {"x": np.float32([[1, 2], [3, 5]]), "m": np.eye(2, dtype=bool)}
    models = [parse(text, 9, ir_version) for ir_version in range(3, 10)]
    fused = [opwright.rewrite(model, fuse=True, verify=False).to_proto() for model in models]
    assert all(each.functions for each in fused)
    assert [each.ir_version for each in fused] == [*range(3, 10)]
    for outcome in run_on(release, [(each, feeds) for each in fused]):
        assert_right(outcome, run_stock(models[0], feeds), 1e-6)


@pytest.mark.parametrize("release", RELEASES)
def test_stored_models_once_rewritten(release):
    for case in sorted(CASES.glob("stored/*")):
        fused = opwright.rewrite(case / "model.onnx", fuse=True, verify=False).to_proto()
        ((feeds, expected),) = data_sets(case)
        assert_right(*run_on(release, [(fused, feeds)]), expected, 1e-5, case.name)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("release", RELEASES)
def test_a_packed_model_on_empty_inputs(release, opset):
    text = """g (float[b, n, 8] x, bool[b, 1, n] m) => (float[b, ?, 8] y)
        <float low = {-3e38}, int64[1] zero = {0}, int64[1] one = {1}> {
        k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, k)  l = Where(m, s, low)
        p = Softmax<axis = 2>(l)  a = MatMul(p, x)  h = Add(a, x)  y = Slice(h, zero, one, one) }"""
    model = parse(text, opset, ir_version=8)
    fused = opwright.rewrite(model, fuse=True, verify=False)
    assert "skip-padded-rows" in [change.rule for change in fused.report.changes]
    for batch, length in ((2, 0), (0, 3), (2, 3)):
        feeds = {"x": np.ones((batch, length, 8), "f4"), "m": np.ones((batch, 1, length), bool)}
        expected, actual = run_on(release, [(model, feeds), (fused, feeds)])
        assert_right(actual, expected, 1e-6)
