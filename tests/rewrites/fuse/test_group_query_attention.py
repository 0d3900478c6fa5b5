"""GroupQueryAttention on the CachedAttention kernel. The oracle is onnxruntime's own kernel."""

import numpy as np
import onnxruntime
import pytest

import opwright
from opwright.ops.builtin.cached_attention.definition import CACHED_ATTENTION
from tests.rewrites.lower.single_node import int32, normal, single_node
from tests.support import assert_same, op_types, run_stock, run_with_kernels

GROUPED = "com.microsoft::GroupQueryAttention"
# New tokens, rows in the old cache, and each sequence's length afterwards.
STEPS = {
    "one token and no cache": (1, 0, [1]),
    "short prompts": (5, 0, [5, 2]),
    "long prompts into a buffer": (77, 100, [77, 40, 1]),
    "token into a growing cache": (1, 70, [71, 2]),
    "token into a long buffer": (1, 1500, [1301]),
    "a few tokens": (7, 300, [307]),
    "second prompt": (50, 200, [190]),
}


def step_inputs(tokens, rows, lengths, heads=6, kv_heads=2, size=32, pairs=16, is_packed=True):
    batch, total = len(lengths), max(lengths)
    new = [normal(batch, tokens, count * size) for count in (heads, kv_heads, kv_heads)]
    new = [np.concatenate(new, axis=2), None, None] if is_packed else new
    cache, angles = [normal(batch, kv_heads, rows, size) for _ in range(2)], normal(total, pairs)
    return [*new, *cache, int32(lengths) - 1, int32(total), np.cos(angles), np.sin(angles)]


def grouped(inputs, heads=6, kv_heads=2, **attributes):
    attributes = {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1} | attributes
    return single_node(GROUPED, inputs, 3, is_dynamic=False, **attributes)


def fused(model):
    proto = opwright.rewrite(model, fuse=True, verify=False).to_proto()
    assert op_types(proto) == ["CachedAttention"]
    return proto


def assert_fuses(model, feeds):
    proto, expected = fused(model), run_stock(model, feeds)
    assert_same(run_with_kernels(proto, feeds), expected, 2e-5)
    assert proto.functions[0].node[-1].op_type == "GroupQueryAttention"
    assert_same(run_stock(proto, feeds), expected, 1e-6)


def run_in_place(proto, feeds):
    """With each present bound to the buffer of its past."""
    session = opwright.InferenceSession(proto.SerializeToString())
    binding, feeds = session.io_binding(), {name: data.copy() for name, data in feeds.items()}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(data) for name, data in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("out0")
    binding.bind_ortvalue_output("out1", values["in3"])
    binding.bind_ortvalue_output("out2", values["in4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"local_window_size": 19, "rotary_interleaved": 1},
        {"local_window_size": 3, "softcap": 1.5},
    ],
    ids=str,
)
def test_steps(step, attributes):
    assert_fuses(*grouped(step_inputs(*STEPS[step]), **attributes))


@pytest.mark.parametrize("step", ["token into a growing cache", "a few tokens", "second prompt"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs"), [(3, 3, 80, 16), (14, 2, 64, 32), (4, 1, 256, 128)]
)
def test_other_widths(step, heads, kv_heads, size, pairs):
    inputs = step_inputs(*STEPS[step], heads, kv_heads, size, pairs)
    assert_fuses(*grouped(inputs, heads, kv_heads, scale=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_separate_inputs_with_a_bias(step):
    tokens, _, lengths = STEPS[step]
    inputs = step_inputs(*STEPS[step], size=24, is_packed=False)[:7]
    bias = normal(len(lengths), 1, tokens, max(lengths))
    bias[..., 1:20] = np.finfo(np.float32).min
    assert_fuses(*grouped([*inputs, None, None, None, bias], do_rotary=0))


@pytest.mark.parametrize("step", [step for step in STEPS if "buffer" in step or "second" in step])
def test_in_place_only_the_new_rows_are_touched(step):
    """The rows that hold no token are NaN, so reading one would show too."""
    tokens, _, lengths = STEPS[step]
    model, feeds = grouped(step_inputs(*STEPS[step]))
    expected = run_stock(model, feeds)
    for entry, length in enumerate(lengths):
        first = 0 if tokens == max(lengths) else length - tokens
        for past, present in zip((feeds["in3"], feeds["in4"]), expected[1:], strict=True):
            past[entry, :, first:] = present[entry, :, first + tokens :] = np.nan
    assert_same(run_in_place(fused(model), feeds), expected, 2e-5)


def test_a_full_buffer_is_an_error():
    model, feeds = grouped(step_inputs(1, 8, [9]))
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        run_in_place(fused(model), feeds)


def test_the_fused_node_lowers_to_standard_onnx():
    model, feeds = grouped(step_inputs(*STEPS["a few tokens"]), local_window_size=40)
    proto = opwright.rewrite(fused(model), "portable", verify=False).to_proto()
    assert {node.domain for node in proto.graph.node} == {""}
    assert_same(run_stock(proto, feeds), run_stock(model, feeds), 2e-5)


@pytest.mark.parametrize(
    ("extra", "attributes", "reason"),
    [
        ([np.array([[2]])], {}, "no position ids"),
        ([None, None, normal(6)], {}, "no sinks"),
        ([], {"smooth_softmax": 1}, "smooth softmax"),
        ([], {"causal": 0}, "up to its own"),
        ([], {"sliding_window_cache": 1}, "sliding_window_cache is not supported"),
    ],
)
def test_what_the_kernel_lacks_is_left_alone(extra, attributes, reason):
    model, _ = grouped([*step_inputs(1, 3, [4]), *extra], **attributes)
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert CACHED_ATTENTION.name not in op_types(result.to_proto())
    assert reason in str(result.report)
