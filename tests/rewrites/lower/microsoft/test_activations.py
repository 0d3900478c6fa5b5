import pytest
import torch

from tests.rewrites.lower.single_node import assert_lowers, lowered, normal, single_node
from tests.support import assert_same, run_stock


@pytest.mark.parametrize(
    ("op", "count"),
    [("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2), ("QuickGelu", 1)],
)
def test_gelu_family(op, count):
    assert_lowers(f"com.microsoft::{op}", [3 * normal(2, 3, 8), normal(8)][:count])


def test_gelus_that_have_no_cpu_kernel_match_torch():
    x, weights, bias = normal(2, 3, 8), normal(8, 8), normal(8)
    gelu = torch.nn.functional.gelu
    left, right = torch.from_numpy(x + bias).chunk(2, -1)
    for op, inputs, expected in (
        ("BiasSplitGelu", [x, bias], left * gelu(right)),
        (
            "GemmFastGelu",
            [x, weights, bias],
            gelu(torch.from_numpy(x @ weights + bias), approximate="tanh"),
        ),
    ):
        model, feeds = single_node(f"com.microsoft::{op}", inputs)
        assert_same(run_stock(lowered(model), feeds), [expected.numpy()], 1e-5)


@pytest.mark.parametrize(
    ("left", "right", "flags"),
    [
        ((2, 4, 3), (5, 4), ["transA", "transB"]),
        ((4,), (2, 4, 5), ["transA"]),
        ((3, 2, 6, 4), (5, 2, 6, 4), ["transBatchA", "transBatchB", "transB"]),
    ],
)
def test_fused_matmul(left, right, flags):
    inputs = [normal(*left), normal(*right)]
    assert_lowers("com.microsoft::FusedMatMul", inputs, alpha=0.25, **dict.fromkeys(flags, 1))
