"""Packed encoders against eager PyTorch, and the models that must be left alone."""

import warnings

import numpy as np
import onnx
import pytest
import torch

import opwright
from tests.support import assert_same, op_types, run_stock, run_with_kernels

WIDTH, LOWEST = 16, torch.finfo(torch.float32).min
LENGTH = 45
FILTERS = torch.linspace(-1, 1, 6 * WIDTH).reshape(2, WIDTH, 3)
POSITIONS = np.arange(LENGTH)
MASKS = {
    "right": np.array([[45], [9], [1], [33]]) > POSITIONS,
    "left": np.array([[0], [9], [44], [33]]) <= POSITIONS,
    "holes": np.random.default_rng(0).random((4, LENGTH)) < 0.3,
    "none": np.ones((4, LENGTH), bool),
    "one wholly padded": np.array([[20], [0], [45], [3]]) > POSITIONS,
}
QUERIES = torch.linspace(-1, 1, 3 * WIDTH).reshape(1, 3, WIDTH)


def attend_to(x, visible):
    scores = (QUERIES @ x.transpose(1, 2)).masked_fill(~visible, LOWEST)
    return scores.softmax(-1) @ x


ENDINGS = {
    "first token": lambda x, mask: x[:, 0].tanh(),
    "last position": lambda x, mask: x[:, -1],
    "masked mean": lambda x, mask: (
        (x * mask[..., None].expand(x.size()).float()).sum(1)
        / mask.sum(1, keepdim=True).clamp(min=1)
    ),
    "masked maximum": lambda x, mask: x.masked_fill(~mask[..., None], -9).amax(1),
    "cross-attention": lambda x, mask: attend_to(x, mask[:, None]),
    "cross-attention without the mask": lambda x, mask: attend_to(
        x, torch.ones_like(mask)[:, None]
    ),
    "all rows": lambda x, mask: x,
    "unmasked mean": lambda x, mask: x.mean(1),
    "convolution": lambda x, mask: torch.conv1d(x.transpose(1, 2), FILTERS)[..., 0],
}


class Encoder(torch.nn.Module):
    def __init__(self, ending, fill):
        super().__init__()
        self.ending, self.fill = ENDINGS[ending], fill
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.mixes = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.norm = torch.nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        batch, tokens, _ = x.shape
        for project, mix in zip(self.projections, self.mixes, strict=True):
            query, key, value = (
                part.view(batch, tokens, 4, 4).transpose(1, 2)
                for part in project(x).split(WIDTH, -1)
            )
            scores = query @ key.transpose(2, 3) / 2
            if self.fill == "additive":
                scores = scores + (1 - mask[:, None, None].float()) * LOWEST
            else:
                scores = scores.masked_fill(~mask[:, None, None], self.fill)
            mixed = (scores.softmax(-1) @ value).transpose(1, 2).reshape(batch, tokens, WIDTH)
            x = self.norm(x + torch.nn.functional.gelu(mix(mixed)))
        return self.ending(x, mask)


def exported(ending, folder, fill=LOWEST, opset=17):
    torch.manual_seed(0)
    module, path = Encoder(ending, fill).eval(), folder / "model.onnx"
    example = (torch.randn(2, 7, WIDTH), torch.ones(2, 7, dtype=torch.bool))
    axes = {name: {0: "batch", 1: "tokens"} for name in ("x", "mask")}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            example,
            path,
            input_names=list(axes),
            dynamic_axes=axes,
            dynamo=False,
            opset_version=opset,
        )
    return module, path


def feeds_and_result(module, mask):
    x = np.random.default_rng(1).standard_normal((4, LENGTH, WIDTH), np.float32)
    with torch.no_grad():
        return {"x": x, "mask": mask}, module(torch.from_numpy(x), torch.from_numpy(mask)).numpy()


def is_packed(result):
    return any(change.rule == "skip-padded-rows" for change in result.report.changes)


@pytest.mark.parametrize(
    ("ending", "fill", "opset"),
    [
        ("first token", LOWEST, 17),
        ("first token", "additive", 11),
        ("last position", "additive", 20),
        ("masked mean", -np.inf, 17),
        ("masked maximum", LOWEST, 13),
        ("cross-attention", LOWEST, 17),
        ("cross-attention without the mask", "additive", 17),
    ],
)
def test_any_mask_gives_the_originals_result(ending, fill, opset, tmp_path):
    module, path = exported(ending, tmp_path, fill, opset)
    result = opwright.rewrite(path, fuse=True)
    assert is_packed(result)
    assert result.report.opset == opset
    proto = result.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert opwright.rewrite(proto, fuse=True, verify=False).to_proto() == proto
    for mask in MASKS.values():
        feeds, expected = feeds_and_result(module, mask)
        assert_same(run_with_kernels(proto, feeds), [expected], 1e-5)
        assert_same(run_stock(proto, feeds), [expected], 1e-5)


def test_only_the_live_rows_and_at_last_only_the_first_are_computed(tmp_path):
    module, path = exported("first token", tmp_path)
    model = opwright.rewrite(path, fuse=True, verify=False).to_proto()
    products = [node.output[0] for node in model.graph.node if node.op_type == "MatMul"]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, products))
    outputs = run_with_kernels(model, feeds_and_result(module, MASKS["right"])[0])
    assert [output.shape[:2] for output in outputs[1:]] == [(1, 88)] * 3 + [(1, 4)]


def test_a_nan_behind_the_mask_spoils_what_it_spoiled_before(tmp_path):
    module, path = exported("first token", tmp_path)
    feeds, _ = feeds_and_result(module, MASKS["right"])
    feeds["x"][1, 40, 0] = np.nan
    expected = run_stock(path, feeds)
    assert np.isnan(expected[0]).any(axis=1).tolist() == [False, True, False, False]
    assert_same(run_with_kernels(opwright.rewrite(path, fuse=True), feeds), expected, 1e-5)


@pytest.mark.parametrize(
    ("ending", "fill", "ignore_padding", "reason"),
    [
        ("all rows", LOWEST, False, "--ignore-padding"),
        ("unmasked mean", LOWEST, True, "ReduceMean node '/ReduceMean' reads the padded rows"),
        ("convolution", LOWEST, True, "reads the padded rows"),
        ("first token", -10000, False, "a fill of -10000 may not"),
    ],
)
def test_without_a_proof_the_rows_stay(ending, fill, ignore_padding, reason, tmp_path):
    _, path = exported(ending, tmp_path, fill)
    result = opwright.rewrite(path, fuse=True, ignore_padding=ignore_padding)
    assert not is_packed(result)
    assert op_types(result).count("MaskedAttention") == 2
    assert any(reason in declined.reason for declined in result.report.declined)


def test_ignored_padding_comes_out_as_zeros(tmp_path):
    module, path = exported("all rows", tmp_path, -10000)
    result = opwright.rewrite(path, fuse=True, ignore_padding=True)
    assert result.report.verification
    for kind in ("right", "left", "holes", "none"):
        feeds, expected = feeds_and_result(module, MASKS[kind])
        assert_same(run_with_kernels(result, feeds), [expected * MASKS[kind][..., None]], 1e-5)
    assert opwright.verify(path, result.model, ignore_padding=True)
    assert opwright.verify(path, result.model).status == "mismatch"


def test_an_empty_batch(tmp_path):
    _, path = exported("first token", tmp_path)
    result = opwright.rewrite(path, fuse=True, verify=False)
    feeds = {"x": np.zeros((0, 5, WIDTH), np.float32), "mask": np.zeros((0, 5), bool)}
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), [np.zeros((0, WIDTH), np.float32)])


@pytest.mark.parametrize("row_inputs", [["x"], []])
def test_a_users_op_is_packed_if_it_declares_its_row_inputs(row_inputs, tmp_path):
    def reference(x, scale, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias

    norm = opwright.define_op(
        "RowNorm" if row_inputs else "OpaqueNorm",
        domain="test.padding",
        inputs=dict.fromkeys(("x", "scale", "bias"), np.float32),
        outputs={"y": np.float32},
        reference=reference,
        shapes=lambda x, scale, bias: [x.shape],
        row_inputs=row_inputs,
    )

    @opwright.rule(opwright.Stage.FUSE, opwright.patterns.layer_norm("x", "scale", "bias"))
    def fuse_norm(g, match):
        return g.call(norm, match["x"], match["scale"], match["bias"])

    module, path = exported("first token", tmp_path)
    result = opwright.rewrite(path, fuse=True, verify=False)
    assert op_types(result).count(norm.name) == 2
    assert is_packed(result) == bool(row_inputs)
    feeds, expected = feeds_and_result(module, MASKS["right"])
    assert_same(run_with_kernels(result, feeds), [expected], 1e-5)
