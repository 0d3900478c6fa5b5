"""Every function body, identity and decomposition that does arithmetic, at the ends of its types.

Each element must agree with NumPy in float64, or else with onnxruntime's kernel: a rewrite may
overflow where that kernel does, and nowhere else.
"""

import itertools
import math
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import opwright
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.rule import Stage
from tests.rewrites.lower.single_node import Stored, single_node
from tests.rewrites.targets.described import npu
from tests.support import assert_same, op_types, run_stock

TOLERANCES = {np.float16: 4e-3, np.float32: 4e-6, np.float64: 1e-12}
erf = np.vectorize(math.erf)


def extremes(dtype):
    ends = np.finfo(dtype)
    root = math.sqrt(ends.max)
    sizes = [0, ends.tiny, 1 / root, 1e-4, 0.3, 1, 2.5, 12, 30, 100, 800, 2 * root, ends.max]
    return np.array([*sizes, np.inf, *(-size for size in sizes), -np.inf, np.nan], dtype)


def each(dtype):
    return [extremes(dtype)]


def pairs(dtype):
    return [
        np.array(side) for side in zip(*itertools.product(extremes(dtype), repeat=2), strict=True)
    ]


def triples(dtype):
    left, right = pairs(dtype)
    return [left, left, right]


def rows(dtype):
    return [np.stack(pairs(dtype), axis=1)]


def reduced_rows(dtype):
    return [*rows(dtype), Stored(np.array([1]))]


def offset_rows(dtype):
    """Far from zero but close together, and with squares beyond the type."""
    offset = 2 ** (np.finfo(dtype).nmant - 3)
    huge = 2 * math.sqrt(np.finfo(dtype).max)
    values = [[offset, offset + 2], [-300, 500], [-huge, huge], [3, 3], [np.inf, 1]]
    return [np.array(values, dtype)[:, None]]


def weighted(count, size):
    return lambda dtype: [*offset_rows(dtype), *[np.ones(size, dtype)] * count]


def one_group(dtype):
    """ONNX has the variance taken in float32, so the squares must fit that."""
    x, scale, bias = weighted(2, 1)(dtype)
    return [np.delete(x, 2, axis=0), scale, bias]


def scores(dtype):
    """Losses whose sum is beyond float16, and an ignored one that is infinite."""
    return [np.array([[-4e4, 0], [-4e4, 0], [-np.inf, -np.inf]], dtype), np.array([0, 0, 1])]


def matrices(dtype):
    return [np.full((2, 2), 300, dtype)] * 2


def softplus(x):
    return np.logaddexp(x, 0)


def sigmoid(x):
    return np.exp(-softplus(-x))


def gelu(x):
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def elu(x):
    return np.where(x < 0, np.expm1(x), x)


def log_softmax(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.logaddexp.reduce(shifted, 1, keepdims=True)


def standardized(x):
    epsilon = float(np.float32(1e-5))
    return (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + epsilon)


def case(inputs, exact, *, floor=0, **attributes):
    """`floor` is the size below which only the absolute error counts, as in the kernels."""
    return inputs, exact, floor, attributes


SELU = np.float32([1.6732632, 1.050701]).tolist()
SIXTH = float(np.float32(1 / 6))
CASES = {
    "Abs": case(each, np.abs),
    "AveragePool": case(
        lambda t: [rows(t)[0][:, None]], lambda x: x.mean(2, keepdims=True), kernel_shape=[2]
    ),
    "Celu": case(each, lambda x: np.where(x < 0, np.expm1(2 * x) / 2, x), alpha=0.5),
    "Clip": case(lambda t: [extremes(t), np.array(-1, t), np.array(800, t)], np.clip),
    "Elu": case(each, elu),
    "Erf": case(each, erf),
    "Expm1": case(each, np.expm1),
    "GeGLU": case(
        lambda t: [extremes(t), np.full_like(extremes(t), 0.5)], lambda a, b: gelu(a) * b, floor=1
    ),
    "Gelu": case(each, gelu, floor=1),
    "Gemm": case(matrices, lambda a, b: a @ b / 64, alpha=1 / 64),
    "GlobalAveragePool": case(
        lambda t: [rows(t)[0][:, None]], lambda x: (x / 2).sum(2, keepdims=True)
    ),
    "GreaterOrEqual": case(pairs, np.greater_equal),
    "GroupNormalization": case(one_group, lambda x, *_: standardized(x) + 1, floor=1, num_groups=1),
    "HardSigmoid": case(each, lambda x: np.clip(x / 4 + 0.5, 0, 1), alpha=0.25),
    "HardSwish": case(each, lambda x: x * np.clip(x * SIXTH + 0.5, 0, 1)),
    "IsInf": case(each, np.isinf),
    "IsNaN": case(each, np.isnan),
    "LayerNormalization": case(weighted(1, 2), lambda x, _: standardized(x)),
    "LeakyRelu": case(each, lambda x: np.where(x < 0, x / 4, x), alpha=0.25),
    "LessOrEqual": case(pairs, np.less_equal),
    "Log1p": case(each, np.log1p),
    "LogCumSumExp": case(rows, lambda x: np.logaddexp.accumulate(x, 1), floor=1, axis=1),
    "LogSoftmax": case(rows, log_softmax, floor=1),
    "Max": case(pairs, np.maximum),
    "Mean": case(triples, lambda *terms: sum(terms) / 3),
    "MeanVarianceNormalization": case(
        offset_rows,
        lambda x: (
            (x - x.mean(2, keepdims=True)) / (x.std(2, keepdims=True) + float(np.float32(1e-9)))
        ),
        axes=[2],
    ),
    "Min": case(pairs, np.minimum),
    "Mish": case(each, lambda x: x * np.tanh(softplus(x))),
    "Neg": case(each, np.negative),
    "NegativeLogLikelihoodLoss": case(scores, lambda *_: np.array(4e4), ignore_index=1),
    "PRelu": case(pairs, lambda x, slope: np.where(x < 0, x * slope, x)),
    "RMSNormalization": case(
        weighted(1, 2), lambda x, _: x / np.sqrt((x * x).mean(2, keepdims=True) + 0.5), epsilon=0.5
    ),
    "Reciprocal": case(each, np.reciprocal),
    "ReduceL1": case(reduced_rows, lambda x, _: np.abs(x).sum(1), keepdims=0),
    "ReduceL2": case(reduced_rows, lambda x, _: np.hypot(*x.T), keepdims=0),
    "ReduceLogSum": case(reduced_rows, lambda x, _: np.log(x.sum(1)), floor=1, keepdims=0),
    "ReduceLogSumExp": case(
        reduced_rows, lambda x, _: np.logaddexp.reduce(x, 1), floor=1, keepdims=0
    ),
    "ReduceSumSquare": case(reduced_rows, lambda x, _: (x * x).sum(1), keepdims=0),
    "Relu": case(each, lambda x: np.maximum(x, 0)),
    "Selu": case(each, lambda x: elu(x) * np.where(x < 0, SELU[0], 1) * SELU[1]),
    "Shrink": case(each, lambda x: np.where(np.abs(x) > 0.5, x - np.sign(x) / 4, 0), bias=0.25),
    "Sign": case(each, np.sign),
    "Softmax": case(rows, lambda x: np.exp(log_softmax(x)), floor=1e-2),
    "SoftmaxCrossEntropyLoss": case(scores, lambda *_: np.array(4e4), ignore_index=1),
    "Softplus": case(each, softplus),
    "Softsign": case(each, lambda x: x / (1 + np.abs(x))),
    "Sum": case(triples, lambda *terms: sum(terms)),
    "SwiGLU": case(
        lambda t: [extremes(t), np.full_like(extremes(t), 0.5)],
        lambda a, b: a * sigmoid(a) * b,
        floor=1,
    ),
    "Swish": case(each, lambda x: x * sigmoid(x), floor=1),
    "ThresholdedRelu": case(each, lambda x: np.where(x > 1, x, 0)),
}
# Its argument is only clipped, which tests/rewrites/targets/test_qnn.py covers.
CLIPPED = "Exp"
TESTED_BELOW = "DynamicQuantizeLinear Mod Range"
# These move, convert or choose values, or take none that can be extreme.
WITHOUT_ARITHMETIC = """Equal GatherElements Loop ReverseSequence
    Bernoulli BlackmanWindow Cast CastLike CenterCropPad Compress DepthToSpace
    Dropout Flatten Gather GatherND GlobalMaxPool HammingWindow HannWindow Hardmax Identity Or Pack
    Pad Pow Reshape Resize Scan SequenceMap Shape Size SpaceToDepth Split TensorScatter TopK Trilu
    Unpack Unsqueeze Where Xor OptionalGetElement OptionalHasElement GRU LSTM RNN
    ReverseSequence
    ConcatFromSequence SequenceAt SequenceLength SplitToSequence ArgMax ArgMin MaxPool Slice
    Concat ConstantOfShape Expand ReduceMax ReduceMin Scatter Tile Squeeze Transpose Unique"""
# These are sums of products, which overflow in the kernels too. They have tests of their own.
PRODUCTS = """AffineGrid Attention CausalConvWithState Conv ConvTranspose DequantizeLinear
    FlexAttention GroupedMatMul LinearAttention MatMul ReduceSum Gemm CumSum
    RotaryEmbedding ScatterElements ScatterND Einsum Div Mul Sub ReduceMean ReduceProd"""
# These saturate or are exact in integers, and are compared with onnxruntime's kernels elsewhere.
QUANTIZED = "ConvInteger MatMulInteger QLinearConv QLinearMatMul QuantizeLinear Round"


def test_every_body_and_every_rule_is_accounted_for():
    schemas = onnx.defs.get_all_schemas()
    with_body = {s.name for s in schemas if s.has_function or s.has_context_dependent_function}
    same_op_again = ("merge-axes", "merge-axes-of-one-node", "store-known-inputs")
    rules = [r for r in all_rules() if r.stage is Stage.LOWER and r.name not in same_op_again]
    roots = {root for rule in rules for root in rule.roots}
    listed = {
        *CASES,
        *f"{TESTED_BELOW} {WITHOUT_ARITHMETIC} {PRODUCTS} {QUANTIZED}".split(),
        CLIPPED,
    }
    assert (with_body | roots) & {schema.name for schema in schemas} <= listed


def opsets_for(op):
    """The newest, and an older one, because bodies differ between them."""
    newest = onnx.defs.onnx_opset_version()
    first = next(each for each in range(21, newest + 1) if onnx.defs.has(op, each))
    return [newest] if op == "Gemm" else sorted({first, newest})


def without(op, model, folder):
    """The model as it is rewritten for a target that lacks the op."""
    lacking = [op, "Erf", "Gelu"]  # ONNX's evaluator takes Erf in float32, whatever the type
    proto = opwright.rewrite(model, npu(folder, without=lacking), verify=False).to_proto()
    assert op not in op_types(proto)
    return proto


def run_step_by_step(proto, feeds):
    """onnxruntime keeps float32 between float16 nodes, which would hide an overflow."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [np.asarray(each) for each in ReferenceEvaluator(proto).run(None, feeds)]


def kernel_result(op, inputs, attributes):
    """In float32 for float16, as onnxruntime computes it. None if it has no kernel."""
    if not any(kernel.op_name == op and not kernel.domain for kernel in get_all_opkernel_def()):
        return None
    wide = [x.astype(np.float32) if getattr(x, "dtype", 0) == np.float16 else x for x in inputs]
    try:
        return run_stock(*single_node(op, wide, opset=opsets_for(op)[0], **attributes))[0]
    except opwright.OpwrightError:
        return None


def dtypes_for(op, opset):
    allowed = onnx.defs.get_schema(op, opset).type_constraints[0].allowed_type_strs
    return [np.float32] if allowed == ["tensor(float)"] else list(TOLERANCES)


@pytest.mark.parametrize(
    ("op", "opset", "dtype"),
    [(op, n, dtype) for op in CASES for n in opsets_for(op) for dtype in dtypes_for(op, n)],
)
def test_floats(tmp_path, op, opset, dtype):
    make_inputs, exact, floor, attributes = CASES[op]
    inputs = make_inputs(dtype)
    model, feeds = single_node(op, inputs, opset=opset, **attributes)
    (got,) = run_step_by_step(without(op, model, tmp_path), feeds)
    with np.errstate(all="ignore"):
        wanted = exact(*(np.float64(getattr(x, "array", x)) for x in inputs))
        assert got.dtype == (bool if wanted.dtype == bool else dtype)
        assert got.shape == wanted.shape
        oracles = [wanted, kernel_result(op, inputs, attributes)]
        tolerance = TOLERANCES[dtype]
        least = max(floor * tolerance, float(np.finfo(dtype).tiny))
        agreements = [
            np.isclose(
                np.float64(got), np.float64(oracle.astype(got.dtype)), tolerance, least, True
            )
            for oracle in oracles
            if oracle is not None
        ]
    is_wrong = ~np.any(agreements, axis=0)
    assert not is_wrong.any(), f"{got[is_wrong][:5]} instead of {wanted[is_wrong][:5]}"


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_a_softmax_over_more_terms_than_float16_can_count(tmp_path, op):
    model, feeds = single_node(op, [np.zeros((1, 2**17), np.float16)])
    wanted = np.full((1, 2**17), 2**-17 if op == "Softmax" else -17 * math.log(2), np.float16)
    assert_same(run_step_by_step(without(op, model, tmp_path), feeds), [wanted])


@pytest.mark.parametrize("op", ["ReduceL2", "ReduceLogSumExp"])
@pytest.mark.parametrize("shape", [(2, 3), (2, 0)], ids=str)
@pytest.mark.parametrize(
    ("opset", "axes", "attributes"),
    [
        (11, [], {"axes": [-1], "keepdims": 0}),
        (13, [], {"axes": [1]}),
        (13, [], {"keepdims": 0}),
        (18, [np.array([1])], {"keepdims": 0}),
        (18, [], {"noop_with_empty_axes": 1}),
    ],
    ids=str,
)
def test_reductions_keep_their_axes(tmp_path, op, shape, opset, axes, attributes):
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    model, feeds = single_node(op, [x, *axes], opset=opset, **attributes)
    assert_same(run_stock(without(op, model, tmp_path), feeds), run_stock(model, feeds), 1e-6)


def test_float64_softplus_is_mended_for_onnxruntime():
    model, feeds = single_node("Softplus", [np.array([-50.0, 800.0])])
    (got,) = run_stock(opwright.rewrite(model, verify=False), feeds)
    np.testing.assert_allclose(got, softplus(feeds["in0"]), rtol=1e-14, strict=True)


@pytest.mark.parametrize("values", [[0, 0], [1e-30, 2e-30], [-1e38, 1e38], [1, 3e38]], ids=str)
def test_dynamic_quantization(tmp_path, values):
    op = "DynamicQuantizeLinear"
    model, feeds = single_node(op, [np.float32(values)], 3)
    assert_same(run_stock(without(op, model, tmp_path), feeds), run_stock(model, feeds), 1e-6)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_floored_remainder_of_floats(dtype):
    model, feeds = single_node("Mod", pairs(dtype), opset=28)
    (got,) = run_step_by_step(opwright.rewrite(model, opset=21, verify=False).to_proto(), feeds)
    with np.errstate(all="ignore"):
        assert_same([got], [np.mod(*feeds.values())])


INTEGER_CASES = {
    "Abs": np.abs,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Neg": np.negative,
    "Sign": np.sign,
}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("op", INTEGER_CASES)
def test_integers(tmp_path, op, dtype):
    ends = np.iinfo(dtype)
    values = np.array([ends.min, ends.min + 1, -2, -1, 1, 3, ends.max - 1, ends.max], dtype)
    inputs = [values[:, None], values][: INTEGER_CASES[op].nin]
    model, feeds = single_node(op, inputs)
    with np.errstate(all="ignore"):
        wanted = INTEGER_CASES[op](*inputs)
    assert_same(run_stock(without(op, model, tmp_path), feeds), [wanted])


@pytest.mark.parametrize(
    ("op", "values", "wanted"),
    [("ReduceL2", [3 * 10**8, 4 * 10**8], 5 * 10**8), ("ReduceLogSumExp", [10**9, 0], 10**9)],
)
def test_reductions_of_large_integers(tmp_path, op, values, wanted):
    model, feeds = single_node(op, [np.int32(values)])
    assert_same(run_stock(without(op, model, tmp_path), feeds), [np.int32([wanted])])


@pytest.mark.parametrize(
    "bounds",
    [(0, 2**30 + 1, 2**29), (2**31 - 1, -(2**31), -(2**30)), (5, 5, 2), (5, 4, 2)],
    ids=str,
)
def test_integer_range(tmp_path, bounds):
    model, feeds = single_node("Range", [np.array(each, np.int32) for each in bounds])
    wanted = np.array(range(*bounds), np.int32)
    assert_same(run_stock(without("Range", model, tmp_path), feeds), [wanted])
