"""Finding out what a runtime runs, by running it."""

import contextlib
import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx.reference import ReferenceEvaluator

from opwright.graph import schemas
from opwright.models import dtypes
from opwright.models.errors import RunError
from opwright.models.graphs import RANDOM_OPS
from opwright.rewrites.targets.kernels import schemas_of, type_name
from opwright.rewrites.targets.running.process import Process
from opwright.tools.targets import environments, templates
from opwright.tools.targets.node_tests import PASS, NodeTest, feeds_of, run_test
from opwright.tools.targets.templates import node_of, schema_of

Passes = Callable[[NodeTest], bool]

# Enough to tell a wrong result from another rounding.
_TOLERANCE = 2e-2
_MOST_TRIES = 4
_DTYPES = {f"tensor({each.name.lower()})": each.numpy() for each in ir.DataType if each}


def probe(process: Process, found: Mapping[str, list[NodeTest]]) -> dict[str, Any]:
    """The [ops] of the runtime's table, from the tests that were found for each op."""
    on_runtime = functools.partial(passes, process)
    entries = {op: _probe_op(tests, on_runtime) for op, tests in found.items()}
    return {op: entry for op, entry in entries.items() if entry}


def passes(process: Process, test: NodeTest) -> bool:
    loose = with_expected(test)._replace(rtol=_TOLERANCE, atol=_TOLERANCE)
    if prepare := process.adapter.prepare_probe:
        loose = loose._replace(model=prepare(loose.model))
    return run_test(process, loose).status == PASS


def with_expected(test: NodeTest) -> NodeTest:
    inputs, expected = test.data_sets[0]
    if node_of(test).op_type in RANDOM_OPS:
        return test._replace(data_sets=[(inputs, [])])
    return test if expected else test._replace(data_sets=[(inputs, _expected(test))])


def _expected(test: NodeTest) -> list[Any]:
    """For a variant of a test. Empty if neither onnxruntime nor ONNX's reference runs it."""
    feeds = feeds_of(test.model, test.data_sets[0][0])
    with contextlib.suppress(RunError):
        return environments.process_of("cpu").load(test.model)(feeds)
    # The reference has errors of every kind for the types that it lacks.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        outputs = list(map(np.asarray, ReferenceEvaluator(test.model).run(None, feeds)))
        codes = (value.type.tensor_type.elem_type for value in test.model.graph.output)
        declared = map(onnx.helper.tensor_dtype_to_np_dtype, codes)
        return [each.astype(dtype) for each, dtype in zip(outputs, declared, strict=True)]
    return []


def _probe_op(tests: list[NodeTest], passes: Passes) -> Any:
    node = node_of(tests[0])
    if node.domain or schema_of(tests[0]) is None:
        return any(map(passes, tests))
    versions = [each for each in schemas_of(node.op_type) if not each.deprecated]
    spans = {each: _opsets_of(each) for each in versions}
    works: dict[OpSchema, bool] = {}
    entry: dict[str, Any] = {}
    for schema in reversed([each for each in versions if spans[each].stop > schemas.OLDEST_OPSET]):
        opset = max(schema.since_version, schemas.OLDEST_OPSET)
        moved = filter(None, (templates.at_opset(test, opset) for test in usual_first(tests)))
        if not entry:
            if candidates := list(moved):
                entry = _probe_version(schema, candidates, passes)
                works[schema] = bool(entry)
                _add_former_names(entry.get("types", {}), schema, versions)
        elif candidates := list(itertools.islice(moved, 3 * _MOST_TRIES)):
            constants = _positions(schema, entry.get("constant_inputs", ()))
            variants = (templates.with_constants(each, constants) for each in candidates)
            works[schema] = any(map(passes, _and_in_float32(variants)))
    if not entry:
        return None
    # A version for which no test can be written is taken to be like the nearest that has one.
    opsets = [
        opset
        for schema, span in spans.items()
        if works[min(works, key=lambda each: abs(each.since_version - schema.since_version))]
        for opset in span
    ]
    entry = {key: value for key, value in entry.items() if value}
    if len(opsets) == sum(map(len, spans.values())):
        return entry or True
    return [{**entry, "opsets": [run[0], run[-1]]} for run in runs_of(opsets)]


def _add_former_names(types: dict[str, Any], probed: OpSchema, versions: list[OpSchema]) -> None:
    """Identity's type variable, for one, was T before it was V."""
    current = {each.type_param_str for each in probed.type_constraints}
    for schema in versions:
        former = {each.type_param_str for each in schema.type_constraints} - current
        for old, new in zip(schema.inputs, probed.inputs, strict=False):
            if old.type_str in former and new.type_str in types:
                types.setdefault(old.type_str, types[new.type_str])


def _opsets_of(schema: OpSchema) -> range:
    later = (each.since_version for each in schemas_of(schema.name))
    stop = min((each for each in later if each > schema.since_version), default=None)
    return range(schema.since_version, stop or schemas.NEWEST_OPSET + 1)


def runs_of(numbers: Iterable[int]) -> list[list[int]]:
    """The stretches of consecutive numbers."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    return [[number for _, number in group] for _, group in groups]


def usual_first(tests: list[NodeTest]) -> list[NodeTest]:
    def oddness(test: NodeTest) -> tuple[int, int]:
        inputs, outputs = test.data_sets[0]
        odd = (each.dtype != dtypes.FLOAT32 or not each.size for each in (*inputs[:1], *outputs))
        return sum(odd), len(test.name)

    return sorted(tests, key=oddness)


def _positions(schema: OpSchema, names: Iterable[str]) -> list[int]:
    return [position for position, each in enumerate(schema.inputs) if each.name in names]


def _and_in_float32(tests: Iterable[NodeTest]) -> Iterator[NodeTest]:
    """Each test, and then the same tests in float32 or int32, in case only the type fails."""
    tests = list(tests)
    yield from tests
    for test in tests[:_MOST_TRIES]:
        schema, inputs = schema_of(test), test.data_sets[0][0]
        if schema and inputs and inputs[0].dtype != dtypes.FLOAT32:
            variable, usual = schema.inputs[0].type_str, (dtypes.FLOAT32, dtypes.INT32)
            yield from filter(None, (templates.retyped(test, variable, each) for each in usual))


def _probe_version(schema: OpSchema, tests: list[NodeTest], passes: Passes) -> dict[str, Any]:
    later = [each.name for each in schema.inputs[1:]]
    for constants in [[], *([name] for name in later), *([later] if later[1:] else [])]:
        variants = [templates.with_constants(each, _positions(schema, constants)) for each in tests]
        if any(map(passes, _and_in_float32(variants))):
            break
    else:
        return {}
    good = list(filter(passes, variants)) or list(filter(passes, _and_in_float32(variants)))
    # An attribute is not to blame for a test that passes once its operands are constants.
    easiest = _positions(schema, later)
    outcomes = [
        (
            test,
            any(test is each for each in good) or passes(templates.with_constants(test, easiest)),
        )
        for test in variants
    ]
    types = (
        {} if node_of(good[0]).op_type in ("If", "Loop", "Scan") else _types(schema, good, passes)
    )
    return {
        "types": types,
        "constant_inputs": constants,
        "refused_attributes": refused_attributes(schema, outcomes),
    }


def _types(schema: OpSchema, good: list[NodeTest], passes: Passes) -> dict[str, list[str]]:
    """For each type variable that is limited, the types that run."""
    types = {}
    for constraint in schema.type_constraints:
        variable, tried, working = constraint.type_param_str, False, []
        for text in sorted(_DTYPES.keys() & constraint.allowed_type_strs):
            variants = (templates.retyped(test, variable, _DTYPES[text]) for test in good)
            tries = list(itertools.islice(filter(None, variants), _MOST_TRIES))
            tried |= bool(tries)
            if any(map(passes, tries)):
                working.append(type_name(text))
        if tried and len(working) < len(constraint.allowed_type_strs):
            types[variable] = sorted(working)
    return types


def refused_attributes(
    schema: OpSchema, outcomes: list[tuple[NodeTest, bool]]
) -> dict[str, list[Any]]:
    """The modes and switches with which every test in float32 fails."""
    results = defaultdict(list)
    for test, passed in outcomes:
        data = [each for side in test.data_sets[0] for each in side[:1]]
        if passed or all(each.dtype == dtypes.FLOAT32 and each.size for each in data):
            for attribute in node_of(test).attribute:
                value = onnx.helper.get_attribute_value(attribute)
                default = schema.attributes[attribute.name].default_value
                is_default = default.type and value == onnx.helper.get_attribute_value(default)
                is_switch = default.type == default.INT and {value, default.i} == {0, 1}
                if isinstance(value, bytes) and not is_default:
                    results[attribute.name, value.decode()].append(passed)
                elif is_switch and attribute.name != "axis":
                    results[attribute.name, value].append(passed)
    refused = defaultdict(list)
    for (name, value), passed_each in sorted(results.items()):
        if not np.any(passed_each):
            refused[name].append(value)
    return dict(refused)
