"""Every overload that has an entry, in each spelling of a node, against PyTorch itself."""

import itertools
import math

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import opwright
from opwright.models import loading
from opwright.models.errors import IllegalModelError, RunError
from opwright.models.interpreter import Interpreter
from opwright.models.runners import OnnxRuntimeRunner
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.references import find_reference
from opwright.rewrites.recognize.aten.schemas import all_schemas
from tests.rewrites.recognize.aten.calls import CALLS
from tests.rewrites.recognize.exporting import TOLERANCES, assert_like_eager, tensor
from tests.support import assert_same, from_torch, parse, run_stock

pytestmark = pytest.mark.filterwarnings("ignore")

ATEN = "org.pytorch.aten"
SCALAR_TYPES = "uint8 int8 int16 int32 int64 float16 float32 float64".split()
CODES = {getattr(torch, name): code for code, name in enumerate(SCALAR_TYPES)} | {
    **{torch.bool: 11, torch.qint8: 12, torch.quint8: 13, torch.bfloat16: 15, torch.strided: 0}
}
EXPECTED_REFUSALS = [
    "a power of integers needs an exponent that is a number",
    "it sums integers within one operand",
]
QUICK = [torch.float32, torch.int64]
SLOW = [torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.uint8, torch.bool]


# torch.ops cannot call the overloads on lists of any type, so TorchScript does.
SCRIPTED = torch.jit.CompilationUnit("""
def call___getitem__(items: List[Tensor], index: int):
    return items[index]
def call_append(items: List[Tensor], item: Tensor):
    items.append(item)
    return items
def call_len(items: List[Tensor]):
    return len(items)
def call_slice(items: List[int], start: int):
    return items[start:]
""")


def overloads_of(operator):
    schemas = [each for each in all_schemas()[operator] if each.is_handled]
    return [getattr(getattr(torch.ops.aten, operator), each.overload) for each in schemas]


def with_in_place_forms(operator):
    found = overloads_of(operator)
    signatures = [[(a.name, str(a.type)) for a in each._schema.arguments] for each in found]
    packet = getattr(torch.ops.aten, f"{operator}_", None)
    for name in packet.overloads() if packet else ():
        overload = getattr(packet, name)
        if [(a.name, str(a.type)) for a in overload._schema.arguments] in signatures:
            found.append(overload)
    return found


def samples(dtype):
    """Pairs of tensors: ordinary, empty, large, and at the dtype's limits."""
    x, y = tensor(3, 4, dtype=dtype), tensor(4, 3, dtype=dtype).reshape(3, 4).flip(0, 1)
    if dtype.is_floating_point:
        large = [[100, -100, 89, -89], [1e4, -1e4, 750, 1e-4], [-30, 30, 0, 17]]
        inf, nan = math.inf, math.nan
        limits = [[nan, 1, -1, 0], [inf, -inf, 2, -0.0], [-inf] * 4]
    elif dtype != torch.bool:
        low, high = torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max
        large = [[100, 127, 90, 1], [64, 3, 126, 2], [1, 1, 7, 7]]
        limits = [[high, 1, high - 1, 2], [low, low + 1, 3, low], [low] * 4]
    else:
        large, limits = [[True] * 4] * 3, [[False] * 4] * 3
    large, limits = torch.tensor(large, dtype=dtype), torch.tensor(limits, dtype=dtype)
    return [(x, y), (x[:0], y[:0]), (large, y), (limits, y), (x, limits), (limits, limits.flip(1))]


def is_of_type(given, declared):
    """torch.ops converts between numbers, bools and tensors more freely than a schema allows."""
    kind = str(declared.type)
    if given is None or kind == "t":
        return True
    if kind == "List[t]":
        return isinstance(given, list)
    if isinstance(given, bool) or kind == "bool":
        return isinstance(given, bool) and kind in ("bool", "number")
    return holds_tensors(given) == ("Tensor" in kind)


def invoke(overload, arguments, keywords):
    if overload._schema.overload_name == "t":
        overload = SCRIPTED.find_function(overload._schema.name.replace("aten::", "call_"))
    return overload(*map(copied, arguments), **keywords)


def pytorch_result(overload, arguments, keywords):
    """As a list of arrays, or None if PyTorch refuses the call."""
    declared = overload._schema.arguments
    given = dict(zip((each.name for each in declared), arguments, strict=False)) | keywords
    if not all(is_of_type(given.get(each.name), each) for each in declared):
        return None
    try:
        # oneDNN's gelu gives NaN for an infinity, unlike PyTorch's own.
        with torch.backends.mkldnn.flags(enabled=False):
            result = invoke(overload, arguments, keywords)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    is_several = isinstance(result, list | tuple) and holds_tensors(result)
    results = [torch.as_tensor(each) for each in (result if is_several else [result])]
    return [from_torch(each.int_repr() if each.is_quantized else each) for each in results]


def holds_tensors(given):
    items = given if isinstance(given, list | tuple) else [given]
    return any(isinstance(each, torch.Tensor) for each in items)


def copied(given):
    if isinstance(given, list):
        return list(map(copied, given))
    return given.clone() if isinstance(given, torch.Tensor) else given


def tensors_in(call):
    for given in (*call[0], *call[1].values()):
        if holds_tensors(given):
            yield from given if isinstance(given, list) else [given]


def feeds_of(call):
    return {
        f"input{index}": from_torch(each.dequantize() if each.is_quantized else each.contiguous())
        for index, each in enumerate(tensors_in(call))
    }


class Spellings:
    """A model that makes one call in each way that a file may write it."""

    def __init__(self, overload, call, result_count):
        self.nodes, self.outputs = [], []
        self._names, self._inputs = (f"v{i}" for i in itertools.count()), iter(feeds_of(call))
        self._feeds, self._schema, self._count = feeds_of(call), overload._schema, result_count
        declared = self._schema.arguments
        given = dict(zip((each.name for each in declared), call[0], strict=False)) | call[1]
        values = {name: self._value(each) for name, each in given.items()}
        label = {"overload_name": self._schema.overload_name or "default"}

        # Every argument as an input, as the exporter writes ATen nodes and fallthrough nodes.
        inputs = [
            values.get(a.name) or self._value(given.get(a.name, a.default_value)) for a in declared
        ]
        self._call(inputs, label)
        self._call(inputs, {"overload_name": ""})
        self._call(inputs, {}, is_fallthrough=True)
        # Defaults left out.
        last = max(index for index, each in enumerate(declared) if each.name in given)
        self._call([values.get(each.name, "") for each in declared[: last + 1]], label)
        # Whatever is not a tensor as an attribute, as in older files.
        attributes = {
            name: plain(each)
            for name, each in given.items()
            if each is not None and not holds_tensors(each)
        }
        inputs = [values.get(a.name, "") for a in declared[: last + 1] if a.name not in attributes]
        self._call(inputs, attributes | label)
        self._call(inputs, attributes)

    def _node(self, op_type, inputs, count=1, domain="", /, **attributes):
        outputs = list(itertools.islice(self._names, count))
        node = helper.make_node(op_type, inputs, outputs, domain=domain)
        for name, value in attributes.items():
            if isinstance(value, bool) and self._is_scalar(name):
                value = numpy_helper.from_array(np.array(value))
            kind = onnx.AttributeProto.INTS if isinstance(value, list) else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        self.nodes.append(node)
        return outputs

    def _is_scalar(self, name):
        return any(a.name == name and str(a.type) == "number" for a in self._schema.arguments)

    def _value(self, given):
        if given is None:
            return ""
        if isinstance(given, torch.Tensor):
            if not given.is_quantized:
                return next(self._inputs)
            parameters = map(self._value, (given.q_scale(), given.q_zero_point(), given.dtype))
            return self._node("quantize_per_tensor", [next(self._inputs), *parameters], 1, ATEN)[0]
        if holds_tensors(given):
            return self._node("SequenceConstruct", list(map(self._value, given)))[0]
        array = np.array(plain(given), np.int64 if isinstance(given, list) else None)
        return self._node("Constant", [], value=numpy_helper.from_array(array))[0]

    def _call(self, inputs, attributes, is_fallthrough=False):
        operator, returned = self._schema.name.removeprefix("aten::"), self._schema.returns
        if str(returned[0].type) == "List[Tensor]":
            attributes = attributes | {"_outputs": self._count}
        if not is_fallthrough:
            attributes = attributes | {"operator": operator}
        count = self._count if "_outputs" in attributes else len(returned)
        outputs = self._node(
            operator if is_fallthrough else "ATen", inputs, count, ATEN, **attributes
        )
        if operator == "append":
            reads = [[outputs[0], self._value(index)] for index in range(self._count)]
            outputs = [self._node("SequenceAt", read)[0] for read in reads]
        self.outputs += outputs[: self._count]

    def model(self, opset):
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"{name}_{axis}" for axis in range(array.ndim)],
            )
            for name, array in self._feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(ATEN, 1)]
        graph = helper.make_graph(self.nodes, "spellings", inputs, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def plain(given):
    if isinstance(given, torch.dtype | torch.layout):
        return CODES[given]
    return str(given) if isinstance(given, torch.device) else given


def accepted_calls(operator, overload, dtype):
    """For each call that PyTorch takes, its versions on the samples, with their results."""
    for versions in zip(*(CALLS[operator](x, y) for x, y in samples(dtype)), strict=True):
        results = [pytorch_result(overload, *call) for call in versions]
        if results[0] is not None:
            # The other outputs of embedding_bag serve the backward pass.
            kept = 1 if operator == "embedding_bag" else None
            yield [
                (call, result[:kept])
                for call, result in zip(versions, results, strict=True)
                if result is not None and len(result) == len(results[0])
            ]


def differences(overload, versions, dtype):
    first_call, first_result = versions[0]
    spellings = Spellings(overload, first_call, len(first_result))
    model = spellings.model(17)
    runners = {"NumPy": Interpreter(loading.load(model), find_reference)}
    try:
        runners["rewritten"] = OnnxRuntimeRunner(opwright.rewrite(model, verify=False).to_proto())
    except IllegalModelError as error:
        if not any(reason in str(error) for reason in EXPECTED_REFUSALS):
            yield f"{overload} {first_call}: {error}"
        return
    for (label, run), (call, result) in itertools.product(runners.items(), versions):
        tolerance = max(TOLERANCES.get(name, 0) for name in (result[0].dtype.name, str(dtype)[6:]))
        try:
            actual = [np.asarray(each) for each in run(feeds_of(call))]
            assert_same(actual, result * (len(actual) // len(result)), tolerance)
        except (AssertionError, RunError) as error:
            yield f"{overload} {label} {call}: {error}"


@pytest.mark.parametrize(
    "dtype", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)], ids=str
)
@pytest.mark.parametrize("operator", all_schemas())
def test_the_rewrite_and_the_reference_match_pytorch(operator, dtype):
    found = [
        difference
        for overload in with_in_place_forms(operator)
        for versions in accepted_calls(operator, overload, dtype)
        for difference in differences(overload, versions, dtype)
    ]
    assert not found, "\n\n".join(found)


def as_function(overload, call):
    """The call as a function of its tensors."""

    def function(*tensors):
        remaining = iter(tensors)

        def replaced(given):
            if isinstance(given, list):
                return list(map(replaced, given))
            return next(remaining) if isinstance(given, torch.Tensor) else given

        arguments = replaced(list(call[0]))
        result = overload(*arguments, **{key: replaced(each) for key, each in call[1].items()})
        return result[0] if "embedding_bag" in overload._schema.name else result

    return function


def is_traceable(overload):
    name, schema = overload._schema.name.removeprefix("aten::"), overload._schema
    # The exporter writes `eq_` as `eq`, whose dtype differs, and it crashes on most fills.
    is_miswritten = name.endswith("_") and (len(name) == 3 or name.startswith("logical"))
    if is_miswritten or name == "fill" or (name, schema.overload_name) == ("fill_", "Tensor"):
        return False
    return "Tensor" in str(schema.returns[0].type) and "quant" not in name


@pytest.mark.slow
@pytest.mark.parametrize("operator", all_schemas())
def test_the_exporters_overload_names_lead_to_the_right_schema(operator):
    for overload in with_in_place_forms(operator):
        if not is_traceable(overload):
            continue
        for (call, _), *_ in accepted_calls(operator, overload, torch.float32):
            tensors = tuple(tensors_in(call))
            if tensors and not tensors[0].is_quantized:
                assert_like_eager(as_function(overload, call), [tensors])


def test_every_overload_has_a_call():
    untested = [
        str(overload)
        for operator in all_schemas()
        for overload in overloads_of(operator)
        if not any(any(accepted_calls(operator, overload, dtype)) for dtype in QUICK)
    ]
    assert not untested


def test_the_table_and_the_entries_name_the_same_operators():
    roots = {root for rule in all_rules() for root in rule.roots if root.startswith("aten::")}
    stems = {f"aten::{operator.removesuffix('_')}" for operator in all_schemas()}
    assert roots == stems | {f"{stem}_" for stem in stems}


def test_the_schemas_are_those_of_pytorch():
    for schema in itertools.chain(*all_schemas().values()):
        real = getattr(getattr(torch.ops.aten, schema.operator), schema.overload)._schema
        assert f"aten::{schema.text}" == str(real)
        parsed = [(each.name, each.default) for each in schema.arguments]
        assert parsed == [(each.name, each.default_value) for each in real.arguments]


def model_of(call):
    return parse(
        f"""g (float[2,3] x, int64 n, int64[2] sizes, double number) => (float[] y)
        <int64 two = {{2}}, bool yes = {{1}}> {{ y = {ATEN}.{call} }}""",
        domains=[ATEN],
    )


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ('ATen<operator="add", overload_name="new">(x, x)', "its overload 'new' is not supported"),
        ('ATen<operator="add", overload_name="out">(x, x, two, x)', "overload 'out' is not"),
        ('ATen<operator="add", overload_name="t">(sizes, sizes)', "overload 't' is not"),
        ('ATen<operator="view", overload_name="dtype">(x, two)', "overload 'dtype' is not"),
        ('ATen<operator="max", overload_name="dim">(x, two)', "max.dim has 2 outputs, not 1"),
        ("view(x, two)", "needs 'size' to be of type SymInt"),
        ("round<decimals=2>(x)", "round.default has no argument 'decimals'"),
        ("round(x, two)", "has no argument for input 1"),
        ("masked_fill(x, yes, two, number, two)", "has no argument for input 3"),
        ("softmax<dim=1.5>(x)", "needs 'dim' to be of type int"),
        ("transpose(x, two)", "needs the argument 'dim1'"),
        ("mul(sizes, two)", "may be a call of mul.left_t"),
        ("zeros<layout=1>(sizes)", "not that of a dense tensor"),
        ("arange<dtype=4>(number)", "integers from bounds that are floats"),
        ("transpose(x, two, two)", "axis 2 is out of range for rank 2"),
        ("dropout(x, two, yes)", "it is in training mode"),
        ("bitwise_not(x)", "do not take floats, which PyTorch refuses too"),
        ("softmax(x, n)", "'n' is not a constant"),
    ],
)
def test_a_call_that_cannot_be_converted_is_explained(call, reason):
    with pytest.raises(IllegalModelError, match=reason):
        opwright.rewrite(model_of(call))


def test_a_scalar_that_arrives_at_run_time_is_promoted_as_a_number():
    model = model_of('ATen<operator="mul", overload_name="Scalar">(sizes, number)')
    x, sizes = np.zeros((2, 3), np.float32), np.array([3, 4])
    feeds = {"x": x, "n": np.array(0), "sizes": sizes, "number": np.array(0.5)}
    expected = torch.ops.aten.mul.Scalar(torch.tensor(sizes), 0.5).numpy()
    assert_same(run_stock(opwright.rewrite(model), feeds), [expected])
