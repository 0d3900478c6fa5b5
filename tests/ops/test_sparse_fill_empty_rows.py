"""The kernel and the decomposition at sizes that reach every parallel path."""

import numpy as np
import pytest

import opwright
from opwright.models.errors import RunError
from tests.support import assert_same, op_types, parse, run_stock, run_with_kernels


@pytest.fixture(scope="module")
def models():
    model = parse(
        """g (int64[n, r] indices, float[k] values, int64[s] shape, float default)
        => (int64[m, r] a, float[m] b, bool[d] c, int64[n] e)
        { a, b, c, e = SparseFillEmptyRows(indices, values, shape, default) }""",
        opset=11,
    )
    return [opwright.rewrite(model, fuse=fuse, verify=False).to_proto() for fuse in (False, True)]


def feeds_for(rows, row_count, rank=2):
    indices = np.random.default_rng(0).integers(1, 99, (len(rows), rank))
    indices[:, 0] = rows
    return {
        "indices": indices,
        "values": np.arange(len(rows), dtype=np.float32),
        "shape": np.array([row_count, *[99] * (rank - 1)]),
        "default": np.array(-1, np.float32),
    }


def row_by_row(indices, values, shape, default):
    members = [[] for _ in range(shape[0])]
    for entry, row in enumerate(indices[:, 0].tolist()):
        members[row].append(entry)
    order = np.array([entry for row in members for entry in row or [-1]])
    is_empty = np.array([not row for row in members])
    out_indices, back = indices[order], np.empty(len(values), np.int64)
    out_indices[order < 0] = 0
    out_indices[order < 0, 0] = np.flatnonzero(is_empty)
    back[order[order >= 0]] = np.flatnonzero(order >= 0)
    return [out_indices, np.where(order < 0, default, values[order]), is_empty, back]


@pytest.mark.parametrize(
    ("count", "row_count", "rank"),
    [
        (400_001, 150_000, 2),
        (120_001, 20_000, 2),
        (3_000, 20_000, 60),
        (40_000, 3, 1),
        (9_000, 90_000, 3),
        (20_000, 300, 7),
        (3, 9, 30_000),
    ],
)
@pytest.mark.parametrize("order", ["sorted", "shuffled", "one out of place"])
def test_rows_are_filled_and_sorted_stably(models, count, row_count, rank, order):
    rows = np.random.default_rng(count).integers(0, row_count, count)
    if order != "shuffled":
        rows.sort()
    if order == "one out of place":
        rows[-1] = 0
    feeds = feeds_for(rows, row_count, rank)
    expected = row_by_row(**feeds)
    assert_same(run_stock(models[0], feeds), expected)
    assert_same(run_with_kernels(models[1], feeds), expected)


@pytest.mark.parametrize("bad", [-1, 500, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("position", [0, 20_000, 49_999])
def test_a_row_out_of_range_is_an_error_wherever_it_is(models, bad, position):
    rows = np.arange(50_000) // 100
    rows[position] = bad
    with pytest.raises(RunError, match=rf"indices\({position}, 0\) is invalid: row {bad} of 500"):
        run_with_kernels(models[1], feeds_for(rows, 500))
    for model in models:
        with pytest.raises(RunError, match="a row in indices is invalid"):
            run_stock(model, feeds_for(rows, 500))


def test_the_decomposition_has_no_loop_and_keeps_opset_11(models):
    assert not {"Loop", "Scan", "If"} & set(op_types(models[0]))
    assert [entry.version for entry in models[0].opset_import] == [11]
