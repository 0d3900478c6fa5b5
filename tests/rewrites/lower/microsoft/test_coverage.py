"""The table of what the lowerings handle, against onnxruntime's own schemas."""

import re

import onnx
import onnx_ir as ir
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import opwright
from opwright.graph.builder import Decline
from opwright.models.errors import IllegalModelError
from opwright.models.providers import CPU_PROVIDER
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.rule import Stage
from opwright.rewrites.lower.microsoft.coverage import COVERAGE, DOMAIN, REQUIRED
from opwright.rewrites.targets.onnxruntime_cpu import registry
from tests.rewrites.lower.single_node import normal, single_node
from tests.support import ROOT

SCHEMAS = {each.name: each for each in get_all_operator_schema() if each.domain == DOMAIN}
RULES = {
    root.removeprefix(f"{DOMAIN}::"): rule
    for rule in all_rules()
    for root in rule.roots
    if rule.stage is Stage.LOWER and root.startswith(f"{DOMAIN}::")
}


@pytest.mark.parametrize("op", RULES)
def test_names_positions_and_defaults_are_those_of_the_schema(op):
    covered, schema = COVERAGE[op], SCHEMAS[op]
    for names, formals in ((covered.inputs, schema.inputs), (covered.outputs, schema.outputs)):
        assert (
            names.removesuffix("...").split()
            == [each.name for each in formals][: len(names.split())]
        )
    first_choices = {name: values[0] for name, values in covered.choices.items()}
    for name, default in (covered.defaults | first_choices).items():
        formal = schema.attributes[name]
        assert (default is REQUIRED) == formal.required, name
        if (stated := onnx.AttributeProto.FromString(formal._default_value)).type:
            assert default == pytest.approx(ir.serde.deserialize_attribute(stated).value), name


@pytest.mark.parametrize("op", RULES)
def test_the_rest_of_the_schema_and_any_later_addition_is_declined(op):
    covered, schema = COVERAGE[op], SCHEMAS[op]
    required = {name: 1 for name, formal in schema.attributes.items() if formal.required}

    def assert_declined(reason, inputs=(), outputs=("y",), attributes=required):
        node = ir.Node(
            DOMAIN,
            op,
            inputs,
            ir.convenience.convert_attributes(attributes),
            outputs=[ir.Value(name=name) for name in outputs],
        )
        with pytest.raises(Decline, match=reason):
            RULES[op].apply(None, node)

    first_uncovered = len(covered.inputs.split()) + covered.inputs.endswith("...")
    for position in range(first_uncovered, len(schema.inputs) + 1):
        assert_declined(f"input {position} ", inputs=[*[None] * position, ir.Value(name="x")])
    for position in range(len(covered.outputs.split()), len(schema.outputs) + 1):
        assert_declined(f"output {position} ", outputs=[*[""] * position, "y"])
    for name in {*schema.attributes, "added_later"} - covered.defaults.keys():
        assert_declined(f"{name} is not supported", attributes=required | {name: 77})
    for name in required:
        assert_declined(f"lacks its attribute {name}", attributes=required | {name: None})


def test_the_manual_lists_every_op_and_which_are_not_lowered():
    page = (ROOT / "docs/lowering.md").read_text()
    covered, _, rest = page.partition("### Ops that are not lowered")
    rows = re.findall(r"^\| [^|]+ \| ([^|]+) \| [^|]+ \|$", rest.partition("\n#")[0], re.MULTILINE)
    listed = {op for row in rows[1:] for op in row.split(", ")}
    with_kernel = {op for domain, op in registry(CPU_PROVIDER) if domain == DOMAIN}
    # An older onnxruntime lacks some of the listed ops.
    assert listed & SCHEMAS.keys() == with_kernel - RULES.keys()
    assert RULES.keys() <= set(re.findall(r"\w+", covered))


@pytest.mark.parametrize("op", RULES)
def test_a_node_with_too_few_inputs_is_refused(op):
    model, _ = single_node(f"{DOMAIN}::{op}", [None, normal(2, 2)])
    with pytest.raises(IllegalModelError):
        opwright.rewrite(model, verify=False)
