"""QNN's table: the usual probes, and our own for what those cannot see."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from opwright.models.errors import RunError
from opwright.rewrites.targets.adapter import Survey
from opwright.rewrites.targets.kernels import schemas_of
from opwright.rewrites.targets.onnxruntime_cpu import newest_opset, provider_settings

_TYPES = "bool float16 float32 int8 int16 int32 int64 uint8 uint16 uint32".split()
_FIRST_OPSET, _HIGHEST_RANK = 9, 5
# These become settings of a QNN op. A probe may pass without that, if the input is optional.
_SETTINGS = {"axes", "max", "min", "roi", "scales", "shape", "sizes", "split"}
# ONNX's own tests of it all ask for the mean and the deviation too.
_LAYER_NORM = (
    "(float[2,4] x, float[4] w, float[4] b) => (float[2,4] y) {y = LayerNormalization(x, w, b)}"
)
# These pass where onnxruntime replaces the node with others, or only on some of their inputs.
_UNRELIABLE = """Attention Bernoulli CastLike LogSoftmax Mish NegativeLogLikelihoodLoss
    NonMaxSuppression OptionalHasElement QLinearConv QLinearMatMul ReduceLogSum ReduceLogSumExp
    Softplus SwiGLU Swish""".split()
# Its Gelu is off by up to 1e-3, which gives a BERT six times the error of a Tanh of a polynomial.
_INEXACT = ["Gelu", "com.microsoft::Gelu"]
_FLOATS = ["float16", "float32"]
# What fails in tests whose op passes others.
_LIMITS: dict[str, dict[str, Any]] = {
    **{op: {"attributes": {"select_last_index": [0]}} for op in ("ArgMax", "ArgMin")},
    **{op: {"inputs": [2, 2]} for op in ("Max", "Mean", "Min", "Sum")},
    "GatherND": {"attributes": {"batch_dims": [0]}},
    "Gemm": {"attributes": {"alpha": [1.0], "beta": [1.0]}},
    "Identity": {"types": ["bool", *_FLOATS, "int32", "int64", "uint32"]},
    "IsNaN": {"types": _FLOATS},  # whose own test has an infinity among its inputs
    "LSTM": {"inputs": [3, 7]},
    "LayerNormalization": {"outputs": [1, 1]},
    "LpNormalization": {"attributes": {"p": [2]}},
    "LpPool": {"attributes": {"p": [1, 2]}},
    "MaxPool": {"outputs": [1, 1]},
    "Mod": {"types": _FLOATS},  # it takes the remainder of integers in float16
    "Pad": {"inputs": [1, 3]},
    "Resize": {
        "types": _FLOATS,
        "refused_attributes": {"keep_aspect_ratio_policy": ["not_larger", "not_smaller"]},
    },
}


def write_table(survey: Survey) -> dict[str, Any]:
    probed = survey.probe(with_onnxruntime_ops=True, more=[_LAYER_NORM])
    left_out = _UNRELIABLE + _INEXACT
    ops = {op: _limited(op, entry) for op, entry in probed.items() if op not in left_out}
    ops |= {"Cast": _casts(survey), **_quantizers(survey)}
    return {
        "description": f"the NPU simulator of {survey.process.version}, probed by running it",
        **provider_settings(),
        "opsets": [_FIRST_OPSET, newest_opset()],
        "expands_functions": False,
        "static_shapes": True,
        "highest_rank": _HIGHEST_RANK,
        "ops": dict(sorted(ops.items())),
    }


def _limited(op: str, entry: Any) -> Any:
    if isinstance(entry, list):
        return [_limited(op, each) for each in entry]
    limits = ({} if entry is True else entry) | _LIMITS.get(op, {})
    inputs = {each.name for version in schemas_of(op) for each in version.inputs}
    if constants := (inputs & _SETTINGS).union(limits.get("constant_inputs", ())):
        limits["constant_inputs"] = sorted(constants)
    return limits or True


def _casts(survey: Survey) -> list[dict[str, Any]]:
    """Which results a Cast may have depends on its input."""
    entries = []
    for source in _TYPES:
        x = np.array([0, 1, 100, 300, *([] if source[0] == "u" else [-128, -300])]).astype(source)
        results = []
        for name in _TYPES:
            to = helper.np_dtype_to_tensor_dtype(np.dtype(name))
            # A float that does not fit has no defined integer.
            given = x[:3] if x.dtype.kind == "f" and name != "bool" else x
            nodes = f"y = Cast<to={to}>(x)"
            if name == "int64":  # which it gives only inside a model
                nodes = f"inner = Cast<to={to}>(x) y = Max(inner, inner)"
            if _gives(survey, nodes, given, given.astype(name)):
                results.append(name)
        entries += [{"types": {"T1": [source], "T2": results}}] * bool(results)
    return entries


def _quantizers(survey: Survey) -> dict[str, Any]:
    """It takes neither node as the whole of a model."""
    types = []
    for name in ("int8", "int16", "uint8", "uint16"):
        x = np.array([0, 2, 100], name)
        nodes = f"""s = Constant<value_float=0.5>() z = Constant<value={name} {{1}}>()
            d = DequantizeLinear(x, s, z) r = Relu(d) y = QuantizeLinear(r, s, z)"""
        types += [name] * _gives(survey, nodes, x, np.maximum(x, 1))
    grid = ["x_scale", "x_zero_point"]
    return {
        "DequantizeLinear": [
            {"types": [*types, "float32"], "constant_inputs": grid},
            {"types": ["int32", "float32"], "constant_inputs": ["x", *grid]},
        ],
        "QuantizeLinear": {
            "types": [*types, "float32"],
            "constant_inputs": ["y_scale", "y_zero_point"],
        },
    }


def _gives(survey: Survey, nodes: str, x: Any, expected: Any) -> bool:
    source, result = (
        f"{each.dtype}[{each.size}]".replace("float32", "float") for each in (x, expected)
    )
    header = '<ir_version: 10, opset_import: ["": 21]> probe'
    model = onnx.parser.parse_model(f"{header} ({source} x) => ({result} y) {{{nodes}}}")
    try:
        (y,) = survey.process.load(model)({"x": x})
    except RunError:
        return False
    return bool(np.allclose(y, expected, rtol=1e-6, atol=0))
