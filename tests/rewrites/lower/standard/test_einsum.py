"""Einsum on a target that lacks it, against NumPy and onnxruntime's kernel."""

import numpy as np
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from tests.rewrites.lower.single_node import lowered, normal, single_node
from tests.rewrites.targets.described import npu
from tests.support import assert_same, op_types, run_stock

EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "bhqd, bhkd -> bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "bhwc,hkc->bhwk": [(2, 3, 4, 5), (3, 6, 5)],
    "abcd,cdef->feba": [(2, 3, 4, 5), (4, 5, 2, 3)],
    "i,i": [(5,), (5,)],
    "i,j->ji": [(2,), (3,)],
    "ij,j": [(2, 3), (3,)],
    "ij,ij->ij": [(2, 3), (1, 3)],
    "ij,kl->": [(2, 3), (4, 5)],
    ",ij->j": [(), (2, 3)],
    "ba": [(2, 3)],
    "aB": [(2, 3)],
    "ij->ij": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "iii->i": [(3, 3, 3)],
    "iijj,jk->ik": [(2, 2, 3, 3), (3, 4)],
    "...ii->...i": [(2, 4, 3, 3)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...j,j...->...i": [(2, 3, 1, 4), (4, 1, 5)],
    "...i,i->...": [(4,), (4,)],
    "ab,cd,bc->ad": [(2, 3), (4, 5), (3, 4)],
    "bn,anm,bm->ba": [(2, 3), (4, 3, 5), (2, 5)],
    "ai,ai,ai->a": [(2, 3), (2, 3), (2, 3)],
    "abj,jcd->abcd": [(2, 0, 3), (3, 2, 2)],
}


def without_einsum(model, folder, **options):
    result = opwright.rewrite(model, npu(folder, ["Einsum"], "opsets = [7, 21]"), **options)
    assert "Einsum" not in op_types(result)
    return result


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("equation", EQUATIONS)
def test_equations(equation, is_dynamic, tmp_path):
    arrays = [normal(*shape) for shape in EQUATIONS[equation]]
    model, feeds = single_node("Einsum", arrays, is_dynamic=is_dynamic, equation=equation)
    actual = run_stock(without_einsum(model, tmp_path, verify=False), feeds)
    assert_same(actual, [np.asarray(np.einsum(equation, *arrays))], 2e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.int64])
def test_types_match_the_kernel(dtype, tmp_path):
    arrays = [(3 * normal(*shape)).astype(dtype) for shape in [(2, 3, 2), (3, 4), (4, 2)]]
    model, feeds = single_node("Einsum", arrays, equation="abx,bc,cd->da")
    result = without_einsum(model, tmp_path, verify=False)
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 2e-3)


def test_a_summed_axis_of_size_1_is_broadcast(tmp_path):
    arrays = [normal(2, 1), normal(3, 4)]
    model, feeds = single_node("Einsum", arrays, is_dynamic=False, equation="ij,jk->ik")
    actual = run_stock(without_einsum(model, tmp_path, verify=False), feeds)
    assert_same(actual, [np.einsum("ij,jk->ik", *arrays)], 2e-5)


@pytest.mark.parametrize("opset", [9, 11])
def test_below_opset_12(opset):
    model, feeds = single_node("Einsum", [normal(2, 3, 4), normal(5, 4)], equation="bld,md->blm")
    assert_same(run_stock(lowered(model, opset), feeds), run_stock(model, feeds), 2e-5)


@pytest.mark.parametrize("equation", ["i->i", "ij,j->i", "ij->k", "ij->ii", "i.j->i"])
def test_a_wrong_equation_is_refused(equation, tmp_path):
    model, _ = single_node("Einsum", [normal(2, 3)], equation=equation)
    with pytest.raises(IllegalModelError, match="einsum-as-products"):
        without_einsum(model, tmp_path)
