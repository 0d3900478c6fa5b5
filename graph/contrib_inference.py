"""Types and shapes of the ops that onnxruntime runs beyond ONNX's main set.

Types come from onnxruntime's schemas. Shapes are given here for the ops that onnx-shape-inference
lacks or gets wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir
import onnx_shape_inference as inference

from opwright.graph import schemas
from opwright.graph.inference import CORRECTIONS, InferenceContext, constant_integers, shape_of
from opwright.models.graphs import attribute_values, op_name
from opwright.ops.shapes import Dim, Shape

_FLOAT, _INT32, _UINT8 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.UINT8
_INT64, _STRING = ir.DataType.INT64, ir.DataType.STRING
_OPSET_OF_STAND_INS = 21
_FIRST_OPSET_WITH_LAYER_NORM = 17


class _Call(NamedTuple):
    node: ir.Node
    context: InferenceContext

    def input(self, position: int) -> ir.Value | None:
        return self.node.inputs[position] if position < len(self.node.inputs) else None

    def dtype(self, position: int, if_absent: ir.DataType | None = None) -> ir.DataType | None:
        return if_absent if (value := self.input(position)) is None else value.dtype

    def shape(self, position: int) -> Shape:
        return None if (value := self.input(position)) is None else shape_of(value)

    def dim(self, position: int, axis: int) -> Dim:
        return shape[axis] if (shape := self.shape(position)) else None

    def get(self, name: str, default: Any = None) -> Any:
        return attribute_values(self.node).get(name, default)

    def as_standard(self, op_type: str, shapes: Sequence[Shape]) -> Shape:
        """What a standard op with this node's attributes makes of inputs of these shapes."""
        inputs = [
            ir.Value(type=ir.TensorType(_FLOAT), shape=None if each is None else ir.Shape(each))
            for each in shapes
        ]
        stand_in = ir.Node("", op_type, inputs, list(self.node.attributes.values()))
        inference.registry.get("", op_type, version=_OPSET_OF_STAND_INS)(self.context, stand_in)
        corrected = op_type in CORRECTIONS and CORRECTIONS[op_type](stand_in, shapes[0])
        return corrected[0] if corrected else shape_of(stand_in.outputs[0])


# None leaves the node to the library.
ShapeRule: TypeAlias = Callable[[_Call], list[Shape] | None]


def is_contrib(node: ir.Node) -> bool:
    is_candidate = node.domain.startswith("com.microsoft") or op_name(node) in _SHAPES
    return is_candidate and (node.domain, node.op_type) in schemas.own_schemas()


def output_dtypes(node: ir.Node, context: InferenceContext) -> list[ir.DataType | None]:
    """None where neither the inputs nor the schema settle it."""
    if choose := _CHOSEN_TYPES.get(op_name(node)):
        return choose(_Call(node, context))
    schema = schemas.own_schemas()[node.domain, node.op_type]
    bound = {
        each.type_param_str: _dtype_named(each.allowed_type_strs[0])
        for each in schema.type_constraints
        if len(each.allowed_type_strs) == 1
    }
    for formal, value in reversed(list(zip(schema.inputs, node.inputs, strict=False))):
        if value is not None and value.dtype:
            bound[formal.typeStr] = value.dtype
    return [bound.get(each.typeStr) or _dtype_named(each.typeStr) for each in schema.outputs]


def output_shapes(node: ir.Node, context: InferenceContext) -> list[Shape] | None:
    """None if the op is left to the library."""
    rule = _SHAPES.get(op_name(node))
    return None if rule is None else rule(_Call(node, context))


def _dtype_named(text: str) -> ir.DataType | None:
    return ir.DataType.__members__.get(text.removeprefix("tensor(").removesuffix(")").upper())


def _like(*positions: int) -> ShapeRule:
    return lambda call: [call.shape(position) for position in positions]


def _of_ranks(*ranks: int) -> ShapeRule:
    return lambda call: [(None,) * rank for rank in ranks]


def _same_rank(call: _Call) -> list[Shape]:
    shape = call.shape(0)
    return [shape and (None,) * len(shape)]


def _with_a_new_axis(call: _Call) -> list[Shape]:
    return [None if (shape := call.shape(0)) is None else (*shape, None)]


def _standard(op_type: str, *positions: int) -> ShapeRule:
    return lambda call: [call.as_standard(op_type, [call.shape(each) for each in positions])]


def _windowed(op_type: str, weights: int | None = None, channels_last: bool = False) -> ShapeRule:
    """A convolution or a pool, whose channels may come last by its nature or by an attribute."""

    def rule(call: _Call) -> list[Shape]:
        x, kernels = call.shape(0), [] if weights is None else [call.shape(weights)]
        if not (channels_last or call.get("channels_last")):
            return [call.as_standard(op_type, [x, *kernels])]
        if channels_last:
            kernels = [_channels_first(each) for each in kernels]
        y = call.as_standard(op_type, [_channels_first(x), *kernels])
        return [y and (y[0], *y[2:], y[1])]

    return rule


def _channels_first(shape: Shape) -> Shape:
    return shape and (shape[0], shape[-1], *shape[1:-1])


def _with_last_axis(size: Callable[[_Call], Dim]) -> ShapeRule:
    return lambda call: [(shape := call.shape(0)) and (*shape[:-1], size(call))]


def _with_channels(size: Callable[[_Call], Dim]) -> ShapeRule:
    """The reorderings around onnxruntime's blocked layout, of which one side may be NHWC."""

    def rule(call: _Call) -> list[Shape]:
        x, is_last = call.shape(0), call.get("channels_last")
        if call.node.op_type == "ReorderInput" and is_last:
            x, is_last = _channels_first(x), False
        return [x and ((x[0], *x[2:], size(call)) if is_last else (x[0], size(call), *x[2:]))]

    return rule


def _concatenated(call: _Call) -> list[Shape]:
    shapes = [call.shape(position) for position in range(2, len(call.node.inputs), 3)]
    return [call.as_standard("Concat", shapes)]


def _gathered_blocks(call: _Call) -> list[Shape]:
    table = call.shape(0)
    if table and call.dtype(0) == _UINT8:  # whose last axis counts bytes
        width = table[-1] * 8 // call.get("bits", 4) if isinstance(table[-1], int) else None
        table = (*table[:-1], width)
    if not table or (indices := call.shape(1)) is None:
        return [None]
    axis = call.get("gather_axis", 0) % len(table)
    return [(*table[:axis], *indices, *table[axis + 1 :])]


def _gathered_rows(call: _Call) -> list[Shape]:
    return [None if (indices := call.shape(1)) is None else (*indices, call.get("K"))]


def _quantized_attention(call: _Call) -> list[Shape]:
    width, past = call.dim(1, 1), call.shape(8)
    hidden = width // 3 if isinstance(width, int) else None
    present = (*past[:3], None, past[4]) if past else (None,) * 5
    return [(call.dim(0, 0), call.dim(0, 1), hidden), present]


def _embedded(call: _Call) -> list[Shape]:
    return [(call.dim(0, 0), call.dim(0, 1), call.dim(2, 1)), (call.dim(0, 0),)]


def _recurrent(call: _Call) -> list[Shape]:
    state = (call.dim(1, 0), call.dim(0, 1), call.get("hidden_size"))
    return [(call.dim(0, 0), *state), state, state]


def _expanded(call: _Call) -> list[Shape]:
    if (shape := call.shape(0)) is None:
        return [None]
    if not (axes := constant_integers(call.node, 1, "axis")):
        return [(None,) * (len(shape) + 1)]
    axis = axes[0] % (len(shape) + 1)
    return [(*shape[:axis], 1, *shape[axis:])]


def _unfolded(call: _Call) -> list[Shape]:
    if not (shape := call.shape(0)):
        return [None]
    dims, axis, size = list(shape), call.get("dim", -1), call.get("size")
    length = dims[axis]
    dims[axis] = (length - size) // call.get("step", 1) + 1 if isinstance(length, int) else None
    return [(*dims, size)]


def _layer_norm(call: _Call) -> list[Shape] | None:
    """onnxruntime's optimiser writes it into files of opsets that do not have it."""
    return [call.shape(0)] if call.context.opset < _FIRST_OPSET_WITH_LAYER_NORM else None


def _fused_product(call: _Call) -> list[Shape] | None:
    """The library overlooks that the batch may be transposed too."""
    return _same_rank(call) if call.get("transBatchA") or call.get("transBatchB") else None


def _in(domain: str, rules: dict[str, Any]) -> dict[str, Any]:
    """Each key holds the names of one or more ops."""
    prefix = f"{domain}::" if domain else ""
    return {prefix + name: rule for names, rule in rules.items() for name in names.split()}


_MICROSOFT_SHAPES: dict[str, ShapeRule] = {
    """BiasAdd BiasSoftmax DequantizeLinear GroupNorm Inverse MoE MurmurHash3 QLinearLeakyRelu
    QLinearSigmoid QLinearSoftmax QMoE QuantizeLinear SampleOp Trilu""": _like(0),
    "DynamicQuantizeMatMul MatMulInteger16 MatMulIntegerToFloat": _standard("MatMul", 0, 1),
    "ConvTransposeWithDynamicPads Pad": _same_rank,
    "AttnLSTM DynamicQuantizeLSTM": _recurrent,
    "BeamSearch WhisperBeamSearch": _of_ranks(3, 2),
    "BifurcationDetector": lambda call: [(None,), call.shape(2)],
    "CDist": lambda call: [(call.dim(0, 0), call.dim(1, 0))],
    "CropAndResize": lambda call: [(call.dim(1, 0), call.dim(0, 1), None, None)],
    "DynamicTimeWarping": lambda call: [(2, None)],
    "ExpandDims": _expanded,
    "FusedConv": _windowed("Conv", 1),
    "FusedGemm": _standard("Gemm", 0, 1),
    "FusedMatMul": _fused_product,
    "GatherBlockQuantized": _gathered_blocks,
    "GatherND": _standard("GatherND", 0, 1),
    "GatherPacked": _gathered_rows,
    "GreedySearch Sampling SparseToDenseMatMul": _of_ranks(2),
    "GridSample": _standard("GridSample", 0, 1),
    "MatMulBnb4": _with_last_axis(lambda call: call.get("N" if call.get("transB", 1) else "K")),
    "MatMulFpQ4": _with_last_axis(lambda call: None),
    "MaxpoolWithMask": _windowed("MaxPool"),
    "MoEGroupRouter": _of_ranks(2, 2, 2),
    "NGramRepeatBlock": _like(1),
    "NhwcConv NhwcFusedConv": _windowed("Conv", 1, channels_last=True),
    "NhwcMaxPool": _windowed("MaxPool", channels_last=True),
    "QAttention": _quantized_attention,
    "QEmbedLayerNormalization": _embedded,
    "QGemm": _standard("Gemm", 0, 3),
    "QLinearAdd QLinearMul": _standard("Add", 0, 3),
    "QLinearAveragePool": _windowed("AveragePool"),
    "QLinearConcat": _concatenated,
    "QLinearConv": _windowed("Conv", 3),
    "QLinearGlobalAveragePool": _windowed("GlobalAveragePool"),
    "QLinearWhere": _standard("Where", 0, 1, 4),
    "Range": _of_ranks(1),
    "SkipGroupNorm": _like(0, 0),
    "Tokenizer": _with_a_new_axis,
    "UnfoldTensor": _unfolded,
    "Unique": lambda call: [(None,), call.shape(0), (None,)],
    "WordConvEmbedding": lambda call: [(call.dim(0, 0), call.dim(1, 0))],
}
_BLOCKED_LAYOUT_SHAPES: dict[str, ShapeRule] = {
    "AveragePool MaxPool": _windowed("MaxPool"),
    "Conv": _windowed("Conv", 1),
    "GlobalAveragePool GlobalMaxPool": _windowed("GlobalMaxPool"),
    "ReorderInput": _with_channels(lambda call: None),
    "ReorderOutput": _with_channels(lambda call: call.get("channels")),
    "Upsample": _same_rank,
}
# Once experimental in ONNX. onnxruntime still runs them.
_RETIRED_SHAPES: dict[str, ShapeRule] = {
    "Affine ImageScaler ParametricSoftplus Scale ScaledTanh": _like(0),
    "Crop DynamicSlice": _same_rank,
}
_CLASSIFIERS = "LinearClassifier SVMClassifier TreeEnsembleClassifier"
_MACHINE_LEARNING_SHAPES: dict[str, ShapeRule] = {
    "CategoryMapper Imputer Normalizer Scaler": _like(0),
    "FeatureVectorizer LinearRegressor SVMRegressor TreeEnsembleRegressor": _of_ranks(2),
    "OneHotEncoder": _with_a_new_axis,
    _CLASSIFIERS: _of_ranks(1, 2),
}
_SHAPES: dict[str, ShapeRule] = (
    _in("com.microsoft", _MICROSOFT_SHAPES)
    | _in("com.microsoft.nchwc", _BLOCKED_LAYOUT_SHAPES)
    | _in("", _RETIRED_SHAPES | {"LayerNormalization": _layer_norm})
    | _in("ai.onnx.ml", _MACHINE_LEARNING_SHAPES)
)

# The ops with an output whose type variable no required input has.
_CHOSEN_TYPES: dict[str, Callable[[_Call], list[ir.DataType | None]]] = _in(
    "com.microsoft",
    {
        "BeamSearch Sampling WhisperBeamSearch": lambda call: [_INT32, *[_FLOAT] * 4],
        "GatherPacked": lambda call: [ir.DataType(call.get("output_dtype", ir.DataType.BFLOAT16))],
        "GridSample": lambda call: [call.dtype(0)],
        "MatMulInteger16": lambda call: [
            ir.DataType.UINT32 if call.dtype(0) == call.dtype(1) == ir.DataType.UINT16 else _INT32
        ],
        "MurmurHash3": lambda call: [ir.DataType.UINT32 if call.get("positive", 1) else _INT32],
        "QGemm": lambda call: [call.dtype(8, if_absent=_FLOAT)],
        "QuantizeLinear": lambda call: [call.dtype(2, if_absent=_UINT8)],
    },
) | _in(
    "ai.onnx.ml",
    {
        "CategoryMapper": lambda call: [
            {_STRING: _INT64, _INT64: _STRING}.get(call.dtype(0) or _FLOAT)
        ],
        _CLASSIFIERS: lambda call: [_STRING if call.get("classlabels_strings") else _INT64, _FLOAT],
    },
)
