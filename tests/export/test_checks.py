import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization

from opwright.export.checks import find_warnings
from opwright.models import loading
from tests.support import CASES, data_sets, parse, run_stock

WRONG = CASES / "wrong_at_export"
KINDS = {
    "ortquant_*": "quantized-mask",
    "paddle_*": "empty-slice",
    "tf2onnx_*": "unordered-rows",
    "torch_dynamo_*split*": "uncovered-axis",
    "torch_ts17_chunk*": "uncovered-axis",
    "torch_ts17_split*": "uncovered-axis",
    "torch_ts17_unbind*": "uncovered-axis",
}


def faults_of(model):
    return find_warnings(loading.load(model))


@pytest.mark.parametrize(
    ("name", "kind"),
    [(case.name, kind) for pattern, kind in KINDS.items() for case in sorted(WRONG.glob(pattern))],
)
def test_a_wrong_export_gets_one_warning(name, kind):
    assert [fault.kind for fault in faults_of(WRONG / name / "model.onnx")] == [kind]


def test_no_right_export_gets_one():
    models = [*CASES.glob("exports/*/model.onnx"), *CASES.glob("field/*/model.onnx")]
    assert models
    assert {path: faults for path in models if (faults := faults_of(path))} == {}


def test_the_model_is_left_as_it_was():
    model = loading.load(WRONG / "torch_dynamo_tensor_split_batch_mean" / "model.onnx")
    before = ir.to_proto(model)
    assert find_warnings(model)
    assert ir.to_proto(model) == before


HALVES = """
    g (float[2, {length}] x) => (a, b) <int64[1] zero = {{0}}, int64[1] one = {{1}},
            int64[1] two = {{2}}, int64[1] four = {{4}}, int64[1] end = {{9223372036854775807}}> {{
        length = Shape<start = 1>(x)
        half = Div(length, two)
        twice = Add(half, half)
        a = Slice(x, {first}, one)
        b = Slice(x, {second}, one)
    }}"""


@pytest.mark.parametrize(
    ("length", "first", "second", "kinds"),
    [
        ("n", "zero, half", "half, twice", ["uncovered-axis"]),
        ("6", "zero, half", "half, twice", []),
        ("n", "zero, half", "half, end", []),
        ("n", "zero, half", "half, length", []),
        ("n", "zero, two", "two, four", []),
        ("n", "zero, four", "four, four", ["empty-slice"]),
        ("n", "four, two", "two, end", []),
        ("n", "two, two", "two, end", []),
        ("n", "zero, zero", "zero, two", []),
    ],
)
def test_slices(length, first, second, kinds):
    model = parse(HALVES.format(length=length, first=first, second=second))
    assert [fault.kind for fault in faults_of(model)] == kinds


def quantized(model, feeds, folder, **options):
    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), **options)
    return onnx.load(folder / "int8.onnx")


def relative_error(model, cases):
    errors = [
        np.linalg.norm(run_stock(model, feeds)[0] - expected) / np.linalg.norm(expected)
        for feeds, (expected,) in cases
    ]
    return np.nan_to_num(errors, nan=np.inf).max()


def float_model_of(path):
    """The model that a QDQ file was made from, but for the rounding of its weights."""
    model = ir.load(path)
    for node in [node for node in model.graph if node.op_type.endswith("uantizeLinear")]:
        (source, scale, zero_point), result = node.inputs, node.outputs[0]
        if source.const_value is not None:
            stored, step, zero = (each.const_value.numpy() for each in (source, scale, zero_point))
            weights = np.asarray((stored.astype(np.float32) - zero) * step)
            source = ir.val(f"{result.name}_float", const_value=ir.tensor(weights))
            model.graph.register_initializer(source)
        if result.is_graph_output():
            source.name, source.type, source.shape = result.name, result.type, result.shape
        result.replace_all_uses_with(source, replace_graph_outputs=True)
        model.graph.remove(node, safe=True)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", sorted(WRONG.glob("ortquant_*")), ids=lambda case: case.name)
def test_excluding_the_named_nodes_gives_ordinary_int8_error(case, tmp_path):
    cases = list(data_sets(case))
    model, feeds = float_model_of(case / "model.onnx"), [feeds for feeds, _ in cases]
    (fault,) = faults_of(case / "model.onnx")
    assert relative_error(quantized(model, feeds, tmp_path), cases) > 0.2
    mended = quantized(model, feeds, tmp_path, nodes_to_exclude=list(fault.exclude))
    assert relative_error(mended, cases) < 0.05
    assert faults_of(mended) == []


MASKINGS = {
    "where": "masked = Where(keep, scores, fill)",
    "reshaped": """chosen = Where(keep, scores, fill)
        turned = Transpose(chosen)
        masked = Transpose(turned)""",
    "added": """bias = Where(keep, zero, fill)
        masked = Add(scores, bias)""",
    "as in BERT": """ones = Cast<to = 1>(keep)
        holes = Sub(one, ones)
        bias = Mul(holes, fill)
        masked = Add(scores, bias)""",
}


def attention(masking, fill):
    model = parse(f"""
        g (float[8, 4] x, bool[8, 8] keep) => (float[8, 4] y)
                <float zero = {{0}}, float one = {{1}}, float fill = {{{fill}}}> {{
            keys = Transpose(x)
            scores = MatMul(x, keys)
            {masking}
            weights = Softmax(masked)
            y = MatMul(weights, x)
        }}""")
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    random = np.random.default_rng(0)
    keep = np.tri(8, dtype=bool)
    feeds = [{"x": random.standard_normal((8, 4), np.float32), "keep": keep} for _ in range(4)]
    return model, feeds


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fill", [-1e4, -3.4e38])
@pytest.mark.parametrize(
    ("masking", "form"),
    [(masking, quantization.QuantFormat.QDQ) for masking in MASKINGS]
    # In this format onnxruntime cannot quantize a Where on the scores at all.
    + [(masking, quantization.QuantFormat.QOperator) for masking in ("added", "as in BERT")],
)
def test_other_masks_and_formats(masking, fill, form, tmp_path):
    model, feeds = attention(MASKINGS[masking], fill)
    cases = [(each, run_stock(model, each)) for each in feeds]
    options = {"quant_format": form, "activation_type": quantization.QuantType.QUInt8}
    options["weight_type"] = quantization.QuantType.QUInt8
    broken = quantized(model, feeds, tmp_path, **options)
    assert relative_error(broken, cases) > 0.2
    (fault,) = faults_of(broken)
    mended = quantized(model, feeds, tmp_path, nodes_to_exclude=list(fault.exclude), **options)
    assert relative_error(mended, cases) < 0.05
    assert faults_of(mended) == []


def test_a_small_fill_is_no_fault(tmp_path):
    assert faults_of(quantized(*attention(MASKINGS["where"], -20.0), tmp_path)) == []
