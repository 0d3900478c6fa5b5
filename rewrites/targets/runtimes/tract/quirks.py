"""What tract gets wrong although it has a kernel."""

from collections.abc import Callable

import onnx_ir as ir

from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts, constant_of, shape_of
from opwright.graph.formulas import Known, fixed_by_weights, has_sizes_from_data, origin_of
from opwright.graph.inference import constant_integers
from opwright.graph.matching import made_by
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name, subgraphs
from opwright.rewrites.targets.objections import Objection, Severity, wrong_result
from opwright.rewrites.targets.quirks import (
    EVERY_OP,
    Quirk,
    attribute_of,
    by_axis,
    fails_when_empty,
    input_at,
    is_empty,
    is_static,
    limit,
    may_index_from_the_end,
    rank_of,
    size_at,
)
from opwright.rewrites.targets.runtimes.tract import sizes

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_RECURRENT = ("GRU", "LSTM", "RNN")


def _of_sizes(
    ops: tuple[str, ...], applies: Callable[[ir.Node, Facts], bool], reason: str, rule: str | None
) -> Quirk:
    return Quirk(ops, applies, Objection(reason, only_rule=rule), reads_facts=True)


def has_several_elements(value: ir.Value | None) -> bool:
    return value is not None and any(dim != 1 for dim in shape_of(value) or ())


def _mishandles_initial_states(node: ir.Node) -> bool:
    states = [input_at(node, at) for at in ((5, 6) if node.op_type == "LSTM" else (5,))]
    if None in states:
        return size_at(node.inputs[0], 1 - (attribute_of(node, "layout") or 0)) is None
    makers = [each and each.producer() for each in states]
    is_constant = all(each and each.const_value is not None for each in states)
    # It merges two nodes that compute the same.
    is_alike = len(states) == 2 and len({each and each.op_type for each in makers}) == 1
    return is_alike and not is_constant and (states[0] is states[1] or None not in makers)


def _sums_large_integers(node: ir.Node) -> bool:
    x = input_at(node, 0)
    cast = made_by(x, "Cast", "CastLike")
    is_a_count = cast is not None and element_type(cast.inputs[0]) == dtypes.BOOL
    return element_type(x) == dtypes.INT64 and not is_a_count


def _compares_a_maximum(node: ir.Node) -> bool:
    """This is how attention finds the rows that are wholly masked."""
    readers = {op_name(each) for each in node.outputs[0].consumers()}
    dtype = element_type(node.inputs[0])
    return dtype is not None and dtypes.is_float(dtype) and bool(readers & {"Equal", "IsInf"})


def _fills_a_factor(node: ir.Node) -> bool:
    (y,) = node.outputs
    is_uniform = node.op_type == "ConstantOfShape" or constant_of(node.inputs[0], 1) is not None
    is_factor = any(op_name(each) in ("Gemm", "MatMul") for each in y.consumers())
    return is_uniform and is_factor and not is_static(y)


def _scales_by_a_fraction(node: ir.Node) -> bool:
    scales = constant_of(input_at(node, 2 if len(node.inputs) > 2 else 1))
    given = () if scales is None else scales.ravel().tolist()
    factors = by_axis(node, given, attribute_of(node, "axes"))
    return any(each % 1 and size_at(node.inputs[0], axis) is None for axis, each in factors.items())


def _is_unusual_attention(node: ir.Node) -> bool:
    has_past = input_at(node, 4) is not None
    windows = (attribute_of(node, f"{side}_window_size") for side in ("left", "right"))
    return bool(
        input_at(node, 6)
        or len(node.outputs) > 3
        or any(attribute_of(node, name) for name in ("softcap", "qk_matmul_output_mode"))
        or (has_past and attribute_of(node, "is_causal"))
        or any(size not in (None, -1) for size in windows)
    )


QUIRKS = (
    _of_sizes(
        ("Shape", "Size"),
        sizes.measures_too_early,
        "tract may read a size that the data decide before it has computed that data",
        "measure-after-computing",
    ),
    _of_sizes(
        ("Range",),
        sizes.counts_to_a_cast_size,
        "tract loses track of a size that is cast to another type",
        "range-of-a-size",
    ),
    _of_sizes(
        ("ConstantOfShape", "Expand", "Reshape", "Resize", "Tile"),
        has_sizes_from_data,
        "tract needs a shape that follows from the sizes of the inputs",
        None,
    ),
    _of_sizes(
        ("Reshape",),
        sizes.cannot_count_elements,
        "tract cannot prove that the two shapes hold as many elements",
        None,
    ),
    _of_sizes(
        ("Flatten",),
        sizes.flattens_several_sizes,
        "tract cannot flatten several dynamic axes",
        None,
    ),
    _of_sizes(
        ("Resize",),
        lambda node, facts: origin_of(input_at(node, 3), facts).known is not Known.AS_CONSTANT,
        "tract takes only constant sizes",
        None,
    ),
    _of_sizes(
        ("Slice",),
        sizes.slices_by_data,
        "tract fails on bounds that depend on the data, and on some steps",
        "slice-as-gather",
    ),
    _of_sizes(
        ("Slice",), sizes.may_slice_outside, "tract fails on bounds outside the axis", "clamp-slice"
    ),
    _of_sizes(
        EVERY_OP,
        sizes.lets_sizes_escape,
        "tract gives sizes and casts to int64 a type of their own, which it mishandles here",
        "sizes-as-integers",
    ),
    _of_sizes(
        ("Range",),
        sizes.may_become_a_mask,
        "tract gives a wrong shape to a mask that is computed from these positions",
        "hide-positions",
    ),
    _of_sizes(
        EVERY_OP,
        lambda node, facts: fixed_by_weights(node) is not None,
        "tract cannot match a dynamic axis with the size of the weights",
        "fix-size-by-weights",
    ),
    _of_sizes(
        ("Concat", "MatMul"),
        sizes.joins_unrelated_sizes,
        "tract cannot prove that the sizes of its operands agree",
        "share-sizes",
    ),
    Quirk(
        ("DequantizeLinear", "QuantizeLinear"),
        lambda node: has_several_elements(input_at(node, 1)),
        Objection("tract applies the first scale to the whole tensor"),
    ),
    Quirk(
        ("Pad",),
        lambda node: min(constant_integers(node, 1, "pads") or [0]) < 0,
        Objection("tract crashes on a negative amount"),
    ),
    Quirk(
        ("LogSoftmax",),
        lambda node: True,
        wrong_result("tract takes the Log of a Softmax, which is -inf for very low scores"),
    ),
    Quirk(
        _RECURRENT,
        lambda node: (
            input_at(node, 4) is not None
            or any(attribute_of(node, name) for name in ("clip", "input_forget"))
            or not {"Sigmoid", "Tanh"}.issuperset(attribute_of(node, "activations") or ())
        ),
        Objection("tract takes no sequence lengths, and ignores clip and other activations"),
    ),
    Quirk(
        _RECURRENT,
        _mishandles_initial_states,
        Objection(
            "tract fails without initial states on a dynamic batch, and on two that are equal",
            only_rule="spell-out-initial-states",
        ),
    ),
    Quirk(
        ("ReduceL1", "ReduceMean", "ReduceSum", "ReduceSumSquare"),
        _sums_large_integers,
        Objection("tract sums int64 in 32 bits"),
    ),
    Quirk(
        ("MatMul",),
        lambda node: {*map(rank_of, node.inputs)} == {1},
        Objection("tract has no product of two vectors"),
    ),
    Quirk(
        ("Einsum",),
        lambda node: (
            not all(each and each.shape and each.shape.is_static() for each in node.inputs)
        ),
        Objection("tract cannot always prove that the dynamic sizes of its operands agree"),
    ),
    Quirk(
        ("GatherND", "ScatterND"),
        may_index_from_the_end,
        Objection("tract crashes on a negative index", only_rule="index-from-the-front"),
    ),
    Quirk(
        ("ReduceMax",),
        _compares_a_maximum,
        Objection(
            "tract gives the lowest number where every element is -inf",
            Severity.WRONG_RESULT,
            "keep-an-infinite-maximum",
        ),
    ),
    limit(
        " ".join(f"Reduce{kind}" for kind in _REDUCTIONS.split()),
        "tract needs constant axes",
        lambda node, facts: not (is_constant(axes := input_at(node, 1), facts) or is_empty(axes)),
        reads_facts=True,
    ),
    limit("Attention", "tract lacks this form of Attention", _is_unusual_attention),
    limit(
        "Scan",
        "tract needs the types of the body's inputs",
        lambda node, facts: any(
            facts.declared_type_and_shape(each)[0] is None for each in subgraphs(node)[0].inputs
        ),
        reads_facts=True,
    ),
    limit(
        "Gemm", "tract takes only matrices", lambda node: rank_of(node.inputs[0]) not in (2, None)
    ),
    limit("Range", "tract takes only scalars", lambda node: any(map(rank_of, node.inputs))),
    limit(
        "NonMaxSuppression",
        "tract takes its limits only as vectors",
        lambda node: 0 in map(rank_of, node.inputs[2:]),
    ),
    limit(
        "Swish", "tract ignores alpha", lambda node: attribute_of(node, "alpha") not in (None, 1)
    ),
    limit(
        "MeanVarianceNormalization",
        "tract ignores epsilon",
        lambda node: "epsilon" in node.attributes,
    ),
    limit(
        "LRN",
        "tract's squares overflow in float16",
        lambda node: element_type(node.inputs[0]) == dtypes.FLOAT16,
    ),
    limit(
        "Celu", "tract misreads alpha", lambda node: attribute_of(node, "alpha") not in (None, 1)
    ),
    limit("Resize", "tract scales a dynamic axis only by a whole number", _scales_by_a_fraction),
    Quirk(
        ("ConstantOfShape", "Expand"),
        _fills_a_factor,
        Objection("tract fails on a product with a filled tensor", only_rule="expand-as-gather"),
    ),
    fails_when_empty("tract"),
    Quirk(
        ("Trilu",),
        lambda node: bool(rank_of(input_at(node, 1))),
        Objection("tract takes only a scalar as the diagonal"),
    ),
)
