"""`--target cuda --fuse`, on the stand-in for a GPU and with times that the test gives."""

import numpy as np
import pytest

import opwright
from opwright import cuda_choice
from opwright.models.runners import OnnxRuntimeRunner, quiet_options
from opwright.ops.bridge.registration import register_for
from opwright.ops.machine import cuda_availability
from opwright.tools.gpu.stand_in import CUDA_KERNELS_ON_HOST
from opwright.verification import cuda_sessions
from tests.ops.cuda import interpreting
from tests.support import assert_same, op_types, parse, run_stock

MODEL = parse("""
attention (float[1,2,5,8] q, float[1,2,5,8] k, float[1,2,5,8] v, bool[5,5] mask)
    => (float[1,2,5,2] y)
<float scale = {0.3}, float low = {-10000}, float[8,2] w = {1,2,3,4,5,6,7,8,8,7,6,5,4,3,2,1}> {
    keys = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, keys)
    scaled = Mul(scores, scale)
    logits = Where(mask, low, scaled)
    weights = Softmax<axis = -1>(logits)
    mixed = MatMul(weights, v)
    y = MatMul(mixed, w)
}""")
_random = np.random.default_rng(0)
FEEDS = {name: _random.standard_normal((1, 2, 5, 8), np.float32) for name in "qkv"}
FEEDS["mask"] = ~np.tri(5, dtype=bool)


@pytest.fixture
def choose(driver, monkeypatch):
    def on_stand_in(model, use_tf32):
        options = quiet_options()
        register_for(options, CUDA_KERNELS_ON_HOST)
        return OnnxRuntimeRunner(model, options)

    def rewrite(**seconds):
        def race(contenders):
            kinds = {
                model: {each.op_type.split("__")[0] for each in model.graph} for model in contenders
            }
            return {
                model: min((seconds[op] for op in ops & {*seconds}), default=1.0)
                for model, ops in kinds.items()
            }

        monkeypatch.setattr(cuda_choice, "race", race)
        return opwright.rewrite(MODEL, "cuda", fuse=True, inputs=FEEDS)

    monkeypatch.setattr(cuda_availability, "obstacles", list)
    monkeypatch.setattr(cuda_sessions, "open_on_cuda", on_stand_in)
    return rewrite


def trial_of_attention(result):
    return next(each for each in result.report.cuda.trials if each.op == "MaskedAttention")


def kept(result):
    return [trial.op for trial in result.report.cuda.trials if trial.is_kept]


def test_a_faster_kernel_is_kept(choose):
    result = choose(MaskedAttention=0.5)
    assert op_types(result) == ["MaskedAttention", "MatMul"]
    trial = trial_of_attention(result)
    assert (trial.is_kept, trial.seconds_with, trial.seconds_without) == (True, 0.5, 1.0)
    assert_same(run_stock(result, FEEDS), run_stock(MODEL, FEEDS), 1e-5)


def test_a_smaller_fusion_is_kept_where_a_larger_one_loses(choose):
    result = choose(MaskedAttention=2.0, MaskedSoftmax=0.8)
    assert kept(result) == ["MaskedSoftmax"]
    assert op_types(result) == ["Transpose", "MatMul", "MaskedSoftmax", "MatMul", "MatMul"]


def test_slower_kernels_leave_the_model_as_it_was(choose):
    result = choose(MaskedAttention=2.0, MaskedSoftmax=0.99, MaskedFill=1.5)
    assert [trial.verdict for trial in result.report.cuda.trials] == ["right, but no faster"] * 3
    assert op_types(result) == op_types(MODEL)


def test_a_wrong_kernel_is_not_kept_however_fast(choose, monkeypatch):
    interpret = interpreting.interpret

    def spoil_attention(variant, parameters, programs):
        if variant.kernel.__name__ == "attend":
            parameters = [
                each * np.float32(1.01) if each.dtype.kind == "f" else each for each in parameters
            ]
        interpret(variant, parameters, programs)

    monkeypatch.setattr(interpreting, "interpret", spoil_attention)
    result = choose(MaskedAttention=0.1)
    assert trial_of_attention(result).verdict.startswith("wrong: ")
    assert op_types(result) == op_types(MODEL)


def test_with_no_gpu_nothing_is_fused(monkeypatch):
    monkeypatch.setattr(cuda_availability, "why_no_gpu", lambda: "there is no GPU")
    result = opwright.rewrite(MODEL, "cuda", fuse=True, inputs=FEEDS)
    assert result.report.cuda.why_not_tried.startswith("there is no GPU")
    assert op_types(result) == op_types(MODEL)
