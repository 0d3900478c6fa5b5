"""Each ATen operator, really exported, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opwright
from opwright.models.errors import RunError
from tests.rewrites.recognize.exporting import (
    assert_like_eager,
    export,
    feeds_for,
    sequence_ops,
    tensor,
)
from tests.support import assert_same, parse, run_stock

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def arithmetic(x, y):
    return (
        *(x + y, x - y, x * y, x / y, x // y, x % y, torch.add(x, y, alpha=2)),
        *(x + 2, 3 - x, x * 0.3, x / 3, x // 2, x % 3, x + 0.1, 2 / x, x**2, x**3, x.abs() ** 0.5),
        *(torch.div(x, y, rounding_mode="trunc"), torch.div(x, 2, rounding_mode="floor")),
        *(x * x.size(0), torch.maximum(x, y), torch.min(x, y), x.clamp(1, 3), x.clamp(max=0.5)),
    )


def comparisons(x, y):
    return (
        *(x == y, x != y, x < y, x <= y, x > 1, x >= 0.5, (x > 0) & (y > 0), (x > 0) | (y > 0)),
        *(~(x > 0), (x > 0) ^ (y > 0), torch.logical_and(x, y), torch.logical_or(x, y > 0)),
        *(torch.logical_xor(x, y), torch.logical_not(x), torch.where(x > 0, x, y)),
        *(torch.where(x > 0, 1.5, y), x.isnan()),
    )


def pointwise(x, y):
    size = x.abs()
    return (
        *(x.cos(), x.sin(), x.erf(), x.exp(), size.log(), size.sqrt(), size.rsqrt(), x.tanh()),
        *(x.sigmoid(), x.floor(), x.ceil(), x.round(), -x, x.relu(), x.clone(), x.detach() + 1),
        *(y.to(torch.float64), (y > 0).type_as(x), y.to("cpu", torch.float32), (y > 0).to(x)),
    )


def activations(x, y):
    return (
        *(F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.leaky_relu(x, 0.2)),
        *(F.hardtanh(x), F.dropout(y, 0.5, False) + 1, x.softmax(1), x.log_softmax(-1), 2**x),
        *(F.glu(x), F.softplus(x, 2, 1), F.elu(x, 0.5), F.normalize(x, dim=-1)),
        *(x.softmax(0, dtype=torch.float32), x.mean(), x.mean((0, 2), keepdim=True), x.var(1)),
        *(
            x.std(),
            x.var(-1, correction=0, keepdim=True),
            F.layer_norm(x, (4,)),
            F.rms_norm(x, (4,)),
        ),
    )


def in_place(x, y):
    z = x.clone()
    z += y
    z.mul_(2)
    z.masked_fill_(y > 0, 3)
    return z.relu_(), x.clone().clamp_(0, 2), x.clone().fill_(3)


def layout(x, y):
    batch, length, width = x.shape
    return (
        *(x.view(batch * length, -1), x.reshape(-1, 2, width // 2), x.flatten(1), x.flatten()),
        *(x.unflatten(-1, (2, 2)), x.unsqueeze(-1), x.unsqueeze(1).squeeze(1), x.squeeze(2) + 1),
        *(x.permute(2, 0, -2), x.transpose(0, -1).contiguous(), x[0].t(), x[-1, :, 1], x[:, 1::2]),
        *(x[..., -3:9], x[: length - 1], x.narrow(2, -3, 2), y.expand(2, batch, -1, -1)),
        *(y.expand_as(x), y.repeat(2, 1, 2), x.flatten().view_as(x), x.tril(), x.triu(1)),
        *(torch.cat([x, x], -1), torch.stack([x, x], -1), x[torch.tensor([1, -1])]),
        x[torch.tensor([[0], [1]]), torch.tensor([1, 0])],
        *(x[:, torch.tensor([2])], x[x > 0], x[x[..., 0] > 0]),
        x.index_select(2, torch.tensor([3, 0])),
        x.gather(2, (x > 0).long()),
    )


def arrangement(x, y):
    return (
        *(x.mT, x.movedim(0, -1), x.flip(0, -1), x.roll(5, 1), x.roll((1, -1), (0, 2)), x.roll(3)),
        *(x.repeat_interleave(2, 1), y.repeat_interleave(3), F.pad(x, (1, -1, 2, 0), value=2)),
        *(F.pad(x, (2, 1), "replicate"), torch.hstack([x, x]), torch.vstack([y[0], y])),
        *(torch.outer(y[0], y[:, 0]), x.square(), F.relu6(x), x.isinf()),
    )


def factories(x, y):
    length = x.size(1)
    return (
        *(torch.zeros(length, 2), torch.ones(length, dtype=torch.bool), torch.zeros_like(x)),
        *(torch.ones_like(x, dtype=torch.int32), x.new_zeros(length), x.new_ones(2, length)),
        *(torch.full((length,), 2), torch.full((length,), 2.5), torch.full_like(x, 3)),
        *(x.new_full((length,), 7), torch.arange(length), torch.arange(1, length, dtype=x.dtype)),
        torch.arange(0, length, 0.3),
    )


def reductions(x, y):
    return (
        *(x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.sum(dtype=torch.float64), x.cumsum(1)),
        *(x.max(), *x.max(1), *x.min(-1, keepdim=True), x.amax((0, 1)), x.amin(1), x.argmax()),
        *(x.argmin(2), (x > 0).any(), (x > 0).all(1), x.any(-1, keepdim=True)),
    )


def products(x, y):
    return (
        *(x @ y.t(), torch.bmm(x, x.transpose(1, 2)), F.linear(x, y), F.linear(x, y, y[:, 0])),
        *(torch.addmm(y[:, 0], x[0], y.t(), beta=2, alpha=3), torch.einsum("bld, md -> blm", x, y)),
    )


def attention(x, y):
    attend, visible = F.scaled_dot_product_attention, y[:, :1] > 0
    grouped = x.unsqueeze(1).expand(-1, 2, -1, -1) * torch.tensor([[[1]], [[2]]])
    return (
        *(attend(x, x, x), attend(x, x, x, is_causal=True, scale=0.3), attend(x, x, x, visible)),
        attend(x, x, x, y[:, 0]),
        attend(grouped.repeat(1, 2, 1, 1), grouped, grouped, enable_gqa=True),
    )


GENERAL = [
    arithmetic,
    comparisons,
    pointwise,
    in_place,
    layout,
    arrangement,
    factories,
    reductions,
    products,
]


def runs_of(dtype, other=None):
    shapes = [(2, 3), (4, 6)]
    return [(tensor(b, n, 4, dtype=dtype), tensor(n, 4, dtype=other or dtype)) for b, n in shapes]


def case(function, dtype, opset, quick):
    label = f"{function.__name__}-{str(dtype).removeprefix('torch.')}-{opset}"
    return pytest.param(function, dtype, opset, id=label, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("function", "dtype", "opset"),
    [
        case(function, dtype, opset, (dtype, opset) in [(torch.float32, 9), (torch.int32, 17)])
        for function in (*GENERAL, activations, attention)
        for dtype in FLOATS + INTEGERS * (function in GENERAL)
        for opset in ((9, 11, 13, 17, 20) if dtype == torch.float32 else (12, 17))
    ],
)
def test_operators_match_eager(function, dtype, opset):
    assert not sequence_ops(assert_like_eager(function, runs_of(dtype), opset=opset))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.uint8, torch.int8),
        (torch.int64, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.bool, torch.int32),
        (torch.bool, torch.bool),
        (torch.int32, torch.float64),
    ],
    ids=str,
)
def test_type_promotion(first, second):
    def function(x, y):
        corner = y[0, 0]
        return x + y, x * y, x < y, x * corner, x + 1, x * 2.5, corner * 2, x == 300

    assert_like_eager(function, runs_of(first, second))


@pytest.mark.parametrize("mode", ["ONNX_ATEN_FALLBACK", "ONNX_FALLTHROUGH"])
def test_operators_that_an_old_opset_lacks(mode):
    def function(x, y):
        attended = F.scaled_dot_product_attention(x, x, x)
        return F.rms_norm(attended, (4,)).mT + 1, x.tril().unflatten(2, (2, 2)).sum(1)

    assert_like_eager(function, runs_of(torch.float32), mode=mode, opset=11)


def test_transformer_encoder_layer():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, activation="gelu")).eval()
    assert_like_eager(model, [(tensor(2, 3, 8),), (tensor(3, 5, 8),)])


def test_attributes_may_stand_between_inputs():
    model = parse(
        """g (float[2,4] x, float[4] w, float[4] b) => (float[2,4] y)
        { y = ATen<operator = "layer_norm", normalized_shape = [4], eps = 0.5>(x, w, b) }""",
        opset=9,
    )
    x, w, b = tensor(2, 4), tensor(4), tensor(4) + 1
    actual = run_stock(opwright.rewrite(model), {"x": x.numpy(), "w": w.numpy(), "b": b.numpy()})
    assert_same(actual, [F.layer_norm(x, (4,), w, b, 0.5).numpy()], 1e-6)


def sizes_as_a_list(x):
    return x.new_ones(x.size()[1:]), x.new_ones(x.size()[::2])


def test_a_slice_of_a_list_is_not_taken_for_one_of_a_tensor():
    assert_like_eager(sizes_as_a_list, [(tensor(2, 3, 4),), (tensor(3, 1, 2),)], script=True)


def test_extremes_give_nan_as_pytorch_does():
    x = tensor(3, 40)
    x[1, 17] = math.nan
    assert_like_eager(lambda x: (*x.max(1), *x.min(0), x.max(), x.clamp(0, 1)), [(x,)])


def test_a_small_sigmoid_keeps_its_digits():
    x = torch.linspace(-60, -10, 9)
    assert_like_eager(lambda x: x.sigmoid().log(), [(x,)])


def test_integers_keep_all_their_digits():
    x = torch.tensor([[2**53 + 1, 2, -(2**40) - 1], [3**19, 2**33, 2**33 + 1]])
    assert_like_eager(
        lambda x: (x.sum(1), x[1, :1] ** 2, x // 7, x % 7, x.max(1)[0], x.cumsum(1)), [(x,)]
    )


def test_squeeze_of_a_dynamic_axis_depends_on_its_size():
    assert_like_eager(lambda x: x.squeeze(0).sum(-1), [(tensor(1, 3),), (tensor(2, 3),)])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, 8), nn.Embedding(16, 8)
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 24)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 8))
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3, bias=False))

    def forward(self, ids):
        batch, length = ids.size(0), ids.size(1)
        x = self.tokens(ids) + self.places(torch.arange(length))
        parts = self.mix(self.norm(x)).split(8, dim=2)
        q, k, v = [part.view(batch, length, 2, 4).transpose(1, 2) for part in parts]
        scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
        scores = scores.masked_fill(torch.ones(length, length).tril() == 0, float("-inf"))
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, 8)
        return self.head((x + self.mlp(x)).mean(1))


@pytest.mark.parametrize(("opset", "script"), [(9, False), (17, False), (17, True)])
def test_a_transformer_block(opset, script):
    torch.manual_seed(0)
    runs = [(torch.randint(20, shape),) for shape in [(2, 5), (3, 9), (1, 1)]]
    assert not sequence_ops(assert_like_eager(Block().eval(), runs, opset=opset, script=script))


def test_multi_head_attention():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)
    assert_like_eager(lambda x: layer(x, x, x + 1), [(tensor(2, 3, 8),), (tensor(3, 5, 8),)])


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum", "include_last_offset": True},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "max"},
    ],
    ids=str,
)
def test_embedding_bag(options):
    bags = [([1, 2, 4, 2], [0, 1, 4]), ([2, 0, 0, 3, 1], [0, 0, 1, 1, 3, 5]), ([], [0, 0])]
    runs = [tuple(torch.tensor(each, dtype=torch.int64) for each in run) for run in bags]
    assert_like_eager(nn.EmbeddingBag(5, 3, **options), runs)


def test_embedding_bag_with_weights():
    def function(table, ids, offsets, weights):
        return F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights)

    run = (tensor(5, 3), torch.tensor([4, 1, 1]), torch.tensor([0, 2]), tensor(3))
    assert_like_eager(function, [run])


@pytest.mark.parametrize(
    ("module", "good", "bad"),
    [
        (nn.Embedding(5, 3), [[1, 2]], [[1, -1]]),
        (nn.EmbeddingBag(5, 3), [[1, 2], [0, 1]], [[1, 2], [1, 1]]),
        (nn.EmbeddingBag(5, 3), [[1, 2], [0, 1]], [[1, 2], [0, 3]]),
    ],
)
def test_bad_indices_still_fail(module, good, bad):
    model = export(module, [list(map(torch.tensor, good))])
    with pytest.raises(RunError):
        run_stock(opwright.rewrite(model, verify=False), feeds_for(model, map(torch.tensor, bad)))
