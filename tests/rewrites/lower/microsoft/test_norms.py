import numpy as np
import pytest

from tests.rewrites.lower.single_node import (
    Stored,
    assert_lowers,
    int32,
    lowered,
    normal,
    single_node,
)
from tests.support import assert_same, run_stock


@pytest.mark.parametrize(("op", "vectors"), [("Skip", 1), ("Skip", 3), ("SkipSimplified", 2)])
@pytest.mark.parametrize("outputs", [4, ["y", "", "", "sum"]], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_skip_norms(op, vectors, outputs, dtype, tolerance):
    shapes = [(2, 3, 8), (3, 8), *[(8,)] * vectors]
    inputs = [normal(*shape, dtype=dtype) for shape in shapes]
    assert_lowers(f"com.microsoft::{op}LayerNormalization", inputs, outputs, tolerance=tolerance)


@pytest.mark.parametrize("has_optional_inputs", [False, True])
def test_embedding(has_optional_inputs):
    ids = int32([[1, 4, 2], [0, 3, 3]])
    words, places, scale, shift = (Stored(normal(*shape)) for shape in ([5, 8], [6, 8], [8], [8]))
    inputs = [ids, None, words, places, None, scale, shift]
    if has_optional_inputs:
        inputs[1], inputs[4] = ids % 2, Stored(normal(2, 8))
        inputs += [int32([[1, 1, 1], [1, 0, 1]]), int32([[2, 3, 5]])]
    assert_lowers("com.microsoft::EmbedLayerNormalization", inputs, 3, epsilon=0.1)


@pytest.mark.parametrize("kind", [0, 1])
def test_embedding_counts_only_the_ones_of_its_mask(kind):
    words, places, scale, shift = (Stored(normal(*shape)) for shape in ([5, 8], [6, 8], [8], [8]))
    inputs = [int32([[1, 4, 2]]), None, words, places, None, scale, shift, int32([[1, 0, 2]])]
    assert_lowers("com.microsoft::EmbedLayerNormalization", inputs, 2, mask_index_type=kind)


@pytest.mark.parametrize(
    ("op", "vectors"), [("LayerNormalization", 2), ("SimplifiedLayerNormalization", 1)]
)
@pytest.mark.parametrize("axis", [-1, 1])
def test_norms_in_the_default_domain(op, vectors, axis):
    x = normal(2, 3, 8)
    inputs = [x, *(normal(*x.shape[axis:]) for _ in range(vectors))]
    model, feeds = single_node(op, inputs, 1 + vectors, opset=14, axis=axis)
    proto = lowered(model)
    assert proto.opset_import[0].version == 14
    assert op not in {node.op_type for node in proto.graph.node}
    assert_same(run_stock(proto, feeds), run_stock(model, feeds), 1e-5)
