"""Exports are compared with the eager module at sizes that export_torch does not try itself."""

import numpy as np
import onnx
import pytest
import torch

import opwright
from tests.support import (
    CASES,
    assert_same,
    from_torch,
    op_types,
    run_stock,
    run_with_kernels,
    to_torch,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
# An export by torch.export takes seconds, so `make test` runs few of them.
EXPORTERS = [
    pytest.param(True, marks=pytest.mark.slow, id="dynamo"),
    pytest.param(False, id="traced"),
]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, m):
        return self.function(x, m)


def inputs(shape, dtype=torch.float32):
    random = torch.Generator().manual_seed(sum(shape))
    x = torch.randn(shape, generator=random, dtype=torch.float64) * 5
    return x.to(dtype), torch.rand(shape, generator=random) < 0.5


def export(function, path, dynamo, shape=(3, 7), dtype=torch.float32, dynamic=None, **options):
    axes = {axis: f"axis_{axis}" for axis in dynamic or range(len(shape))}
    if dynamo:
        options = {"dynamic_shapes": (axes, axes)} | options
    else:
        options = {"dynamic_axes": {"x": axes, "m": axes}, "opset_version": 17} | options
    return opwright.export_torch(
        Calling(function),
        inputs(shape, dtype),
        path,
        dynamo=dynamo,
        input_names=["x", "m"],
        **options,
    )


def feeds_for(path, **tensors):
    return {value.name: from_torch(tensors[value.name]) for value in onnx.load(path).graph.input}


def assert_matches(function, path, shapes, dtype=torch.float32, tolerance=0, run=run_stock):
    for shape in shapes:
        x, m = inputs(shape, dtype)
        expected = function(x.clone(), m)
        expected = [expected] if isinstance(expected, torch.Tensor) else expected
        actual = run(path, feeds_for(path, x=x, m=m))
        assert_same(actual, [from_torch(each) for each in expected], tolerance)


SPLITS = {
    "sections": lambda x, m: torch.tensor_split(x, 3, dim=1),
    "one section": lambda x, m: x.tensor_split(1),
    "more sections than elements": lambda x, m: x.tensor_split(sections=9, dim=-1),
    "indices": lambda x, m: torch.tensor_split(input=x, indices=(5, 2, -1, 50), dim=1),
    "indices from the shape": lambda x, m: x.tensor_split([x.shape[1] // 2, x.shape[1] - 1], 1),
    "indices in a tensor": lambda x, m: x.tensor_split(
        torch.stack([m[0].sum() - 3, m[-1].sum()]), dim=1
    ),
    "then reduced": lambda x, m: [p.sum(1) for p in torch.tensor_split(x.relu(), 3, dim=1)],
    "of an input filled in place": lambda x, m: (x.masked_fill_(m, 1) * 2).tensor_split(2, 1),
    "then reshaped": lambda x, m: [p.reshape(p.shape[1], -1) for p in x.tensor_split(2, 1)],
    "means of a batch": lambda x, m: torch.stack([p.mean(0) for p in x.t().tensor_split(2)]),
    "hsplit": lambda x, m: (*torch.hsplit(x, [1, 4]), *x[0].hsplit([2])),
    "vsplit": lambda x, m: x.vsplit([1]),
    "dsplit": lambda x, m: torch.dsplit(torch.stack([x, -x], 2), 2),
    "halves by chunk": lambda x, m: torch.sub(*torch.cat([x, -x], 1).chunk(2, 1)),
}


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("name", SPLITS)
def test_a_split_is_right_at_every_length(name, dynamo, tmp_path):
    path = tmp_path / "model.onnx"
    export(SPLITS[name], path, dynamo)
    assert_matches(SPLITS[name], path, [(2, n) for n in range(2, 13)], tolerance=1e-5)


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float64, 0.1),
        (torch.float64, torch.finfo(torch.float64).min),
        (torch.int64, 16777217.0),
        (torch.int64, 2**53 + 1),
        (torch.int32, -2.7),
        (torch.uint8, -1),
        (torch.bool, 0.5),
        (torch.bfloat16, 0.1),
        (torch.float16, float("-inf")),
        (torch.int32, torch.tensor(2.7)),
    ],
    ids=str,
)
def test_a_fill_value_is_exact(dtype, value, dynamo, tmp_path):
    def fill(x, m):
        return x.masked_fill(m, value), torch.masked_fill(x[0], mask=m[:, :1], value=value)

    export(fill, tmp_path / "model.onnx", dynamo, dtype=dtype)
    assert_matches(fill, tmp_path / "model.onnx", [(5, 11)], dtype)


def fill_directly(x, m):
    y = x * 2
    row = y[0]
    y.masked_fill_(m, 1.0).add_(1)
    return y, row + 1


def fill_data(x, m):
    y = x * 2
    y.data.masked_fill_(m, float("-inf"))
    return y


def fill_transposed(x, m):
    y = x * 2
    y.t().masked_fill_(m.t(), 0.0)
    return y


def fill_pieces(x, m):
    y = x * 2
    a, b = torch.tensor_split(y, [2], dim=1)
    a.masked_fill_(m[:, :2], 0.0)
    b[1:].masked_fill_(~m[1:, 2:], 3.0)
    return y, a + 1, b + 1


def fill_after_splitting(x, m):
    y = x * 2
    pieces = y.tensor_split(3, 1)
    y.masked_fill_(m, 0.0)
    return [piece + 1 for piece in pieces]


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize(
    "function", [fill_directly, fill_data, fill_transposed, fill_pieces, fill_after_splitting]
)
def test_a_fill_in_place_reaches_every_alias(function, dynamo, tmp_path):
    export(function, tmp_path / "model.onnx", dynamo)
    assert_matches(function, tmp_path / "model.onnx", [(5, 11), (2, 3)])


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: torch.cat([p.sum(1, keepdim=True) for p in torch.split(x, 3, dim=1)], 1),
        lambda x, m: torch.chunk(x, 4, dim=1),
        lambda x, m: torch.stack([row * 2 for row in torch.unbind(x, 0)]),
    ],
    ids=["split", "chunk", "unbind"],
)
def test_a_varying_number_of_pieces_is_refused(function, dynamo, tmp_path):
    with pytest.raises(opwright.IllegalModelError, match="fixed number of outputs"):
        export(function, tmp_path / "model.onnx", dynamo)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_declared_limits_that_fix_the_number_of_pieces_are_enough(tmp_path):
    def function(x, m):
        return x.split(3, 1)

    path, axes = tmp_path / "model.onnx", {1: torch.export.Dim("n", min=7, max=9)}
    export(function, path, True, dynamic_shapes=(axes, axes))
    assert_matches(function, path, [(3, 7), (3, 8), (3, 9)])
    x, m = inputs((3, 10))
    with pytest.raises(opwright.OpwrightError, match="expects 2 indices"):
        run_stock(path, feeds_for(path, x=x, m=m))


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_static_axis_takes_one_split_node(dynamo, tmp_path):
    def function(x, m):
        return (*x.chunk(4, 1), *x.tensor_split(3, 1))

    result = export(function, tmp_path / "model.onnx", dynamo, dynamic=[0])
    assert op_types(result) == ["Split", "Split"]
    assert_matches(function, tmp_path / "model.onnx", [(9, 7)])


def test_the_default_exporter_keeps_our_ops_for_the_kernels(tmp_path):
    def function(x, m):
        return x.masked_fill(m, 0.1).tensor_split(3, 1)

    path = tmp_path / "model.onnx"
    result = export(function, path, True, (2, 6), torch.float64, fuse=True)
    assert "MaskedFill" in op_types(path)
    assert len({tuple(shapes["x"]) for shapes in result.report.verification.input_shapes}) > 3
    for run in (run_stock, run_with_kernels):
        assert_matches(function, path, [(3, 7), (4, 11)], torch.float64, run=run)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_size_that_the_trace_baked_in_is_a_mismatch(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = tmp_path / "model.onnx"
    path.write_text("an earlier model")
    with pytest.raises(opwright.MismatchError, match="differs from PyTorch"):
        export(lambda x, m: x / int(x.shape[1]), path, False)
    assert path.read_text() == "an earlier model"


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = torch.nn.Embedding(20, 8), torch.nn.Linear(8, 24)
        self.dropout, self.norm = torch.nn.Dropout(0.5), torch.nn.LayerNorm(8)

    def forward(self, ids, unused=None, mask=None):
        q, k, v = self.project(self.embed(ids)).chunk(3, -1)
        scores = (q @ k.transpose(1, 2) * 0.5).masked_fill(mask[:, None] == 0, -1e9)
        return {"states": self.norm(self.dropout(scores.softmax(-1)) @ v)}


@pytest.mark.parametrize("dynamo", EXPORTERS)
def test_a_module_with_weights_and_keywords_is_left_as_it_was(dynamo, tmp_path):
    module, path, axes = Attention(), tmp_path / "model.onnx", {0: "batch", 1: "length"}
    ids = torch.randint(20, (2, 5))
    options = {"dynamic_shapes": {"ids": axes, "mask": axes}, "input_names": ["ids", "mask"]}
    if not dynamo:
        options = {"dynamic_axes": {"ids": axes, "mask": axes}, "input_names": ["ids", "mask"]}
    mask = torch.ones_like(ids)
    opwright.export_torch(module, (ids,), path, kwargs={"mask": mask}, dynamo=dynamo, **options)
    assert module.training and "forward" not in vars(module)
    ids, mask = torch.randint(20, (3, 9)), (torch.arange(9) < torch.tensor([[9], [4], [1]])).long()
    expected = module.eval()(ids, mask=mask)["states"].detach().numpy()
    assert_same(run_stock(path, feeds_for(path, ids=ids, mask=mask)), [expected], 1e-4)


def test_an_axis_that_could_not_be_varied_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="axis_1, so only the example's"):
        export(lambda x, m: x @ torch.ones(7, 2), tmp_path / "model.onnx", False)


def test_bad_calls_name_their_cause(tmp_path):
    path, module = tmp_path / "model.onnx", Calling(lambda x, m: x.masked_fill(m, 1e39))
    with pytest.raises(opwright.InputError, match=r"fails on the example.*overflow"):
        opwright.export_torch(module, inputs((2, 2)), path)
    with pytest.raises(opwright.InputError, match="opset"):
        opwright.export_torch(module, inputs((2, 2)), path, opset=17)
    with pytest.raises(opwright.InputError, match=r"eager torch\.nn\.Module"):
        opwright.export_torch(np.negative, inputs((2, 2)), path)


def in_place_on_a_piece(x, m):
    y = x * 2
    torch.tensor_split(y, [2], dim=1)[0].masked_fill_(m[:, :2], 0.0)
    return y


# The source of each model that torch.onnx.export got wrong, by the end of its folder's name.
SOURCES = {
    "masked_fill_float64": lambda x, m: x.masked_fill(m, 0.1),
    "masked_fill_float64_min": lambda x, m: x.masked_fill(m, torch.finfo(torch.float64).min),
    "masked_fill_int64_float_value": lambda x, m: x.masked_fill(m, 16777217.0),
    "masked_fill_inplace_data": fill_data,
    "masked_fill_inplace_transposed": fill_transposed,
    "masked_fill_tensor_value_f32_into_i32": lambda x, m, v: x.masked_fill(m, v),
    "tensor_split_batch_mean": lambda x: torch.stack([p.mean(0) for p in x.tensor_split(3)]),
    "tensor_split_halves_dynamic": lambda x: torch.tensor_split(x, 2, dim=1),
    "sections_after_op_dynamic": lambda x: [p.sum(1) for p in x.relu().tensor_split(3, dim=1)],
    "sections_even_dynamic": lambda x: torch.tensor_split(x, 3, dim=1),
    "sections_gt_dim_dynamic": lambda x: torch.tensor_split(x, 5, dim=1),
    "sections_uneven_dynamic": lambda x: torch.tensor_split(x, 3, dim=1),
    "indices_from_shape": lambda x: x.tensor_split([x.shape[1] // 2, x.shape[1] - 1], dim=1),
    "tensor_split_then_inplace_fill": in_place_on_a_piece,
}


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_that_was_exported_wrongly_is_right_on_its_data_sets(name, dynamo, tmp_path):
    (case,) = CASES.glob(f"wrong_at_export/torch_*_{name}")
    sets = [
        [
            [
                onnx.numpy_helper.to_array(onnx.load_tensor(file))
                for file in sorted(folder.glob(kind))
            ]
            for kind in ("input_*", "output_*")
        ]
        for folder in sorted(case.glob("test_data_set_*"))
    ]
    if "inplace" in name:  # these files lost their mask, which shows in the result
        sets = [([x, y != x * 2], [y]) for (x,), (y,) in sets]
    names = ["x", "m", "v"][: len(sets[0][0])]
    example = tuple(map(to_torch, sets[0][0]))
    module, path = torch.nn.Module(), tmp_path / "model.onnx"
    module.forward = SOURCES[name]
    axes = {each: {0: "b", 1: "n"} for each in names[:2]}
    opwright.export_torch(
        module, example, path, dynamo=dynamo, input_names=names, dynamic_axes=axes
    )
    for given, expected in sets:
        assert_same(
            run_stock(path, dict(zip(names, given, strict=True))),
            expected,
            1e-5 * ("mean" in name or "after_op" in name),
        )


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("value", [-1.23, 0.25, 0.75, -1e9, float("inf"), torch.tensor(1.25)])
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8])
def test_a_quantized_fill_rounds_as_torch_does(dtype, value, tmp_path):
    def fill(x, m):
        levels = torch.quantize_per_tensor(x, 0.5, 3, dtype)
        return levels.masked_fill(m, value).dequantize(), levels.masked_fill_(~m, 2).dequantize()

    export(fill, tmp_path / "model.onnx", False)
    assert_matches(fill, tmp_path / "model.onnx", [(5, 11)])


def test_inference_mode_does_not_hide_a_write(tmp_path):
    with torch.inference_mode():
        export(fill_pieces, tmp_path / "model.onnx", False)
    assert_matches(fill_pieces, tmp_path / "model.onnx", [(5, 11)])


def test_another_target(tmp_path):
    result = export(SPLITS["sections"], tmp_path / "model.onnx", False, target="cuda")
    assert result.report.target == "cuda"
    assert_matches(SPLITS["sections"], tmp_path / "model.onnx", [(3, 11)])
