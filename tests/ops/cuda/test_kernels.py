"""Every kernel on its op's own samples: the compiled host function, then Triton's interpreter."""

import functools
from unittest import mock

import numpy as np
import pytest
from triton.runtime.interpreter import interpreter_builder

from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.record import Sample
from opwright.tools.gpu.direct import DirectNode, runner
from opwright.tools.gpu.memories import GuardedMemory
from opwright.tools.gpu.samples import samples_of
from tests.ops.cuda import interpreting
from tests.ops.cuda.samples import check, each_op

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")
# The interpreter multiplies exactly, whatever it is allowed.
run = runner(GuardedMemory, uses_tf32=True)
ONE = np.float32(1)


def forms_launched(driver, kernel):
    return [
        ({variant.kernel.arg_names[path[0]]: value for path, value in variant.constants}, programs)
        for variant, programs in driver.launched
        if variant.kernel.__name__ == kernel
    ]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("extent", ["some", pytest.param("all", marks=pytest.mark.slow)])
@each_op
def test_samples(op, extent, driver, did):
    samples = list(samples_of(op))
    if op is MASKED_ATTENTION and extent == "some":  # each type compiles eight host functions
        samples = [each for each in samples if each.inputs[0].dtype == np.float16][::2]
    for sample in samples:
        check(op, sample, run)
    for sample in samples[-12:]:
        check(op, sample, runner(functools.partial(GuardedMemory, shift=8)))
    assert driver.launched
    did(f"interpreted {op.name} on {len(samples)} samples")


def test_offsets_beyond_32_bits(driver, tmp_path, monkeypatch):
    x = np.memmap(tmp_path / "mostly_holes", np.uint8, "w+", shape=(3, 2**31 + 5))
    x[:, 7:27] = np.arange(60).reshape(3, 20)
    memory, allocate = GuardedMemory(), GuardedMemory.allocate
    memory.upload = lambda data: x.ctypes.data
    # The last piece is as large as x. A misaligned address gets it a launch that can be left out.
    memory.allocate = lambda size: allocate(memory, size) if size <= 60 else 1
    interpret = interpreting.interpret
    monkeypatch.setattr(interpreting, "interpret", lambda *call: call[2] > 1 or interpret(*call))
    node = DirectNode(TENSOR_SPLIT, Sample(x, [7, 27], axis=1, num_outputs=3), memory)
    node()
    assert node.result(1).tolist() == x[:, 7:27].tolist()


@pytest.mark.parametrize("form", ["sum", "bias", "additive"])
def test_masked_tiles_are_skipped(form, driver, monkeypatch):
    dot = mock.Mock(wraps=interpreter_builder.create_dot)
    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    query, key = np.ones((1, 1, 24, 8), np.float16), np.ones((1, 1, 256, 8), np.float16)
    inputs, mask = (query, key, key, ONE, np.float32(-1e9)), np.arange(256) < 200
    if form == "additive":
        sample = Sample(*inputs, None, mask * inputs[-1])
    else:
        sample = Sample(*inputs, mask, fills=form)
    check(MASKED_ATTENTION, sample, run)
    assert dot.call_count == 4  # scores and values, for both halves of one tile in four


@pytest.mark.parametrize("uses_tf32", [False, True])
def test_float32_follows_the_sessions_tf32_setting(uses_tf32, driver):
    x = np.ones((1, 1, 24, 8), np.float32)
    check(MASKED_ATTENTION, Sample(x, x, x, ONE, ONE), runner(GuardedMemory, uses_tf32))
    ((constants, _),) = forms_launched(driver, "attend")
    assert (constants["LANES"] > 1) == uses_tf32


def test_decoding_shares_out_a_long_cache(driver):
    query, key = np.ones((1, 2, 1, 8), np.float16), np.ones((1, 1, 4096, 8), np.float16)
    check(MASKED_ATTENTION, Sample(query, key, key, ONE, ONE), run)
    assert [programs for _, programs in forms_launched(driver, "attend")] == [16]


def test_odd_sizes_take_the_vector_forms(driver):
    x = np.ones((3, 197, 197), np.float16)
    check(MASKED_FILL, Sample(x, np.tri(197, dtype=bool), np.float16(2)), run)
    check(TENSOR_SPLIT, Sample(x, 3, axis=2, num_outputs=3), run)
    assert [each["BY_VECTORS"] for each, _ in forms_launched(driver, "_blend")] == [True]
    assert len(forms_launched(driver, "_copy_vectors")) == 1
