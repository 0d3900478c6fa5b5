"""Holding a runtime to what its registry claims, by running each op in each of its types."""

import functools
import itertools
from typing import Any

import onnx_ir as ir
from onnx.defs import OpSchema

from opwright.graph import schemas
from opwright.rewrites.targets.kernels import Kernel, signature_of, type_name
from opwright.rewrites.targets.running import messages
from opwright.rewrites.targets.running.process import Process
from opwright.tools.targets import environments, probing, templates
from opwright.tools.targets.node_tests import NodeTest

_MOST_TRIES = 3
_OPSET_OF_EVERY_RELEASE = 20
# The oldest releases cannot be fed any others.
_DTYPES = {
    type_name(f"tensor({ir.DataType(code).name.lower()})"): dtype
    for code, dtype in messages.DTYPES.items()
}


def confirm(process: Process, claimed: dict[str, Any], newest_opset: int) -> dict[str, Any]:
    """The claimed [ops], less the types and the modes that fail in each op's newest version."""
    passes = functools.partial(probing.passes, process)
    ops = {op: _confirmed(op, entry, newest_opset, passes) for op, entry in claimed.items()}
    return {op: entry for op, entry in ops.items() if entry}


def _confirmed(op: str, entry: list[Any], newest_opset: int, passes: probing.Passes) -> list[Any]:
    domain, _, op_type = op.rpartition("::")
    if op == "StringNormalizer":  # which fails for want of a locale on the probing machine
        return entry
    if "opsets" not in entry[0] or domain:
        newest = max(each.get("opsets", [1])[-1] for each in entry)
        tests = [test for test in _tests(op, None) if not domain or _opset(test, domain) <= newest]
        return entry if not tests or any(map(passes, tests)) else []
    opset = min(newest_opset, max(each["opsets"][1] for each in entry))
    if (schema := schemas.find(op_type, opset)) is None or schema.deprecated:
        return entry
    current = [each for each in entry if each["opsets"][0] <= opset <= each["opsets"][1]]
    kernels = [Kernel(types=each["types"]) for each in current]

    def is_claimed(test: NodeTest) -> bool:
        signature = signature_of(schema, ir.from_proto(test.model).graph[-1])
        return any(kernel.takes_all(schema, signature) for kernel in kernels)

    outcomes = [(test, passes(test)) for test in filter(is_claimed, _tests(op, schema))]
    if outcomes and not any(passed for _, passed in outcomes):
        return [each for each in entry if each not in current]
    good = [
        position
        for position, test in enumerate(_tests(op, schema))
        if any(test is each and passed for each, passed in outcomes)
    ]
    failing = set()
    for pair in {
        (name, one) for each in current for name in each["types"] for one in each["types"][name]
    }:
        variants = filter(None, (_retyped(op, schema, position, *pair) for position in good))
        tries = list(itertools.islice(filter(is_claimed, variants), _MOST_TRIES))
        if tries and not any(map(passes, tries)):
            failing.add(pair)
    # A switch often has one test, whose failure may have another cause.
    found = probing.refused_attributes(schema, outcomes)
    refused = {name: modes for name, modes in found.items() if isinstance(modes[0], str)}
    return [
        each
        | {
            "types": {
                name: [one for one in types if (name, one) not in failing]
                for name, types in each["types"].items()
            }
        }
        | ({"refused_attributes": each.get("refused_attributes", {}) | refused} if refused else {})
        for each in entry
    ]


@functools.cache
def _templates() -> dict[str, list[NodeTest]]:
    return templates.templates(with_onnxruntime_ops=True)


@functools.cache
def _tests(op: str, schema: OpSchema | None) -> list[NodeTest]:
    """Those for this version of the op which the installed onnxruntime passes, so they are fair."""
    tests = probing.usual_first(_templates().get(op, []))
    if schema is not None:
        opset = max(schema.since_version, schemas.OLDEST_OPSET)
        tests = list(filter(None, (templates.at_opset(test, opset) for test in tests)))
    else:
        for stamp in (each for test in tests for each in test.model.opset_import):
            stamp.version = min(stamp.version, _OPSET_OF_EVERY_RELEASE)
    plain = (test for test in tests if _is_plain(test))
    ready = (_ready(test) for test in plain)
    return [test for test in ready if probing.passes(environments.process_of("cpu"), test)]


@functools.cache
def _retyped(op: str, schema: OpSchema, position: int, variable: str, name: str) -> NodeTest | None:
    if name not in _DTYPES or op in ("If", "Loop", "Scan"):
        return None
    test = templates.retyped(_tests(op, schema)[position], variable, _DTYPES[name])
    return test and _ready(test)


def _opset(test: NodeTest, domain: str) -> int:
    return next(int(each.version) for each in test.model.opset_import if each.domain == domain)


def _is_plain(test: NodeTest) -> bool:
    edges = (*test.model.graph.input, *test.model.graph.output)
    return all(each.type.tensor_type.elem_type in messages.DTYPES for each in edges)


def _ready(test: NodeTest) -> NodeTest:
    """With its expected values, and an IR version that every release takes."""
    test.model.ir_version = min(test.model.ir_version, 9)
    return probing.with_expected(test)
