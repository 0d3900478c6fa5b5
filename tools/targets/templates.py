"""Models of one node each, and their variants, with which to probe a runtime."""

import copy
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from opwright import pipeline
from opwright.graph import schemas
from opwright.models.dtypes import Array, DType
from opwright.models.errors import OpwrightError
from opwright.rewrites.engine.discovery import all_rules
from opwright.tools.targets.node_tests import NodeTest, node_tests

# Ops that ONNX's node tests leave out. Their integer inputs are ones.
_UNTESTED = (
    "(float[2] x) => (float[2] y) {y = RandomNormalLike(x)}",
    "(float[2] x) => (float[2] y) {y = RandomUniformLike(x)}",
    "() => (float[2] y) {y = RandomNormal<shape=[2]>()}",
    "() => (float[2] y) {y = RandomUniform<shape=[2]>()}",
    "(float[1,2] x) => (int32[1,1] y) {y = Multinomial(x)}",
    "(float[1,1,4,4] x, float[1,5] r) => (float[1,1,1,1] y)"
    "{y = MaxRoiPool<pooled_shape=[1,1]>(x, r)}",
)
_X, _Y = "float[1,2,32] x", "=> (float[1,2,32] y)"
_ONNXRUNTIME_ONLY = (
    *(f"({_X}) {_Y} {{y = com.microsoft.{op}(x)}}" for op in ("FastGelu", "Gelu", "QuickGelu")),
    f"({_X}, float[32] b) {_Y} {{y = com.microsoft.BiasGelu(x, b)}}",
    f"({_X}, float[32] w) {_Y} {{y = SimplifiedLayerNormalization(x, w)}}",
    *(
        f"({_X}, float[32] w) {_Y} {{y = com.microsoft.Skip{kind}LayerNormalization(x, x, w)}}"
        for kind in ("", "Simplified")
    ),
    f"({_X}, float[32,96] w, float[96] b) {_Y}"
    "{y = com.microsoft.Attention<num_heads=2>(x, w, b)}",
    f"({_X}) {_Y} {{y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)}}",
    f"({_X}, int64[1,2] p, float[4,8] c) {_Y} {{y = com.microsoft.RotaryEmbedding(x, p, c, c)}}",
    f"({_X}, uint8[32,1,16] w, float[32] s) {_Y}"
    "{y = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>(x, w, s)}",
    "(float[2,1,32] x, float[2,2,1,16] p, int32[2] n)"
    "=> (float[2,1,32] y, float[2,2,2,16] k, float[2,2,2,16] v) <int32 t = {2}>"
    "{y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>"
    "(x, x, x, p, p, n, t)}",
)


def templates(with_onnxruntime_ops: bool, more: Collection[str] = ()) -> dict[str, list[NodeTest]]:
    """By op, as tables spell it."""
    texts = (*_UNTESTED, *more, *(_ONNXRUNTIME_ONLY if with_onnxruntime_ops else ()))
    written = map(from_text, texts)
    by_op = defaultdict(list)
    for test in (*node_tests(), *written):
        node, *others = test.model.graph.node
        inputs, outputs = test.data_sets[0]
        has_tensors = all(isinstance(each, np.ndarray) for each in (*inputs, *outputs))
        if has_tensors and not others and "_expanded" not in test.name:
            by_op[f"{node.domain}::{node.op_type}".removeprefix("::")].append(_unfoldable(test))
    del by_op["Constant"]
    return dict(sorted(by_op.items()))


def from_text(text: str) -> NodeTest:
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> probe'
    model = onnx.parser.parse_model(text if text.startswith("<") else header + text)
    types = [value.type.tensor_type for value in model.graph.input]
    inputs = [
        np.ones([dim.dim_value for dim in each.shape.dim], _dtype(each.elem_type)) for each in types
    ]
    random = np.random.default_rng(0)
    for each in inputs:
        if each.dtype.kind == "f":
            each[...] = random.uniform(0.1, 1, each.shape)
    return NodeTest(text, model, [(inputs, [])], 0, 0)


def _dtype(code: int) -> DType:
    return helper.tensor_dtype_to_np_dtype(code)


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return copy.deepcopy(model)


def _unfoldable(test: NodeTest) -> NodeTest:
    """A runtime would replace these nodes with their results, if it knew the sizes."""
    if test.model.graph.node[0].op_type in ("Shape", "Size"):
        for dim in test.model.graph.input[0].type.tensor_type.shape.dim:
            dim.Clear()
    return test


def node_of(test: NodeTest) -> onnx.NodeProto:
    node: onnx.NodeProto = test.model.graph.node[-1]
    return node


def schema_of(test: NodeTest) -> OpSchema | None:
    node = node_of(test)
    opsets = {each.domain: each.version for each in test.model.opset_import}
    return schemas.find(node.op_type, opsets[node.domain], node.domain)


def with_constants(test: NodeTest, positions: Collection[int]) -> NodeTest:
    """With the node's inputs at these positions as initializers."""
    model = _copy(test.model)
    names = {name for position, name in enumerate(node_of(test).input) if position in positions}
    inputs, outputs = test.data_sets[0]
    fed = list(zip(test.model.graph.input, inputs, strict=True))
    del model.graph.input[:]
    for value, array in fed:
        if value.name in names:
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            model.graph.input.append(value)
    model.ir_version = max(model.ir_version, 4)
    kept = [array for value, array in fed if value.name not in names]
    return test._replace(model=model, data_sets=[(kept, outputs)])


def at_opset(test: NodeTest, opset: int) -> NodeTest | None:
    """The same test for another version of its op, if it can be written for that."""
    model = _copy(test.model)
    (stamp,) = (each for each in model.opset_import if not each.domain)
    own, other = schema_of(test), schemas.find(node_of(test).op_type, opset)
    if own and other and own.since_version == other.since_version:
        stamp.version = opset
        return test._replace(model=model)
    stamp.version = opset
    if _is_valid(model):
        return test._replace(model=model, data_sets=[(test.data_sets[0][0], [])])
    test = with_constants(test, range(1, len(node_of(test).input)))
    skipped = [rule.name for rule in all_rules()]
    try:
        result = pipeline.rewrite(test.model, opset=opset, verify=False, skip=skipped)
    except OpwrightError:
        return None
    moved = test._replace(model=result.to_proto())
    return moved if node_of(moved).op_type == node_of(test).op_type else None


def _is_valid(model: onnx.ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def retyped(test: NodeTest, variable: str, dtype: DType) -> NodeTest | None:
    """With one type variable changed and no expected outputs. None if the test does not use it."""
    schema, model = schema_of(test), _copy(test.model)
    assert schema is not None
    graph, code = model.graph, helper.np_dtype_to_tensor_dtype(dtype)
    node = graph.node[-1]
    variables = schemas.input_type_names(schema, len(node.input))
    names = {name for name, each in zip(node.input, variables, strict=True) if each == variable}
    inputs = list(test.data_sets[0][0])
    for position, value in enumerate(graph.input):
        if value.name in names:
            value.type.tensor_type.elem_type = code
            inputs[position] = _converted(inputs[position], dtype)
            if value.name.endswith("zero_point") and dtype == np.int32:  # ONNX allows no other
                inputs[position] = np.zeros_like(inputs[position])
    if node.op_type.startswith("Cast") and variable == "T2" and dtype.kind in "iu":
        # A float that the integer cannot hold has no defined result.
        inputs[0] = _converted(inputs[0], dtype).astype(inputs[0].dtype)
    for tensor in graph.initializer:
        if tensor.name in names:
            array = _converted(numpy_helper.to_array(tensor), dtype)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    if not names - {""} and not (schema.outputs[0].type_str == variable and _choose(node, code)):
        return None
    for value in graph.output:
        value.type.tensor_type.ClearField("elem_type")
    model.ir_version = max(model.ir_version, 10)
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return None
    return test._replace(model=model, data_sets=[(inputs, [])])


def _converted(array: Array, dtype: DType) -> Array:
    if array.dtype.kind == "f" and dtype.kind in "iu":  # an integer division must not meet a zero
        return np.asarray(np.nan_to_num(np.abs(array)) % 6 + 1).astype(dtype)
    if dtype.hasobject or array.dtype.hasobject:
        return np.full(array.shape, "1" if dtype.hasobject else 1, dtype)
    return array.astype(np.float32).astype(dtype) if dtype.kind == "V" else array.astype(dtype)


def _choose(node: onnx.NodeProto, code: int) -> bool:
    """Set the type of the node's result, if one of its attributes does that."""
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype"):
            attribute.i = code
            return True
        if attribute.name == "value":
            attribute.t.CopyFrom(numpy_helper.from_array(np.ones(1, _dtype(code))))
            return True
    return False
