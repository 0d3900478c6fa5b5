"""TensorFlow's sparse nodes: their spellings, their errors, and TensorFlow's own results."""

import numpy as np
import pytest
from onnx import helper

import opwright
from opwright.graph.sample_models import sample_model
from opwright.models.errors import IllegalModelError, RunError
from opwright.ops import catalog
from tests.support import assert_same, op_types, run_stock, run_with_kernels

TF2ONNX = "ai.onnx.converters.tensorflow"
SEGMENT_OPS = ["SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"]


def model_of(op_type, feeds, expected, domain=TF2ONNX, opset=15, ranks=True, **attributes):
    """With every size dynamic, and without an import of the domain."""

    def declare(name, array):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, code, [None] * array.ndim if ranks else None)

    outputs = [declare(f"out{index}", array) for index, array in enumerate(expected)]
    names = [each.name for each in outputs]
    node = helper.make_node(op_type, list(feeds), names, domain=domain, **attributes)
    graph = helper.make_graph([node], "g", [declare(*each) for each in feeds.items()], outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def fill_example(index_type=np.int64):
    feeds = {
        "indices": np.array([[3, 1], [0, 2], [3, 0]], index_type),
        "values": np.float32([1, 2, 3]),
        "dense_shape": np.array([4, 3], index_type),
        "default_value": np.array(9, np.float32),
    }
    return feeds, [
        np.array([[0, 2], [1, 0], [2, 0], [3, 1], [3, 0]], index_type),
        np.float32([2, 9, 9, 1, 3]),
        np.array([False, True, True, False]),
        np.array([3, 0, 4], index_type),
    ]


@pytest.mark.parametrize(
    ("index_type", "outputs", "options"),
    [
        (np.int64, 4, {"domain": "", "opset": 9}),
        (np.int64, 2, {"domain": "ai.onnx.contrib", "opset": 21}),
        (np.int32, 4, {"T": 1}),
        (np.int64, 4, {"ranks": False}),
    ],
)
def test_every_spelling_is_recognised(index_type, outputs, options):
    feeds, expected = fill_example(index_type)
    model = model_of("SparseFillEmptyRows", feeds, expected[:outputs], **options)
    for fuse, run in ((False, run_stock), (True, run_stock), (True, run_with_kernels)):
        result = opwright.rewrite(model, fuse=fuse, inputs=feeds)
        assert result.report.verification.status == "verified"
        assert ("SparseFillEmptyRows" in op_types(result)) == fuse
        assert_same(run(result, feeds), expected[:outputs])


def test_generated_inputs_verify_a_sparse_model():
    feeds, expected = fill_example()
    report = opwright.rewrite(model_of("SparseFillEmptyRows", feeds, expected)).report
    assert report.verification.status == "verified"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.float32([1, 2])}, "indices and values differ in length"),
        ({"dense_shape": np.array([0, 3])}, "a row in indices is invalid"),
        ({"dense_shape": np.zeros(0, np.int64)}, "dense_shape cannot be empty"),
        ({"dense_shape": np.array([-1, 3])}, "dense_shape cannot have a negative size"),
        ({"values": np.float32([[1], [2], [3]])}, "values must be a vector"),
    ],
)
def test_the_decomposition_of_fill_empty_rows_raises(change, message):
    feeds, expected = fill_example()
    model = model_of("SparseFillEmptyRows", feeds, expected, ranks=False)
    result = opwright.rewrite(model, inputs=feeds)
    with pytest.raises(RunError, match=message):
        run_stock(result, feeds | change)


def test_a_wrong_rank_is_refused_by_the_rewrite():
    feeds, expected = fill_example()
    model = model_of("SparseFillEmptyRows", feeds | {"indices": np.arange(3)}, expected)
    with pytest.raises(IllegalModelError, match="indices must be a matrix"):
        opwright.rewrite(model)


@pytest.mark.parametrize("name", ["SparseToDense", "SparseReshape", "SparseSegmentMean"])
def test_the_other_decompositions_raise_what_their_references_do(name):
    op = catalog.find("opwright", name)
    types = [np.dtype(np.float32)] * len(op.types)
    failing = [each for each in op.samples(np.random.default_rng(0), *types) if each.raises]
    assert failing
    for sample in failing:
        model, feeds = sample_model(op, sample, dynamic=True)
        with pytest.raises(RunError, match=sample.raises):
            run_stock(opwright.rewrite(model, verify=False), feeds)


def test_to_dense_checks_order_only_when_the_node_asks():
    feeds = {
        "indices": np.int32([2, 0, 2]),
        "shape": np.int32([4]),
        "values": np.float32([1, 2, 3]),
        "default": np.array(9, np.float32),
    }
    expected = [np.float32([2, 9, 3, 9])]
    lax = opwright.rewrite(model_of("SparseToDense", feeds, expected))
    assert_same(run_stock(lax, feeds), expected)
    strict = opwright.rewrite(model_of("SparseToDense", feeds, expected, validate_indices=1))
    with pytest.raises(RunError, match="repeated or out of order"):
        run_stock(strict, feeds)


def test_the_last_of_many_equal_indices_wins():
    count, size = 400_000, 50_000
    feeds = {
        "indices": np.arange(count) % size,
        "shape": np.array([size]),
        "values": np.arange(count),
        "default": np.array(-1),
    }
    expected = [np.arange(count - size, count)]
    result = opwright.rewrite(model_of("SparseToDense", feeds, expected), verify=False)
    assert_same(run_stock(result, feeds), expected)


@pytest.mark.parametrize(("name", "first"), list(zip(SEGMENT_OPS, [12, 3, 6], strict=True)))
def test_segments_without_rows_are_zero(name, first):
    feeds = {
        "data": np.float32([1, 5, 7]),
        "indices": np.int32([0, 1, 1, 0, 2]),
        "segment_ids": np.int32([0, 0, 0, 0, 2]),
        "num_segments": np.array(4, np.int32),
    }
    expected = [np.float32([first, 0, 7, 0])]
    result = opwright.rewrite(model_of(f"{name}WithNumSegments", feeds, expected))
    assert_same(run_stock(result, feeds), expected)


def entries(random, dtype):
    """Indices, values, a shape and a default. One set in ten has an index out of range."""
    count = random.choice([0, 1, 7, 300, 150_000], p=[0.15, 0.15, 0.3, 0.3, 0.1])
    shape = random.integers(1, 6, random.integers(1, 5))
    shape[0] = random.integers(count > 0, 2 * count + 3)
    indices = random.integers(0, np.maximum(shape, 1), (count, len(shape)))
    if random.random() < 0.5:
        indices = np.unique(indices, axis=0)
    if count and random.random() < 0.1:
        indices[random.integers(len(indices)), 0] = random.choice([-1, shape[0]])
    numbers = random.integers(0, 99, len(indices) + 1)
    values = (numbers.astype(str) if dtype is object else numbers).astype(dtype)
    return indices, values[1:], shape, values[:1].reshape(())


def fill_call(random, dtype):
    return dict(zip(fill_example()[0], entries(random, dtype), strict=True))


def to_dense_call(random, dtype):
    names = ("sparse_indices", "output_shape", "sparse_values", "default_value")
    indices, values, shape, default = entries(random, dtype)
    return dict(zip(names, (indices, shape, values, default), strict=True))


def reshape_call(random, dtype):
    indices, _, shape, _ = entries(random, dtype)
    new_shape = random.permutation(shape)[random.integers(len(shape)) :]
    new_shape[random.integers(len(new_shape), size=random.integers(3))] = -1
    return {"input_indices": indices, "input_shape": shape, "new_shape": new_shape}


def segment_call(random, dtype):
    indices, _, shape, _ = entries(random, dtype)
    return {
        "data": (random.standard_normal((shape[0], 3)) * 9).astype(dtype),
        "indices": indices[:, 0].astype(np.int32),
        "segment_ids": np.sort(random.integers(0, len(indices) // 5 + 2, len(indices))),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make_call", "dtype", "attributes"),
    [
        *[("SparseFillEmptyRows", fill_call, each, {}) for each in ("f4", "f2", "i8", "?", object)],
        *[
            ("SparseToDense", to_dense_call, dtype, {"validate_indices": validates})
            for dtype, validates in (("f4", False), ("i4", True), (object, False))
        ],
        ("SparseReshape", reshape_call, "f4", {}),
        ("SparseSegmentSum", segment_call, "i4", {}),
        *[(name, segment_call, each, {}) for name in SEGMENT_OPS for each in ("f4", "f8", "f2")],
    ],
)
def test_results_and_errors_agree_with_tensorflow(name, make_call, dtype, attributes):
    tf = pytest.importorskip("tensorflow")

    def on_tensorflow(feeds):
        try:
            results = getattr(tf.raw_ops, name)(**feeds, **attributes)
        except tf.errors.InvalidArgumentError:
            return None
        arrays = [each.numpy() for each in tf.nest.flatten(results)]
        decode = np.frompyfunc(bytes.decode, 1, 1)
        return [decode(each) if each.dtype == object else each for each in arrays]

    random = np.random.default_rng(0)
    calls = [(feeds := make_call(random, dtype), on_tensorflow(feeds)) for _ in range(100)]
    valid = [call for call in calls if call[1] is not None]
    assert 30 < len(valid) < len(calls)
    model = model_of(name, *valid[0], **attributes)
    for output in model.graph.output:  # SparseToDense's rank varies
        output.type.tensor_type.ClearField("shape")
    tolerance = {"f2": 2e-3, "f4": 2e-5, "f8": 1e-12}.get(dtype, 0) if name in SEGMENT_OPS else 0
    for fuse, run in ((False, run_stock), (True, run_with_kernels)):
        rewritten = opwright.rewrite(
            model, fuse=fuse, inputs=[each[0] for each in valid]
        ).to_proto()
        for feeds, expected in calls:
            if expected is None:
                with pytest.raises(RunError):
                    run(rewritten, feeds)
            else:
                assert_same(run(rewritten, feeds), expected, tolerance)
