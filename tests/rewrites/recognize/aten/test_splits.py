"""PyTorch's ways to cut a tensor, in each export mode, against eager PyTorch."""

import pytest
import torch

import opwright
from opwright.models.errors import RunError
from tests.rewrites.recognize.exporting import (
    assert_like_eager,
    export,
    feeds_for,
    sequence_ops,
    tensor,
)
from tests.support import assert_same, op_types, parse, run_stock

MODES = ["ONNX_ATEN", "ONNX_ATEN_FALLBACK", "ONNX_FALLTHROUGH"]
DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.uint8, torch.bool, torch.float16]


def directed(x):
    a, b = x.hsplit(2)
    c, d, e = x.vsplit([1, -1])
    f, g = x.dsplit(2)
    h, i = x[0, 0].hsplit([1])
    return a, b, c, d, e, f, g, h, i


def tensor_splits(x):
    a, b, c = x.tensor_split(3, 1)
    d, e, f, g = x.tensor_split([3, 1, 50], -1)
    return a, b, c, d, e, f, g


def fixed_counts(x):
    a, b = x.chunk(2, 1)
    c, d = x.split([1, 3], -1)
    e, f = x.split(3, 2)
    g, _, _, h = x.unbind(2)
    return a, b, c, d, e, f, g, h


def varying_counts(x):
    return x.split(3, 1)[0], x.split(3, 1)[-1], x.unbind(0)[-2], torch.cat(x.split(2, 1), 1) * 2


def runs_of(dtype):
    return [(tensor(*shape, 4, dtype=dtype),) for shape in [(3, 4), (2, 10), (5, 2)]]


def case(function, mode, opset, script, dtype):
    is_quick = (opset, script, dtype) in [(11, False, torch.float32), (17, True, torch.bfloat16)]
    label = f"{function.__name__}-{mode}-{opset}-{'script' if script else 'trace'}-{dtype}"
    marks = [] if is_quick and mode != "ONNX_ATEN_FALLBACK" else [pytest.mark.slow]
    return pytest.param(function, mode, opset, script, dtype, id=label, marks=marks)


@pytest.mark.parametrize(
    ("function", "mode", "opset", "script", "dtype"),
    [
        case(function, mode, opset, script, dtype)
        for function in (directed, tensor_splits, fixed_counts, varying_counts)
        for mode in MODES
        for script in (False, True)
        for dtype in DTYPES
        for opset in ((11, 13, 17, 20) if dtype == torch.float32 else (17,))
        # A trace would record the count of its example.
        if script or function is not varying_counts
        # The exporter's own shape inference fails on these sequences of bfloat16.
        if dtype != torch.bfloat16 or mode == "ONNX_ATEN" or function in (directed, fixed_counts)
    ],
)
def test_pieces_are_named(function, mode, opset, script, dtype):
    result = assert_like_eager(function, runs_of(dtype), mode=mode, opset=opset, script=script)
    assert not sequence_ops(result)


def test_split_and_unbind_at_opset_9():
    def function(x):
        return *x.split(3, 2), *x.split([1, 3], 2), *x.unbind(2)

    assert assert_like_eager(function, runs_of(torch.float32), opset=9).report.opset == 9


@pytest.mark.parametrize(
    "attributes",
    [
        'operator = "split", split_size = 3',
        'operator = "split_with_sizes", split_sizes = [3, 2]',
        'operator = "chunk", chunks = 2',
        'operator = "tensor_split", sections = 2',
        'operator = "tensor_split", indices = [3]',
    ],
)
def test_older_files_pass_arguments_as_attributes(attributes):
    signature = "g (float[2,5] x) => (float[2,3] a, float[2,2] b)"
    result = opwright.rewrite(parse(f"{signature} {{ a, b = ATen<{attributes}, dim = 1>(x) }}", 9))
    x = tensor(2, 5).numpy()
    assert_same(run_stock(result, {"x": x}), [x[:, :3], x[:, 3:]])
    assert result.report.verification.status == "verified"


def ends(x, cuts):
    pieces = torch.tensor_split(x, cuts, 1)
    return pieces[0], pieces[1], pieces[-1], pieces[-2]


def all_pieces(x, cuts):
    return torch.tensor_split(x, cuts, 1)


CUTS = {"sections": [3, 2, 9], "indices": [[1, 3], [2], [5, -2, 1, 40]]}


def runs_with_cuts(kind, dtype):
    pairs = zip(runs_of(dtype), CUTS[kind], strict=True)
    return [(x, torch.tensor(cuts)) for (x,), cuts in pairs]


@pytest.mark.parametrize("mode", ["ONNX", "ONNX_ATEN"])
@pytest.mark.parametrize("kind", CUTS)
def test_a_fixed_position_is_a_slice_though_the_count_varies(mode, kind):
    result = assert_like_eager(ends, runs_with_cuts(kind, torch.int8), mode=mode, script=True)
    assert not sequence_ops(result)


@pytest.mark.parametrize("kind", CUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.uint8], ids=str)
def test_an_output_stays_a_sequence_and_the_report_says_why(kind, dtype):
    result = assert_like_eager(all_pieces, runs_with_cuts(kind, dtype), mode="ONNX", script=True)
    assert result.to_proto().graph.output[0].type.HasField("sequence_type")
    assert any(
        each.rule.startswith("sequence-") and "varies" in each.reason
        for each in result.report.declined
    )


def chunks(x):
    pieces = x.chunk(3, 1)
    return pieces[0], pieces[-1], len(pieces)


def steps(x):
    pieces = x.split(3, 1)
    return pieces[0], pieces[-1], len(pieces)


@pytest.mark.parametrize("function", [chunks, steps])
def test_the_count_follows_pytorch_for_short_and_empty_axes(function):
    runs = [(tensor(2, length),) for length in (7, 0, 1, 4, 6)]
    assert_like_eager(function, runs, script=True)


def copied_parts(x):
    parts = []
    for part in x.split(2, 1):
        parts.append(part.clone())
    return torch.cat(parts, 0), torch.stack(x.unbind(0), 2)


def multiples(x):
    parts = []
    for index in range(3):
        parts.append(x[:, :, index])
    return torch.cat(parts), torch.stack(parts, -1), parts[1]


@pytest.mark.parametrize("mode", ["ONNX", "ONNX_ATEN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_lists_built_in_a_loop(mode, dtype):
    runs, options = runs_of(dtype), {"mode": mode, "script": True}
    assert not sequence_ops(assert_like_eager(multiples, runs, **options))
    assert not sequence_ops(assert_like_eager(copied_parts, runs[:1], **options))
    assert "Loop" in sequence_ops(assert_like_eager(copied_parts, runs, **options))


def either_list(x):
    if x.size(0) > 2:
        parts, scale = [x, x + 1], x.sum()
    else:
        parts, scale = [x * 2], x.mean()
        parts.append(x)
    return parts[0] - parts[1], torch.cat(parts) * scale


@pytest.mark.parametrize("mode", ["ONNX", "ONNX_ATEN"])
def test_a_list_that_is_as_long_in_both_branches_is_named(mode):
    result = assert_like_eager(either_list, runs_of(torch.float32), mode=mode, script=True)
    assert sequence_ops(result) == ["If"]


@pytest.mark.parametrize("mode", ["ONNX", "ONNX_ATEN"])
def test_tensor_split_becomes_the_op(mode):
    model = export(tensor_splits, runs_of(torch.float32), mode)
    assert op_types(opwright.rewrite(model, fuse=True)) == ["TensorSplit", "TensorSplit"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.hsplit(2), "must be a divisor"),
        (lambda x: x.split(2, 1), "expects 2 pieces"),
        (lambda x: x.unbind(1), "expects 4 pieces"),
    ],
)
def test_a_size_that_does_not_fit_fails(function, message):
    runs = [(tensor(2, 4),), (tensor(2, 5),)]
    model = export(function, runs)
    with pytest.raises(RunError, match=message):
        run_stock(opwright.rewrite(model, verify=False), feeds_for(model, runs[1]))
